//! An engine's timers. The requester says how long to wait, and never reads a clock.

use crate::links::Sender;
use crate::transport::roce::Host;
use bnxt_re_backend::{OsContext, Result};
use nix::sys::timerfd::{ClockId, Expiration, TimerFd, TimerFlags, TimerSetTimeFlags};
use std::cmp::Reverse;
use std::collections::{BTreeSet, BinaryHeap};
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::time::{Duration, Instant};

/// An engine's are each for one attempt of a QP, and stale once that QP has begun another.
pub struct Timers<T = Sender> {
    pending: BinaryHeap<Reverse<(Instant, T)>>,
    /// Alarms that are no longer wanted, and may still be pending.
    cancelled: BTreeSet<T>,
    /// Readable, for the background thread, once the first is due.
    descriptor: TimerFd,
    /// Whose time it keeps, if that may not be the real one.
    host: Option<Arc<dyn Host>>,
}

impl<T: Copy + Ord> Timers<T> {
    pub fn new(host: Option<Arc<dyn Host>>) -> Result<Self> {
        let flags = TimerFlags::TFD_CLOEXEC | TimerFlags::TFD_NONBLOCK;
        let descriptor =
            TimerFd::new(ClockId::CLOCK_MONOTONIC, flags).in_order_to("make a timer")?;
        Ok(Self { pending: BinaryHeap::new(), cancelled: BTreeSet::new(), descriptor, host })
    }

    pub fn start(&mut self, delay: Duration, alarm: T) {
        let now = self.virtual_time().unwrap_or_else(Instant::now);
        let is_first = self.pending.peek().is_none_or(|Reverse((first, _))| now + delay < *first);
        self.pending.push(Reverse((now + delay, alarm)));
        if is_first {
            self.rearm(now);
        }
    }

    /// Takes the alarms that are due at `now`.
    pub fn take_due(&mut self, now: Instant) -> Vec<T> {
        let mut due = Vec::new();
        while let Some(&Reverse((_, alarm))) =
            self.pending.peek().filter(|Reverse((at, _))| *at <= now)
        {
            self.pending.pop();
            due.push(alarm);
        }
        self.rearm(now);
        due
    }

    fn virtual_time(&self) -> Option<Instant> {
        self.host.as_ref()?.virtual_time()
    }

    fn rearm(&self, now: Instant) {
        if self.virtual_time().is_some() {
            return;
        }
        // Setting the timer also clears its readiness. A delay of zero would disarm it.
        let _ = match self.pending.peek() {
            None => self.descriptor.unset(),
            Some(Reverse((at, _))) => {
                let delay = at.saturating_duration_since(now).max(Duration::from_nanos(1));
                self.descriptor.set(Expiration::OneShot(delay.into()), TimerSetTimeFlags::empty())
            }
        };
    }
}

impl Timers {
    /// Drops the timers of an attempt that is over. Among many that is done in batches, so that
    /// ending them all takes linear time.
    pub fn cancel(&mut self, attempt: Sender) {
        self.cancelled.insert(attempt);
        if self.cancelled.len() >= self.pending.len() / 16 {
            let cancelled = std::mem::take(&mut self.cancelled);
            self.pending.retain(|Reverse((_, alarm))| !cancelled.contains(alarm));
        }
    }
}

impl<T> AsFd for Timers<T> {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.descriptor.as_fd()
    }
}
