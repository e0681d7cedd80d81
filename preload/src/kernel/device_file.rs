//! The character devices in `/dev/infiniband`.

use super::{cm, uverbs};
use nix::errno::Errno;
use nix::libc::{dev_t, makedev};
use std::os::fd::RawFd;

/// A character device in `/dev/infiniband`.
#[derive(Clone, Copy, Hash)]
pub enum DeviceFile {
    RdmaCm,
    Uverbs(usize),
}

impl DeviceFile {
    pub fn name(self) -> String {
        match self {
            Self::RdmaCm => "rdma_cm".into(),
            Self::Uverbs(device) => format!("uverbs{device}"),
        }
    }

    /// The device number. rdma-core rejects a descriptor whose number differs from that in sysfs.
    pub fn number(self) -> dev_t {
        match self {
            Self::RdmaCm => makedev(10, 58),
            Self::Uverbs(device) => makedev(231, 192 + device as u32),
        }
    }

    /// The version of its commands: `RDMA_USER_CM_ABI_VERSION` or `BNXT_RE_ABI_VERSION`.
    pub fn abi_version(self) -> u32 {
        match self {
            Self::RdmaCm => 4,
            Self::Uverbs(_) => 1,
        }
    }

    pub fn open(self) -> Result<RawFd, Errno> {
        match self {
            Self::RdmaCm => cm::open(),
            Self::Uverbs(device) => uverbs::open(device),
        }
    }
}
