//! Blocking waits: poll, back off, and then sleep until notified.

use bnxt_re_os::sync::{AtomicU32, Condvar, Mutex, fence, lock};

use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::time::{Duration, Instant};

/// Polls between two reads of the clock. The pause between polls doubles in each round.
const TRIES_PER_ROUND: u32 = if cfg!(loom) { 1 } else { 64 };
/// Rounds with no pause at all, which cover a quick reply.
const UNPAUSED_ROUNDS: u32 = 4;
const MAX_PAUSE_LOG2: u32 = 5;
/// How long to busy-poll before sleeping. A wake-up passes through two threads, and takes about
/// half this long.
pub const SPIN: Duration = Duration::from_micros(if cfg!(loom) { 0 } else { 100 });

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
        let (mut idle_since, mut idle_rounds, mut expired) = (None, 0_u32, false);
        loop {
            let pause = (1 << idle_rounds.saturating_sub(UNPAUSED_ROUNDS).min(MAX_PAUSE_LOG2)) - 1;
            for _ in 0..TRIES_PER_ROUND {
                match step() {
                    WaitStep::Done(result) => return Some(result),
                    _ if expired => return None,
                    WaitStep::Progressed => (idle_since, idle_rounds) = (None, 0),
                    WaitStep::Idle => (0..pause).for_each(|_| std::hint::spin_loop()),
                }
            }
            idle_rounds += 1;
            let now = Instant::now();
            expired = deadline.is_some_and(|deadline| now >= deadline);
            if !expired && now - *idle_since.get_or_insert(now) >= SPIN {
                if let Some(result) = self.sleep(deadline, &mut step, &hand_over) {
                    return Some(result);
                }
                (idle_since, idle_rounds) = (None, 0);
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
