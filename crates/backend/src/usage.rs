//! How full queues are.

use serde::{Deserialize, Serialize};
use std::sync::atomic::{AtomicU32, AtomicU64, Ordering::Relaxed};

/// How much of a queue is in use.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Fill {
    /// The entries in use.
    pub used: u32,
    /// The capacity.
    pub size: u32,
}

/// The counts that a driver publishes for a CQ, and that the device reads only for reports. The
/// CQ's doorbell cannot serve, since it may be half a ring late.
#[derive(Debug, Default)]
#[repr(align(64))] // Every poll writes to it.
pub struct CqUsage {
    taken: AtomicU64,
    capacity: AtomicU32,
}

impl CqUsage {
    /// Counts CQEs that have been polled or purged. Only one thread at a time may call this.
    #[inline]
    pub fn count_taken(&self, cqes: u64) {
        self.taken.store(self.taken.load(Relaxed) + cqes, Relaxed);
    }

    /// The completions that the program asked the CQ to hold. Its ring may be larger.
    pub fn capacity(&self) -> u32 {
        self.capacity.load(Relaxed)
    }

    /// Sets the capacity, at creation or after a resize.
    pub fn set_capacity(&self, capacity: u32) {
        self.capacity.store(capacity, Relaxed);
    }

    /// The unread completions, given the CQEs that the device has ever written, cut-offs excepted.
    pub fn fill(&self, written: u64) -> Fill {
        let used = written.saturating_sub(self.taken.load(Relaxed));
        Fill { used: used as u32, size: self.capacity() }
    }
}
