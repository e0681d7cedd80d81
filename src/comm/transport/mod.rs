//! One ordered, flow-controlled stream of records to each peer, over two connections and a ring.

mod burst;
mod channel;
mod completions;
mod connection;
mod delivery;
mod device;
mod disconnect;
mod eager_rdma;
mod handshake;
mod inbox;
mod liveness;
mod network;
mod notice;
mod parts;
mod path;
mod posting;
mod receiving;
mod rendezvous;
mod ring;
mod sending;
mod timers;
pub mod wire;
mod work;

pub use channel::{Channel, State};
pub use completions::Event;
pub use device::LocalDevice;
pub use network::Network;
pub use notice::{Lock, Notice};
pub use rendezvous::{Chunk, MAX_CHUNKS};
pub use wire::Context;
pub use work::{FetchId, RmaChunk, RmaTransfer, Work};
