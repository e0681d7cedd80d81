//! Busy-poll waits: waiting for a CQ's event in a call of ours, which runs the engines meanwhile.
//!
//! Arming a CQ puts its engines into interrupt mode, since the program may go to sleep where we
//! cannot see it. Each event then costs two wake-ups. A program whose last wait was a busy-poll is
//! trusted to wait so again, and that call leaves polling mode if it has to sleep. If the call does
//! not come, polling mode expires, which ends the trust.

use super::Engines;
use super::oversubscription::POLL_BUDGET;
use super::thread::SPIN;
use crate::backoff::AdaptiveBackoff;
use crate::cq::{BusyPoll, notification};
use bnxt_re_backend::CqId;
use bnxt_re_os::sync::{Mutex, lock};
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::time::{Duration, Instant};

/// Enough to yield once on an oversubscribed core, where the time that other threads take is not
/// wasted.
const LEAST_POLLS: u32 = POLL_BUDGET + 1;
const POLLS_PER_CLOCK_READ: u32 = 32;

fn with_backoff<T>(
    backoff: &Mutex<AdaptiveBackoff>,
    spin: impl FnOnce() -> Option<T>,
) -> Option<T> {
    if !lock(backoff).should_wait() {
        return None;
    }
    let found = spin();
    lock(backoff).note(found.is_some());
    found
}

impl Engines {
    /// Makes sure that somebody runs the engines of a CQ that is being armed.
    pub fn before_arming(&self, cq: CqId) {
        self.neighbours.should_sleep_instead(Instant::now);
        let engines = self.common.cq_engines(cq).load(Relaxed);
        let Some(cell) = self.engines_of(cq).next() else { return };
        let is_trusted = |busy_poll: &BusyPoll| {
            busy_poll.engines.fetch_or(engines, SeqCst);
            busy_poll.trusted_until.load(SeqCst) == self.expiries.load(Relaxed).wrapping_add(1)
        };
        let trusts = cell
            .engine
            .lock()
            .cx
            .cqs
            .with(cq.0, |it| it.busy_poll.as_deref().is_some_and(is_trusted));
        if trusts != Some(true) {
            self.enter_interrupt_mode(engines);
        }
    }

    /// Runs the engines for a short while, until `take` gives an event. If it gives none, the
    /// progress thread has taken over, and the caller may sleep.
    pub fn busy_poll<T>(&self, busy_poll: &BusyPoll, take: impl Fn() -> Option<T>) -> Option<T> {
        let engines = || busy_poll.engines.load(Relaxed);
        let look = || {
            notification::deferring(|| {
                self.poll_each(engines());
                take()
            })
        };
        let event = if self.neighbours.is_present(Instant::now) {
            with_backoff(&busy_poll.backoff_beside_neighbour, || self.spin(Duration::MAX, look))
        } else {
            with_backoff(&busy_poll.backoff, || {
                self.poll_if_oversubscribed(engines());
                self.spin(Duration::MAX, look)
            })
        };
        // While this thread sleeps, another may arm a CQ for it.
        let expiries = self.expiries.load(Relaxed);
        busy_poll.trusted_until.store(expiries.wrapping_add(event.is_some().into()), SeqCst);
        if event.is_none() {
            self.enter_interrupt_mode(busy_poll.engines.load(SeqCst));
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
        // With no CPU-bound neighbour, a spin yields to any thread that needs the core, so it needs
        // no backoff.
        if self.neighbours.is_present(Instant::now) {
            with_backoff(&busy_poll.backoff_beside_neighbour, spin)
        } else {
            spin()
        }
    }

    fn spin<T>(&self, timeout: Duration, mut look: impl FnMut() -> Option<T>) -> Option<T> {
        let start = Instant::now();
        let (mut now, mut polls) = (start, 0);
        loop {
            let has_neighbour = self.neighbours.should_sleep_instead(|| now);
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

    /// When oversubscribed, the progress thread takes all the work, so the program would never
    /// enter polling mode, and each message would cost a wake-up.
    fn poll_if_oversubscribed(&self, engines: u32) {
        let oversubscribed =
            self.cells_in(engines).filter(|cell| cell.oversubscription.is_severe());
        oversubscribed
            .filter_map(|cell| cell.engine.try_lock())
            .for_each(|mut it| it.enter_polling_mode());
    }

    fn enter_interrupt_mode(&self, engines: u32) {
        self.cells_in(engines).for_each(|cell| cell.engine.lock().enter_interrupt_mode());
    }
}
