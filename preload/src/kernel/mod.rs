//! The kernel's side: sysfs, netlink and the device nodes, served from hooks on libc.

mod cm;
mod hooks;
pub mod installed;
mod netlink;
pub mod nodes;
mod sysfs;
mod uverbs;

pub use hooks::spare_private;

use nix::errno::Errno;
use nix::libc::{dev_t, makedev};
use std::os::fd::RawFd;

/// A character device in `/dev/infiniband`.
#[derive(Clone, Copy, Hash)]
enum DeviceFile {
    RdmaCm,
    Uverbs(usize),
}

impl DeviceFile {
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

    /// The version of its commands: `RDMA_USER_CM_ABI_VERSION` or `BNXT_RE_ABI_VERSION`.
    fn abi_version(self) -> u32 {
        match self {
            Self::RdmaCm => 4,
            Self::Uverbs(_) => 1,
        }
    }

    fn open(self) -> Result<RawFd, Errno> {
        match self {
            Self::RdmaCm => cm::open(),
            Self::Uverbs(device) => uverbs::open(device),
        }
    }
}
