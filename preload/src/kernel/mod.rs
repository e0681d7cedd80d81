//! Emulates the kernel's interfaces: sysfs, netlink and the device files. The libc hooks call it.

pub mod cm;
mod device_file;
pub mod netlink;
pub mod nodes;
pub mod sysfs;
mod uverbs;
