//! Small containers that check their bounds once, not at each use. This is all of the driver's
//! `unsafe`, and each is safe to use in any way, but for the one rule of [`records::Ids`].
#![allow(unsafe_code)]

mod cursor;
mod device;
pub mod records;

pub use cursor::{Cursor, Place};
pub use device::Device;
