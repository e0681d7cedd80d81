//! A waiter's epoll set. The thread keeps it between waits, until a NIC that it covers has no CQ.

use super::Engines;
use bnxt_re_os::sync::{Mutex, lock};
use nix::sys::epoll::Epoll;
use std::sync::{Arc, Weak};

#[derive(Default)]
pub struct SleepSet(Mutex<Option<Arc<Epoll>>>);

/// The sets that have a NIC's wakers.
#[derive(Default)]
pub struct SleepSets(Mutex<Vec<Weak<SleepSet>>>);

impl SleepSet {
    pub fn get_or_make(
        &self,
        make: impl FnOnce() -> nix::Result<Epoll>,
    ) -> nix::Result<Arc<Epoll>> {
        if let Some(epoll) = lock(&self.0).clone() {
            return Ok(epoll);
        }
        let epoll = Arc::new(make()?);
        Ok(lock(&self.0).insert(epoll).clone())
    }
}

impl Engines {
    pub(super) fn note_sleep_set(&self, set: &Arc<SleepSet>) {
        let (mut sets, set) = (lock(&self.sleep_sets.0), Arc::downgrade(set));
        sets.retain(|known| known.strong_count() != 0 && !known.ptr_eq(&set));
        sets.push(set);
    }

    /// Closes the sets. One in which a thread is asleep stays open until that wait ends.
    pub fn close_sleep_sets(&self) {
        let sets = std::mem::take(&mut *lock(&self.sleep_sets.0));
        sets.iter().filter_map(Weak::upgrade).for_each(|set| *lock(&set.0) = None);
    }
}
