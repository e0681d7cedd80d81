//! `/dev/infiniband/uverbsN`: the kernel driver that rdma-core's own bnxt_re provider talks to.
//!
//! The descriptor is a memfd, so the provider's `mmap` needs no hook. An `ioctl` fails with ENOTTY,
//! which makes libibverbs fall back to `write` commands.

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
