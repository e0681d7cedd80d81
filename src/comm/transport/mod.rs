//! One ordered, flow-controlled stream of records to each peer, over two connections and a ring.

mod channel;
mod connection;
mod handshake;
mod inbox;
mod network;
mod pace;
mod parting;
mod parts;
mod pool;
mod rail;
mod receiving;
mod ring;
mod senders;
mod sending;
mod transfer;
mod upkeep;
pub mod wire;

pub use channel::{Channel, State};
pub use connection::{Errand, Purpose, Work};
pub use network::{Event, Network};
pub use pool::{Pool, Shelf};
pub use rail::Rail;
pub use transfer::{PIECES_AT_ONCE, Piece};
pub use wire::Context;
