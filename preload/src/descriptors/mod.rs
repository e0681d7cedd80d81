//! Bookkeeping on file descriptors, which the hooks consult on every call.

pub mod internal;
pub mod set;
