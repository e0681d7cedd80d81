//! The memory behind memory regions: the caller's own, allocated privately, or shared with peers.

mod allocation;
mod registered;
mod shared;

pub use allocation::{Allocation, Piece};
pub use registered::Registered;
pub use shared::SharedMemory;
