//! Timers. A requester says how long to wait, and never reads a clock.

use crate::transport::roce::Host;
use bitfield_struct::bitfield;
use bnxt_re_backend::{OsContext, Result};
use nix::sys::timerfd::{ClockId, Expiration, TimerFd, TimerFlags, TimerSetTimeFlags};
use std::cmp::Reverse;
use std::collections::{BTreeSet, BinaryHeap};
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::time::{Duration, Instant};

/// Names a QP's requester until it next rewinds or stops. A response or a timer that carries an
/// older id is stale. The default names nobody.
#[bitfield(u64)]
#[derive(PartialEq, Eq, PartialOrd, Ord)]
pub struct RequesterId {
    /// The QP's slot in its engine.
    pub qp: u32,
    /// A number that the engine gives out once.
    pub generation: u32,
}

/// What an engine's timer is for.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Timer {
    /// The wait before a retry, or a UD QP's wait for room in a link.
    Retry(RequesterId),
    /// A delay that a hook has injected before a request.
    InjectedDelay(RequesterId),
    /// The local ACK timeout of a QP that sends packets.
    AckTimeout(RequesterId),
    /// Sends an ACK that has waited for a reply.
    DelayedAck,
    /// The congestion windows' tick.
    Congestion,
    /// Sends a packet that a hook has held back to reorder it.
    HeldPacket,
    /// Serves the delay line until this many of its batches have ever been served.
    DelayedPackets(u64),
    /// Writes the CQEs that a hook has delayed.
    HeldCompletions,
}

/// A queue of timers behind one timerfd.
pub struct Timers<T = Timer> {
    pending: BinaryHeap<Reverse<(Instant, T)>>,
    /// Timers that are no longer wanted, and may still be pending.
    cancelled: BTreeSet<T>,
    /// Readable, for the progress thread, once the first timer is due.
    descriptor: TimerFd,
    /// The network, which in tests may have a virtual clock.
    host: Option<Arc<dyn Host>>,
}

impl<T: Copy + Ord> Timers<T> {
    /// An empty queue, on real time unless `host` has a virtual clock.
    pub fn new(host: Option<Arc<dyn Host>>) -> Result<Self> {
        let flags = TimerFlags::TFD_CLOEXEC | TimerFlags::TFD_NONBLOCK;
        let descriptor =
            TimerFd::new(ClockId::CLOCK_MONOTONIC, flags).in_order_to("make a timer")?;
        Ok(Self { pending: BinaryHeap::new(), cancelled: BTreeSet::new(), descriptor, host })
    }

    /// Adds a timer that is due after `delay`.
    pub fn start(&mut self, delay: Duration, timer: T) {
        let now = self.virtual_time().unwrap_or_else(Instant::now);
        let is_first = self.pending.peek().is_none_or(|Reverse((first, _))| now + delay < *first);
        self.pending.push(Reverse((now + delay, timer)));
        if is_first {
            self.rearm(now);
        }
    }

    /// Drops a timer. Among many, cancellations are batched, so that they take linear time in all.
    pub fn cancel(&mut self, timer: T) {
        self.cancelled.insert(timer);
        if self.cancelled.len() >= self.pending.len() / 16 {
            let cancelled = std::mem::take(&mut self.cancelled);
            self.pending.retain(|Reverse((_, timer))| !cancelled.contains(timer));
        }
    }

    /// Whether a timer is due at this real time.
    pub fn is_due(&self, now: Instant) -> bool {
        self.pending.peek().is_some_and(|Reverse((at, _))| *at <= now)
            && self.virtual_time().is_none()
    }

    /// Takes the timers that are due at `now`.
    pub fn take_due(&mut self, now: Instant) -> Vec<T> {
        let mut due = Vec::new();
        while let Some(&Reverse((_, timer))) =
            self.pending.peek().filter(|Reverse((at, _))| *at <= now)
        {
            self.pending.pop();
            due.push(timer);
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

impl<T> AsFd for Timers<T> {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.descriptor.as_fd()
    }
}
