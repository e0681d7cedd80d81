//! Progress: the engine that holds a job's state, and the threads that run it.

mod engine;
mod exit;
mod shared;
mod thread;

pub use engine::Engine;
pub use exit::Exit;
pub use shared::{RingPoll, SharedEngine};
