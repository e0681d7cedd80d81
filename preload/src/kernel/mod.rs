//! The kernel's side: sysfs and the device nodes, served from hooks on libc.

mod cm;
mod hooks;
pub mod installed;
pub mod nodes;
mod sysfs;
mod uverbs;

use nix::errno::Errno;
use nix::libc::{dev_t, makedev};
use std::os::fd::RawFd;

/// A character device in `/dev/infiniband`.
#[derive(Clone, Copy)]
enum DeviceFile {
    RdmaCm,
    Uverbs(usize),
}

impl DeviceFile {
    fn all() -> impl Iterator<Item = Self> {
        (0..crate::settings::settings().devices).map(Self::Uverbs).chain([Self::RdmaCm])
    }

    fn name(self) -> String {
        match self {
            Self::RdmaCm => "rdma_cm".into(),
            Self::Uverbs(device) => format!("uverbs{device}"),
        }
    }

    /// The libraries refuse a descriptor whose number is not the one in sysfs.
    fn number(self) -> dev_t {
        match self {
            Self::RdmaCm => makedev(10, 58),
            Self::Uverbs(device) => makedev(231, 192 + device as u32),
        }
    }

    fn open(self) -> Result<RawFd, Errno> {
        match self {
            Self::RdmaCm => cm::open(),

            Self::Uverbs(device) => uverbs::open(device),
        }
    }
}
