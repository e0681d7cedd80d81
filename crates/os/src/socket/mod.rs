//! Socket calls that `std` and `nix` lack.

pub mod datagrams;
pub mod descriptors;
