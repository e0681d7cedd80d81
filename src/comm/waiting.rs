//! Waiting: try, back off, and then sleep until something changes.

use bnxt_re_os::sync::{AtomicU32, Condvar, Mutex, fence, lock};
use std::sync::PoisonError;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::time::{Duration, Instant};

/// Tries between two looks at the clock. The pause between tries doubles at each look.
const TRIES_PER_ROUND: u32 = if cfg!(loom) { 1 } else { 64 };
/// Rounds with no pause at all, which cover a quick reply.
const EAGER_ROUNDS: u32 = 4;
const LONGEST_PAUSE: u32 = 5;
/// How long to go on trying. Waking takes two threads' turns, and about half this long.
pub const SPIN: Duration = Duration::from_micros(if cfg!(loom) { 0 } else { 100 });

/// What came of one try.
pub enum Attempt<R> {
    /// The wait is over.
    Done(R),
    /// It is not, but other things are happening.
    Moved,
    /// Nothing is happening.
    Idle,
}

/// Where waiting threads sleep.
#[derive(Debug, Default)]
pub struct Signal {
    sleepers: AtomicU32,
    changes: Mutex<u64>,
    changed: Condvar,
}

impl Signal {
    /// Whether any thread is asleep here.
    #[inline]
    pub fn has_sleepers(&self) -> bool {
        self.sleepers.load(Relaxed) != 0
    }

    /// Wakes the sleepers, after a change under a lock that their tries take.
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

    /// Tries until it succeeds, or until one has failed after `timeout`. `hand_over` is called
    /// before each sleep.
    #[inline(always)]
    pub fn wait<R>(
        &self,
        timeout: Option<Duration>,
        mut attempt: impl FnMut() -> Attempt<R>,
        hand_over: impl Fn(),
    ) -> Option<R> {
        match attempt() {
            Attempt::Done(result) => Some(result),
            _ if timeout == Some(Duration::ZERO) => None,
            _ => self.keep_trying(timeout, attempt, hand_over),
        }
    }

    #[inline(never)]
    fn keep_trying<R>(
        &self,
        timeout: Option<Duration>,
        mut attempt: impl FnMut() -> Attempt<R>,
        hand_over: impl Fn(),
    ) -> Option<R> {
        let deadline = timeout.and_then(|timeout| Instant::now().checked_add(timeout));
        let (mut idle_since, mut idle_rounds, mut expired) = (None, 0_u32, false);
        loop {
            let pause = (1 << idle_rounds.saturating_sub(EAGER_ROUNDS).min(LONGEST_PAUSE)) - 1;
            for _ in 0..TRIES_PER_ROUND {
                match attempt() {
                    Attempt::Done(result) => return Some(result),
                    _ if expired => return None,
                    Attempt::Moved => (idle_since, idle_rounds) = (None, 0),
                    Attempt::Idle => (0..pause).for_each(|_| std::hint::spin_loop()),
                }
            }
            idle_rounds += 1;
            let now = Instant::now();
            expired = deadline.is_some_and(|deadline| now >= deadline);
            if !expired && now - *idle_since.get_or_insert(now) >= SPIN {
                if let Some(result) = self.sleep(deadline, &mut attempt, &hand_over) {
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
        attempt: &mut dyn FnMut() -> Attempt<R>,
        hand_over: &dyn Fn(),
    ) -> Option<R> {
        self.sleepers.fetch_add(1, Relaxed);
        // Either the last try sees a change, or whoever made it sees this sleeper.
        fence(SeqCst);
        let seen = *lock(&self.changes);
        let last = attempt();
        if matches!(last, Attempt::Idle) {
            hand_over();
            let changes = lock(&self.changes);
            if *changes == seen {
                let left = deadline.map_or(Duration::MAX, |end| end - Instant::now());
                drop(
                    self.changed
                        .wait_timeout(changes, left)
                        .unwrap_or_else(PoisonError::into_inner),
                );
            }
        }
        self.sleepers.fetch_sub(1, Relaxed);
        if let Attempt::Done(result) = last { Some(result) } else { None }
    }
}
