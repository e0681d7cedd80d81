//! Our devices' part of `/sys` and `/dev`: a tree of ordinary files, laid over the host's.
//!
//! The RDMA classes are replaced whole, so the host's own RDMA devices cannot be seen. The folders
//! above them list the host's entries and ours.

mod contents;
pub mod listing;
pub mod live;
mod names;
mod pci;
mod redirected;
mod resolve;
mod tree;

pub use names::{may_matter, root_length_in};
pub use redirected::Redirected;
pub use resolve::{PathBuffer, holds, redirect};
