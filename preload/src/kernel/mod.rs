//! The kernel's side: sysfs, netlink and the device nodes, served from hooks on libc.

mod cm;
mod device_file;
pub mod netlink;
pub mod nodes;
pub mod sysfs;
mod uverbs;
