//! Registered memory: keys, regions, windows, and the access check.

mod access;
mod key_cache;
mod keys;
mod revocation;
mod rkey_randomisation;
pub mod scatter;

pub use access::{Claim, QpAccess, Region};
pub use key_cache::KeyCache;
pub use keys::Keys;
pub use revocation::{PeerMapping, PeerMappings};
