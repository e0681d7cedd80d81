//! Waiting for a CQ's event in a call of ours, which can run the device meanwhile.
//!
//! Arming a CQ hands its engines to the background thread, since the program may go to sleep
//! where we cannot see it. Each event then costs two wake-ups. A program that last waited in
//! [`Nic::busy_poll`] is trusted to do so again, and the handing over is left to that call.
//! If it does not come, the leases run out, which ends the trust.

use crate::adaptive_backoff::AdaptiveBackoff;
use crate::oversubscription::POLL_BUDGET;
use crate::progress_thread::SPIN;
use crate::{Nic, deferred_notification};
use bnxt_re_backend::{CqId, Result};
use bnxt_re_os::sync::{Mutex, lock};
use std::sync::Arc;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::time::{Duration, Instant};

/// Enough to give way once on a crowded core, where the time that others take is no waste.
const LEAST_POLLS: u32 = POLL_BUDGET + 1;
const POLLS_PER_CLOCK_READ: u32 = 32;

/// What the device knows of the waits on one completion channel.
#[derive(Debug, Default)]
pub struct BusyPoll {
    /// A bit for each engine of the CQs that have been armed.
    engines: AtomicU32,
    /// One more than the NIC's count of expired leases at the last wait.
    trusted_until: AtomicU32,
    spinning: Mutex<AdaptiveBackoff>,
    /// A spin that may not give way fails for reasons of its own.
    spinning_beside_neighbour: Mutex<AdaptiveBackoff>,
}

fn if_it_pays<T>(
    adaptive_backoff: &Mutex<AdaptiveBackoff>,
    spin: impl FnOnce() -> Option<T>,
) -> Option<T> {
    if !lock(adaptive_backoff).tries() {
        return None;
    }
    let found = spin();
    lock(adaptive_backoff).note(found.is_some());
    found
}

impl Nic {
    /// Says that a CQ's events may be awaited with this vigil.
    pub fn attach_busy_poll(&self, cq: CqId, busy_poll: Arc<BusyPoll>) -> Result<()> {
        self.with_cq(cq, |writer| writer.busy_poll = Some(busy_poll))
    }

    /// Makes sure that somebody runs the engines of a CQ that is being armed.
    pub(super) fn before_arming(&self, cq: CqId) {
        self.neighbours.warn_sleeper(Instant::now);
        let engines = self.common.cq_engines(cq).load(Relaxed);
        let is_trusted = |busy_poll: &Arc<BusyPoll>| {
            busy_poll.engines.fetch_or(engines, SeqCst);
            busy_poll.trusted_until.load(SeqCst) == self.expiries.load(Relaxed).wrapping_add(1)
        };
        let kept = self.with_cq(cq, |writer| writer.busy_poll.as_ref().is_some_and(is_trusted));
        if !kept.unwrap_or(false) {
            self.surrender(engines);
        }
    }

    /// Runs the device for a short while, until `take` gives an event. If it gives none, the
    /// background thread has taken over, and the caller may sleep.
    pub fn busy_poll<T>(&self, busy_poll: &BusyPoll, take: impl Fn() -> Option<T>) -> Option<T> {
        let engines = || busy_poll.engines.load(Relaxed);
        let look = || {
            deferred_notification::ring_after(|| {
                self.poll_each(engines());
                take()
            })
        };
        let event = if self.neighbours.are_near(Instant::now) {
            if_it_pays(&busy_poll.spinning_beside_neighbour, || self.spin(Duration::MAX, look))
        } else {
            if_it_pays(&busy_poll.spinning, || {
                self.poll_if_oversubscribed(engines());
                self.spin(Duration::MAX, look)
            })
        };
        // While this thread sleeps, another may arm a CQ for it.
        let expiries = self.expiries.load(Relaxed);
        busy_poll.trusted_until.store(expiries.wrapping_add(event.is_some().into()), SeqCst);
        if event.is_none() {
            self.surrender(busy_poll.engines.load(SeqCst));
        }
        event
    }

    /// Polls by `look` for a short while, or until `timeout`, for a thread that then arms a CQ.
    pub fn spin_before_arming<T>(
        &self,
        busy_poll: &BusyPoll,
        timeout: Duration,
        look: impl FnMut() -> Option<T>,
    ) -> Option<T> {
        let spin = || self.spin(timeout, look);
        // With no hog, a spin gives way to whoever needs the core.
        if self.neighbours.are_near(Instant::now) {
            if_it_pays(&busy_poll.spinning_beside_neighbour, spin)
        } else {
            spin()
        }
    }

    fn spin<T>(&self, timeout: Duration, mut look: impl FnMut() -> Option<T>) -> Option<T> {
        let start = Instant::now();
        let (mut now, mut polls) = (start, 0);
        loop {
            let has_neighbour = self.neighbours.warn_sleeper(|| now);
            let spent = now - start;
            if spent >= timeout || spent >= SPIN && (has_neighbour || polls >= LEAST_POLLS) {
                return None;
            }
            if let Some(found) = (0..POLLS_PER_CLOCK_READ).find_map(|_| look()) {
                return Some(found);
            }
            (now, polls) = (Instant::now(), polls + POLLS_PER_CLOCK_READ);
        }
    }

    /// In a crowd the background thread would come first to all that could earn a lease, and each
    /// message would wake it meanwhile.
    fn poll_if_oversubscribed(&self, engines: u32) {
        let oversubscribed =
            self.cells_in(engines).filter(|cell| cell.oversubscription.is_severe());
        oversubscribed
            .filter_map(|cell| cell.engine.try_lock())
            .for_each(|mut it| it.enter_polling_mode());
    }

    fn surrender(&self, engines: u32) {
        self.cells_in(engines).for_each(|cell| cell.engine.lock().surrender());
    }
}
