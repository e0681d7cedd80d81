//! The fabric: the directory in which devices find each other, and its sockets.

mod cm_transport;
mod directory;
mod gather;
mod home;
pub(crate) mod listener;
pub(crate) mod member;
pub(crate) mod ports;
mod survey;

pub use cm_transport::{CmTransport, Heard, LineId, Ringer};
pub use directory::Fabric;
pub use gather::ExitNotice;
pub use member::{BLOCK_SIZE, Member, Place};
pub(crate) use ports::range_lock;
pub use ports::{Claim, Ports};
pub use survey::{Surveyed, survey};
