//! The fabric: the directory in which devices find each other, and its sockets.

mod directory;
mod gather;
mod home;
pub(crate) mod listener;
pub(crate) mod member;
mod range_lock;

pub use directory::Fabric;
pub use gather::ExitNotice;
pub use listener::{BROKER_NAME, Listener, Socket, peer_process};
pub use member::{BLOCK_SIZE, Member, Place};
pub(crate) use range_lock::range_lock;
pub use range_lock::{RangeLock, conflicting_lock, try_lock_range};
