//! The emulated part of `/sys` and `/dev`: a tree of ordinary files, overlaid on the host's.
//!
//! The RDMA classes are replaced whole, so the host's own RDMA devices are hidden. Their parents
//! are *merged directories*, which list both the host's entries and the tree's.

mod contents;
pub mod listing;
pub mod live;
mod names;
mod pci;
mod redirected;
mod resolve;
mod tree;

pub use names::{may_be_emulated, root_length_in};
pub use redirected::Redirected;
pub use resolve::{PathBuffer, is_emulated_sysfs, redirect};
