//! The lock on one rank's part of a window.

use crate::comm::transport::Lock;
use std::collections::VecDeque;

#[derive(Debug, Default)]
pub struct Locks {
    holders: Vec<usize>,
    is_exclusive: bool,
    /// Requests in arrival order, so that shared and exclusive ones do not starve each other.
    waiting: VecDeque<(usize, Lock)>,
    /// A rank that failed while it held the lock exclusively.
    pub poisoned_by: Option<usize>,
}

impl Locks {
    /// Queues a request. Returns `false` if that rank already holds or awaits the lock.
    pub fn ask(&mut self, rank: usize, claim: Lock) -> bool {
        let is_new =
            !self.holders.contains(&rank) && self.waiting.iter().all(|(of, _)| *of != rank);
        self.waiting.extend(is_new.then_some((rank, claim)));
        is_new
    }

    /// The next rank whose wait is over. It now holds the lock, unless the lock is poisoned.
    pub fn admit(&mut self) -> Option<usize> {
        if self.poisoned_by.is_some() {
            return self.waiting.pop_front().map(|(rank, _)| rank);
        }
        let (is_free, is_shared) = (self.holders.is_empty(), !self.is_exclusive);
        let may_hold = |(_, claim): &mut (_, Lock)| is_free || is_shared && *claim == Lock::Shared;
        let (rank, claim) = self.waiting.pop_front_if(may_hold)?;
        self.holders.push(rank);
        self.is_exclusive = claim == Lock::Exclusive;
        Some(rank)
    }

    /// Takes the lock from a rank, and says whether it had it.
    pub fn release(&mut self, rank: usize) -> bool {
        self.holders.extract_if(.., |holder| *holder == rank).count() != 0
    }

    /// Forgets a rank that has failed.
    pub fn forget(&mut self, rank: usize) {
        self.waiting.retain(|(of, _)| *of != rank);
        if self.release(rank) && self.is_exclusive {
            self.poisoned_by = Some(rank);
        }
    }

    pub fn has_waiters(&self) -> bool {
        !self.waiting.is_empty()
    }
}
