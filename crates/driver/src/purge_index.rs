//! Where each QP's unread CQEs are, so that destroying many QPs reads each CQE once.

use std::collections::HashMap;

/// The positions of a ring's CQEs, by QP handle. Some of those CQEs may have been polled since.
#[derive(Default)]
pub struct PurgeIndex {
    positions: HashMap<u64, Vec<u32>>,
    end: u32,
}

impl PurgeIndex {
    /// The position after the last that was noted.
    pub fn end(&self) -> u32 {
        self.end
    }

    /// Notes the next CQE, unless memory is short: destroying a QP must work even then.
    pub fn note(&mut self, position: u32, handle: u64) -> Option<()> {
        self.positions.try_reserve(1).ok()?;
        let positions = self.positions.entry(handle).or_default();
        positions.try_reserve(1).ok()?;
        positions.push(position);
        self.end = position + 1;
        Some(())
    }

    /// Removes a QP's positions, and returns them in order.
    pub fn take(&mut self, handle: u64) -> Vec<u32> {
        self.positions.remove(&handle).unwrap_or_default()
    }
}
