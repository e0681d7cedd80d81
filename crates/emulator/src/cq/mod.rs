//! The device's side of completion queues.

pub mod notification;
mod writer;

pub use writer::{CqSnapshot, CqWriter};
