//! The job's progress thread, which runs the engine and its timers while the program makes no calls.

use super::exit::Stage;
use super::{Engine, SharedEngine};
use crate::CompletionQueue;
use bnxt_re_os::sync::spin::{spin, without_spinning};
use bnxt_re_os::sync::tuning::TICK;
use nix::poll::{PollFd, PollFlags, ppoll};
use std::ops::ControlFlow;
use std::os::fd::AsFd;
use std::sync::atomic::Ordering::{Acquire, Relaxed};
use std::time::{Duration, Instant};

impl SharedEngine {
    /// The body of the progress thread.
    pub fn run_thread(&self) {
        let cqs = self.lock().network.devices.iter().map(|device| device.cq.clone()).collect();
        let mut thread =
            ProgressThread { shared: self, cqs, seen: [0; 2], due: None, was_used: false };
        while !self.is_stopping.load(Acquire) {
            thread.step();
        }
        if self.exit.is_requested() {
            thread.serve_during_exit();
        }
        self.exit.advance_to(Stage::Ended);
    }
}

struct ProgressThread<'a> {
    shared: &'a SharedEngine,
    cqs: Vec<CompletionQueue>,
    /// The program's passes and deferred calls, at the last check.
    seen: [u32; 2],
    /// When the timers are next due.
    due: Option<Instant>,
    /// Whether the program has run a progress pass since the timers last ran.
    was_used: bool,
}

impl ProgressThread<'_> {
    fn counts(&self) -> [u32; 2] {
        [&self.shared.passes, &self.shared.deferred_calls].map(|count| count.load(Relaxed))
    }

    fn step(&mut self) {
        let shared = self.shared;
        let handed_over = shared.handed_over.swap(false, Acquire);
        let (now, before) = (self.counts(), self.seen);
        self.seen = now;
        self.was_used |= now[0] != before[0];
        if handed_over || now == before {
            return self.take_over();
        }
        if now[0] == before[0] {
            // The program makes calls but runs no pass: it only sends, or only takes messages that
            // are ready.
            shared.progress(&mut shared.lock());
        }
        let is_due = self.due.map_or(self.was_used, |due| Instant::now() >= due);
        if is_due | shared.has_new_timer.swap(false, Relaxed) {
            self.run_timers(&mut shared.lock());
        }
        self.sleep(Some(TICK), &[]);
    }

    fn run_timers(&mut self, engine: &mut Engine) {
        let is_awaited = std::mem::take(&mut self.was_used) || self.shared.waiters.has_sleepers();
        let (shared, now) = (self.shared, Instant::now());
        let absent_peers = engine.network.absent_peers(now);
        if !absent_peers.is_empty() {
            // First deliver what those peers sent before they went.
            _ = (0..1024).all(|_| shared.progress(engine));
            absent_peers.into_iter().for_each(|(rank, cause)| _ = engine.network.fail(rank, cause));
        }
        self.due = engine.network.run_timers(now, is_awaited || engine.windows.is_waiting());
        if !engine.network.newly_failed.is_empty() {
            shared.progress(engine);
        }
    }

    /// Runs the engine until the program calls again, or until it is idle, and then sleeps.
    fn take_over(&mut self) {
        let shared = self.shared;
        // Only one-sided traffic is worth a spin. A sleeper that was woken will poll for itself.
        let mut is_serving = false;
        loop {
            let deadline = (!is_serving).then(Instant::now);
            match spin(deadline, |_| self.run_pass(&mut is_serving)) {
                Some(ControlFlow::Break(())) => return,
                Some(ControlFlow::Continue(())) => {}
                None => break,
            }
        }
        let mut engine = shared.lock();
        engine.network.close_rings();
        self.run_timers(&mut engine);
        if let Err(error) = without_spinning(|| self.cqs.iter().try_for_each(CompletionQueue::arm))
        {
            engine.network.fail_all(error);
        }
        if shared.progress(&mut engine) {
            return;
        }
        (engine.is_parked, engine.network.needs_progress) = (true, false);
        let cqs = if engine.network.is_broken() { &[] } else { &self.cqs[..] };
        let next_poll = engine.network.may_miss_rings().then_some(TICK);
        drop(engine);
        let until_due = self.due.map(|due| due - Instant::now());
        self.sleep(until_due.into_iter().chain(next_poll).min(), cqs);
        shared.lock().is_parked = false;
    }

    /// Runs a pass, unless the program is back. `None` means that there was no work.
    fn run_pass(&mut self, is_serving: &mut bool) -> Option<ControlFlow<()>> {
        let shared = self.shared;
        if self.counts() != self.seen || shared.is_stopping.load(Relaxed) {
            return Some(ControlFlow::Break(()));
        }
        let engine = &mut *shared.lock();
        let progressed = shared.progress(engine);
        if self.due.is_some_and(|due| Instant::now() >= due) {
            self.run_timers(engine);
        }
        let has_served = progressed && std::mem::take(&mut engine.windows.has_served);
        *is_serving |= has_served && !shared.waiters.has_sleepers();
        progressed.then_some(ControlFlow::Continue(()))
    }

    /// Lets the exit continue once each peer's NIC has accepted all that was sent, or that peer has
    /// failed. It keeps serving until the process ends, since a rank in another thread may still be
    /// delivering.
    fn serve_during_exit(&mut self) -> ! {
        let shared = self.shared;
        let mut ranks = shared.lock().network.stop_sends();
        shared.exit.advance_to(Stage::Delivering);
        loop {
            let mut engine = shared.lock();
            let progressed = shared.progress(&mut engine);
            self.run_timers(&mut engine);
            ranks.retain(|&rank| engine.network.flush(rank).is_none());
            drop(engine);
            if ranks.is_empty() {
                shared.exit.advance_to(Stage::Ended);
            }
            if !progressed {
                self.sleep(Some(TICK), &[]);
            }
        }
    }

    fn sleep(&self, timeout: Option<Duration>, cqs: &[CompletionQueue]) {
        let descriptors = cqs.iter().flat_map(CompletionQueue::descriptor);
        let descriptors = std::iter::once(self.shared.waker.as_fd()).chain(descriptors);
        let mut watched: Vec<_> =
            descriptors.map(|fd| PollFd::new(fd, PollFlags::POLLIN)).collect();
        // A signal only ends the sleep early.
        let _ = ppoll(&mut watched, timeout.map(Into::into), None);
        if watched[0].any() == Some(true) {
            let _ = self.shared.waker.read();
        }
    }
}
