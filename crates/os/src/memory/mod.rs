//! Memory that a device, a peer process or the program may change at any time.

pub mod cross_memory;
pub mod guarded;
pub mod mapped_box;
pub mod mappings;
pub mod pages;
pub mod pinnable;
pub mod pinning;
pub mod region;
pub mod registers;
pub mod rseq;
pub mod sealed;
pub mod span;
pub mod transfer;
pub mod words;
