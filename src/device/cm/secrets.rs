//! Numbers that a peer cannot work out from those it has seen.

use std::hash::{BuildHasher, RandomState};

/// A counter under a hash whose key is the system's.
pub struct Secrets {
    key: RandomState,
    /// Children of one parent start with the same key.
    process: u32,
    count: u64,
}

impl Secrets {
    pub fn new() -> Self {
        Self { key: RandomState::new(), process: std::process::id(), count: 0 }
    }

    pub fn draw(&mut self) -> u32 {
        self.count += 1;
        self.key.hash_one((self.process, self.count)) as u32
    }
}
