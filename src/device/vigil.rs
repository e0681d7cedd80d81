//! Waiting for a CQ's event in a call of ours, which can run the device meanwhile.
//!
//! Arming a CQ hands its engines to the background thread, since the program may go to sleep
//! where we cannot see it. Each event then costs two wake-ups. A program that last waited in
//! [`Nic::keep_vigil`] is trusted to do so again, and the handing over is left to that call.
//! If it does not come, the leases run out, which ends the trust.

use super::background::SPIN;
use super::crowding::POLLS_PER_SPELL;
use super::payoff::Payoff;
use super::{Nic, bells};
use crate::control::{CqId, Result};
use crate::memory::sync::{Mutex, lock};
use std::sync::Arc;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::time::{Duration, Instant};

/// Enough to give way once on a crowded core, where the time that others take is no waste.
const LEAST_POLLS: u32 = POLLS_PER_SPELL + 1;
const POLLS_PER_CLOCK_READ: u32 = 32;

/// What the device knows of the waits on one completion channel.
#[derive(Debug, Default)]
pub struct Vigil {
    /// A bit for each engine of the CQs that have been armed.
    engines: AtomicU32,
    /// One more than the NIC's count of expired leases at the last wait.
    trusted_until: AtomicU32,
    spinning: Mutex<Payoff>,
    /// A spin that may not give way fails for reasons of its own.
    spinning_beside_hog: Mutex<Payoff>,
}

fn if_it_pays<T>(payoff: &Mutex<Payoff>, spin: impl FnOnce() -> Option<T>) -> Option<T> {
    if !lock(payoff).tries() {
        return None;
    }
    let found = spin();
    lock(payoff).note(found.is_some());
    found
}

impl Nic {
    /// Says that a CQ's events may be awaited with this vigil.
    pub fn attach_vigil(&self, cq: CqId, vigil: Arc<Vigil>) -> Result<()> {
        self.with_cq(cq, |writer| writer.vigil = Some(vigil))
    }

    /// Makes sure that somebody runs the engines of a CQ that is being armed.
    pub(super) fn before_arming(&self, cq: CqId) {
        self.hogs.warn_sleeper(Instant::now);
        let engines = self.common.cq_engines(cq).load(Relaxed);
        let is_trusted = |vigil: &Arc<Vigil>| {
            vigil.engines.fetch_or(engines, SeqCst);
            vigil.trusted_until.load(SeqCst) == self.expiries.load(Relaxed).wrapping_add(1)
        };
        let kept = self.with_cq(cq, |writer| writer.vigil.as_ref().is_some_and(is_trusted));
        if !kept.unwrap_or(false) {
            self.surrender(engines);
        }
    }

    /// Runs the device for a short while, until `take` gives an event. If it gives none, the
    /// background thread has taken over, and the caller may sleep.
    pub fn keep_vigil<T>(&self, vigil: &Vigil, take: impl Fn() -> Option<T>) -> Option<T> {
        let engines = || vigil.engines.load(Relaxed);
        let look = || {
            bells::ring_after(|| {
                self.poll_each(engines());
                take()
            })
        };
        let event = if self.hogs.are_near(Instant::now) {
            if_it_pays(&vigil.spinning_beside_hog, || self.spin(Duration::MAX, look))
        } else {
            if_it_pays(&vigil.spinning, || {
                self.lease_if_crowded(engines());
                self.spin(Duration::MAX, look)
            })
        };
        // While this thread sleeps, another may arm a CQ for it.
        let expiries = self.expiries.load(Relaxed);
        vigil.trusted_until.store(expiries.wrapping_add(event.is_some().into()), SeqCst);
        if event.is_none() {
            self.surrender(vigil.engines.load(SeqCst));
        }
        event
    }

    /// Polls by `look` for a short while, or until `timeout`, for a thread that then arms a CQ.
    pub fn spin_before_arming<T>(
        &self,
        vigil: &Vigil,
        timeout: Duration,
        look: impl FnMut() -> Option<T>,
    ) -> Option<T> {
        let spin = || self.spin(timeout, look);
        // With no hog, a spin gives way to whoever needs the core.
        if self.hogs.are_near(Instant::now) {
            if_it_pays(&vigil.spinning_beside_hog, spin)
        } else {
            spin()
        }
    }

    fn spin<T>(&self, timeout: Duration, mut look: impl FnMut() -> Option<T>) -> Option<T> {
        let start = Instant::now();
        let (mut now, mut polls) = (start, 0);
        loop {
            let is_hogged = self.hogs.warn_sleeper(|| now);
            let spent = now - start;
            if spent >= timeout || spent >= SPIN && (is_hogged || polls >= LEAST_POLLS) {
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
    fn lease_if_crowded(&self, engines: u32) {
        let crowded = self.cells_in(engines).filter(|cell| cell.crowding.is_severe());
        crowded.filter_map(|cell| cell.engine.try_lock()).for_each(|mut it| it.take_leases());
    }

    fn surrender(&self, engines: u32) {
        self.cells_in(engines).for_each(|cell| cell.engine.lock().surrender());
    }
}
