//! Waiting for a CQ's event in a call of ours, which can run the device meanwhile.
//!
//! Arming a CQ hands its engines to the background thread, since the program may go to sleep
//! where we cannot see it. Each event then costs two wake-ups. A program that last waited in
//! [`Nic::keep_vigil`] is trusted to do so again, and the handing over is left to that call.
//! If it does not come, the leases run out, which ends the trust.

use super::Nic;
use super::background::SPIN;
use super::payoff::Payoff;
use crate::control::{CqId, Result};
use crate::memory::sync::{Mutex, lock};
use std::sync::Arc;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::time::Instant;

/// On a crowded core a poll gives way to others, and the time that they take is no waste.
const LEAST_POLLS: u32 = 256;

/// What the device knows of the waits on one completion channel.
#[derive(Debug, Default)]
pub struct Vigil {
    /// A bit for each engine of the CQs that have been armed.
    engines: AtomicU32,
    /// One more than the NIC's count of expired leases at the last wait.
    trusted_until: AtomicU32,
    spinning: Mutex<Payoff>,
}

impl Nic {
    /// Says that a CQ's events may be awaited with this vigil.
    pub fn attach_vigil(&self, cq: CqId, vigil: Arc<Vigil>) -> Result<()> {
        self.with_cq(cq, |writer| writer.vigil = Some(vigil))
    }

    /// Makes sure that somebody runs the engines of a CQ that is being armed.
    pub(super) fn before_arming(&self, cq: CqId) {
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
        let mut event = None;
        if lock(&vigil.spinning).tries() {
            let (start, mut polls) = (Instant::now(), 0);
            while event.is_none() && (polls < LEAST_POLLS || start.elapsed() < SPIN) {
                polls += 1;
                self.poll_each(vigil.engines.load(Relaxed));
                event = take();
            }
            lock(&vigil.spinning).note(event.is_some());
        }
        // While this thread sleeps, another may arm a CQ for it.
        let expiries = self.expiries.load(Relaxed);
        vigil.trusted_until.store(expiries.wrapping_add(event.is_some().into()), SeqCst);
        if event.is_none() {
            self.surrender(vigil.engines.load(SeqCst));
        }
        event
    }

    fn surrender(&self, engines: u32) {
        self.cells_in(engines).for_each(|cell| cell.engine.lock().surrender());
    }
}
