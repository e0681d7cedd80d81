//! Protection domains, regions, windows and address handles.
//!
//! A request names a window or an address handle by number, and may outlive it. So each PD has tables
//! in which a post looks up the pointers that the provider needs.

mod ah;
mod mr;
mod mw;
mod pd;
mod windows;

pub use ah::{Ah, AhHandle};
pub use mr::Mr;
pub use mw::Mw;
pub use pd::Pd;
