//! Blocking waits: spin, and then sleep until notified.

use bnxt_re_os::sync::{AtomicU32, Condvar, Mutex, fence, lock};
use bnxt_re_os::sync::{spin::spin, tuning::LOOKS_PER_CLOCK};
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::time::{Duration, Instant};

/// The result of one poll by a waiter.
pub enum WaitStep<R> {
    /// The wait is over.
    Done(R),
    /// The wait goes on, but other work was done.
    Progressed,
    /// There was no work.
    Idle,
}

/// Where waiting threads sleep.
#[derive(Debug, Default)]
pub struct WaitQueue {
    sleepers: AtomicU32,
    changes: Mutex<u64>,
    changed: Condvar,
}

impl WaitQueue {
    /// Whether any thread is asleep here.
    pub fn has_sleepers(&self) -> bool {
        self.sleepers.load(Relaxed) != 0
    }

    /// Wakes the sleepers, after a change made under a lock that their polls also take.
    #[inline]
    pub fn notify(&self) {
        if self.has_sleepers() {
            *lock(&self.changes) += 1;
            self.changed.notify_all();
        }
    }

    /// Wakes the sleepers, after any other change.
    pub fn fence_and_notify(&self) {
        fence(SeqCst);
        self.notify();
    }

    /// Calls `step` until it is done, or until a call after `timeout` is not. `hand_over` is called
    /// before each sleep.
    #[inline]
    pub fn wait<R>(
        &self,
        timeout: Option<Duration>,
        mut step: impl FnMut() -> WaitStep<R>,
        hand_over: impl Fn(),
    ) -> Option<R> {
        match step() {
            WaitStep::Done(result) => Some(result),
            _ if timeout == Some(Duration::ZERO) => None,
            _ => self.spin_then_sleep(timeout, step, hand_over),
        }
    }

    #[inline(never)]
    fn spin_then_sleep<R>(
        &self,
        timeout: Option<Duration>,
        mut step: impl FnMut() -> WaitStep<R>,
        hand_over: impl Fn(),
    ) -> Option<R> {
        let deadline = timeout.and_then(|timeout| Instant::now().checked_add(timeout));
        let polls = if cfg!(loom) { 1 } else { LOOKS_PER_CLOCK };
        let is_busy = |step: &WaitStep<R>| !matches!(step, WaitStep::Idle);
        loop {
            let has_expired = deadline.is_some_and(|deadline| Instant::now() >= deadline);
            match spin(deadline, |_| (0..polls).map(|_| step()).find(is_busy)) {
                Some(WaitStep::Done(result)) => return Some(result),
                _ if has_expired => return None,
                None if deadline.is_none_or(|deadline| Instant::now() < deadline) => {
                    if let Some(result) = self.sleep(deadline, &mut step, &hand_over) {
                        return Some(result);
                    }
                }
                _ => {}
            }
        }
    }

    #[cold]
    fn sleep<R>(
        &self,
        deadline: Option<Instant>,
        step: &mut dyn FnMut() -> WaitStep<R>,
        hand_over: &dyn Fn(),
    ) -> Option<R> {
        self.sleepers.fetch_add(1, Relaxed);
        // Either the last poll sees a change, or the thread that made the change sees this sleeper.
        fence(SeqCst);
        let seen = *lock(&self.changes);
        let last = step();
        if matches!(last, WaitStep::Idle) {
            hand_over();
            let changes = lock(&self.changes);
            if *changes == seen {
                let left = deadline.map_or(Duration::MAX, |end| end - Instant::now());
                drop(self.changed.wait_timeout(changes, left));
            }
        }
        self.sleepers.fetch_sub(1, Relaxed);
        if let WaitStep::Done(result) = last { Some(result) } else { None }
    }
}
