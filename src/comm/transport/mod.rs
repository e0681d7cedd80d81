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
use path::SendPath;
pub use rendezvous::MAX_CHUNKS;
use wire::{CONTROL_BYTES, Trailer, WORD};
pub use wire::{Context, Control, Kind, WireRecord};
pub use work::{Chunk, FetchId, RmaChunk, RmaTransfer, Work};
use work::{Posted, WrId};
