//! The engine's side of one-sided windows: the origin's queues, and the target's operations and
//! locks. The program's side is in `window`.

mod element;
mod fetches;
mod locks;
mod operation;
pub mod origin;
mod registry;
mod result;
mod staging;
mod target;

pub use element::{Element, Integer, Op};
pub use operation::{Operation, RmaOpcode, apply};
pub use registry::{WindowAccess, WindowState, Windows};
pub use result::Fetched;
pub use staging::{SpareFragments, Staging};
