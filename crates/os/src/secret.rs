//! Numbers that nobody else can guess.

use std::hash::{BuildHasher, RandomState};

/// A keyed hash, whose key the standard library draws from the kernel and changes each time.
pub fn secret() -> u64 {
    // Children of one parent start with the same key.
    RandomState::new().hash_one((std::process::id(), std::time::Instant::now()))
}
