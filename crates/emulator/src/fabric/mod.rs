//! The fabric: a private directory in which one user's devices find each other.
//!
//! It holds a listening socket for each device, and the file of QP numbers' owners. Both transports
//! and the connection manager are built on it.

mod directory;
mod gather;
mod home;
mod listener;
pub(crate) mod member;
mod range_lock;

pub use directory::Fabric;
pub use gather::ExitNotice;
pub use listener::{BROKER_NAME, Listener, Socket, peer_process};
pub use member::{BLOCK_SIZE, EngineAddress, Member};
pub use range_lock::{RangeLock, conflicting_lock, try_lock_range};
