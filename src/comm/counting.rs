//! The state of a completion counter, and its bindings to endpoints.

use super::waiting::{WaitQueue, WaitStep};
use super::{Error, Result};
use bnxt_re_os::sync::{AtomicU64, Mutex, lock};
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::time::Duration;

bitflags::bitflags! {
    /// What a [`Counter`](super::Counter) can count.
    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    pub struct Kinds: u8 {
        /// Messages that the peer's NIC has accepted.
        const SEND = 1;
        /// Messages that have arrived whole.
        const RECEIVE = 1 << 1;
        /// Puts and accumulates that the target's NIC has accepted, and atomics whose result has
        /// arrived.
        const WRITE = 1 << 2;
        /// Gets whose data has arrived.
        const READ = 1 << 3;
        /// A peer's puts, accumulates and atomics that have changed a window here.
        const REMOTE_WRITE = 1 << 4;
        /// A peer's gets that have read a window here.
        const REMOTE_READ = 1 << 5;
    }
}

/// How many of the program's operations one work request completes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct OpCounts {
    pub sends: u32,
    pub writes: u32,
}

impl OpCounts {
    pub const NONE: Self = Self { sends: 0, writes: 0 };
    pub const SEND: Self = Self { sends: 1, writes: 0 };

    pub fn of_writes(writes: u32) -> Self {
        Self { sends: 0, writes }
    }
}

impl std::ops::AddAssign for OpCounts {
    fn add_assign(&mut self, other: Self) {
        (self.sends, self.writes) = (self.sends + other.sends, self.writes + other.writes);
    }
}

/// A value and an error count.
#[derive(Debug, Default)]
pub struct CounterState {
    /// Successes.
    pub value: AtomicU64,
    /// Failures.
    pub errors: AtomicU64,
    /// The error count as the program last saw it.
    seen: AtomicU64,
    cause: Mutex<Option<Error>>,
}

impl CounterState {
    /// Reads the error count, so that no later wait reports those errors again.
    pub fn see_errors(&self) -> u64 {
        let errors = self.errors.load(Acquire);
        self.seen.store(errors, Relaxed);
        errors
    }

    /// Changes the error count, and records the cause.
    pub fn move_errors(&self, cause: Option<Error>, change: impl FnOnce(&AtomicU64)) {
        *lock(&self.cause) = cause;
        change(&self.errors);
    }

    /// Waits for the value to reach `threshold`. `drive` runs a progress pass, and returns `Done`
    /// with an error if the value can never change again.
    pub fn wait(
        &self,
        threshold: u64,
        timeout: Option<Duration>,
        waiters: &WaitQueue,
        mut drive: impl FnMut() -> WaitStep<Result<()>>,
        hand_over: impl Fn(),
    ) -> Result<()> {
        // Compare with what the program last saw, so that a failure just before the call also ends
        // it.
        let known = self.seen.load(Relaxed);
        let step = || {
            let driven = drive();
            if self.value.load(Acquire) >= threshold {
                WaitStep::Done(Ok(()))
            } else if self.errors.load(Acquire) != known {
                let (errors, cause) = (self.see_errors(), lock(&self.cause).clone().map(Box::new));
                WaitStep::Done(Err(Error::Counted { errors, cause }))
            } else {
                driven
            }
        };
        let outcome = waiters.wait(timeout, step, hand_over);
        outcome.unwrap_or(Err(Error::TimedOut(timeout.unwrap_or_default())))
    }
}

/// The counters that are bound to an endpoint.
#[derive(Clone, Debug, Default)]
pub struct CounterBindings(Vec<(Kinds, Arc<CounterState>)>);

impl CounterBindings {
    pub fn bind(&mut self, count: &Arc<CounterState>, kinds: Kinds) {
        match self.0.iter_mut().find(|(_, bound)| Arc::ptr_eq(bound, count)) {
            Some((bound, _)) => *bound |= kinds,
            None => self.0.push((kinds, count.clone())),
        }
    }

    pub fn unbind(&mut self, count: &Arc<CounterState>) {
        self.0.retain(|(_, bound)| !Arc::ptr_eq(bound, count));
    }

    pub fn has(&self, count: &Arc<CounterState>) -> bool {
        self.0.iter().any(|(_, bound)| Arc::ptr_eq(bound, count))
    }

    /// The counts to attach to a request. With no counter bound there are none, so the request can
    /// be unsignalled.
    pub fn wanted(&self, counts: OpCounts) -> OpCounts {
        if self.0.is_empty() { OpCounts::NONE } else { counts }
    }

    #[inline]
    fn each(&self, kinds: Kinds, number: u32) -> impl Iterator<Item = &CounterState> {
        let bound = self.0.iter().filter(move |(bound, _)| number != 0 && bound.intersects(kinds));
        bound.map(|(_, count)| &**count)
    }

    #[inline]
    pub fn count(&self, kind: Kinds, number: u32) {
        self.each(kind, number).for_each(|count| _ = count.value.fetch_add(number.into(), Release));
    }

    pub fn count_errors(&self, kinds: Kinds, number: u32, cause: &Error) {
        for count in self.each(kinds, number) {
            let add = |errors: &AtomicU64| _ = errors.fetch_add(number.into(), Release);
            count.move_errors(Some(cause.clone()), add);
        }
    }

    pub fn succeed(&self, counts: OpCounts) {
        self.count(Kinds::SEND, counts.sends);
        self.count(Kinds::WRITE, counts.writes);
    }

    pub fn fail(&self, counts: OpCounts, cause: &Error) {
        self.count_errors(Kinds::SEND, counts.sends, cause);
        self.count_errors(Kinds::WRITE, counts.writes, cause);
    }
}
