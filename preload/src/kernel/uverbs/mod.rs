//! `/dev/infiniband/uverbsN`: the kernel driver's side of Broadcom's own provider.
//!
//! The descriptor is a memfd, so the provider's `mmap` needs no hook, and its `ioctl` fails in
//! the way that sends libibverbs to `write`.

mod abi;
mod command;
mod context;
mod dispatch;
#[cfg(target_arch = "x86_64")]
mod divert_store;
mod doorbells;
mod events;
mod handles;
mod node;
mod queries;
mod queues;
mod resources;

pub use node::open;
