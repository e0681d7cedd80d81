//! Small containers that check their bounds once, not at each use. Each is safe to use in
//! any way.
#![allow(unsafe_code)]

mod cursor;
mod device;
pub mod records;

pub use cursor::{CqeCursor, CursorPosition};
pub use device::DeviceRef;
