//! Listing and opening devices, ports, addresses and asynchronous events.

mod context;
mod events;
mod handle;
mod listing;
mod port;

pub use context::Context;
pub use listing::{DeviceInfo, list};
pub use port::{GidChoice, Port, PortInfo};
