//! RoCEv2: packets, their checksum, and the ways that they travel.

mod batch;
mod capture;
mod header;
pub mod icrc;
mod port;
mod udp;

pub use batch::{Batch, Entry, Envelope};
pub use capture::Capture;
pub use header::{Header, Operation, Syndrome};
pub use port::{DEFAULT_RECEIVE_BUFFER, Host, Port};
pub use udp::{Interface, UdpHost};

/// The UDP port that every packet goes to.
pub const UDP_PORT: u16 = 4791;
