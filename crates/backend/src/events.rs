//! Events, and the pollable queues that carry them.

use super::pending::{Event, Pending};
use super::{CqId, OsContext, QpNum, Result, SrqId, Subject};
use bnxt_re_os::sync::{Mutex, lock};
use bnxt_re_os::{ForkGeneration, ReadyFlag};
use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, ppoll};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::time::Instant;

/// An asynchronous event, as in `ibv_async_event`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum AsyncEvent {
    /// A CQ overran, and takes no more completions.
    CqError(CqId),
    /// A QP failed in a way that no completion could report.
    QpFatal(QpNum),
    /// A QP failed on an invalid request from its peer.
    QpRequestError(QpNum),
    /// A QP failed on an access violation by its peer.
    QpAccessError(QpNum),
    /// A QP in RTR got its first request.
    CommunicationEstablished(QpNum),
    /// A QP in SQD has finished the sends that it had begun.
    SendQueueDrained(QpNum),
    /// A failed QP will take no more receives from its SRQ.
    LastWqeReached(QpNum),
    /// An SRQ holds fewer receives than its limit.
    SrqLimitReached(SrqId),
    /// The port has gone down.
    PortDown,
    /// The port has come up again.
    PortActive,
    /// The device and all its QPs have failed permanently.
    DeviceFatal,
    /// An entry of the port's GID table has been added or removed.
    GidChange,
    /// A real device's SRQ has failed, with all its QPs.
    SrqError(SrqId),
    /// Another `ibv_event_type` from a real device, such as InfiniBand's change of LID.
    Other(u32),
}

impl AsyncEvent {
    /// The QP that the event is about, if any.
    pub fn qp(self) -> Option<QpNum> {
        match self {
            Self::QpFatal(qp)
            | Self::QpRequestError(qp)
            | Self::QpAccessError(qp)
            | Self::CommunicationEstablished(qp)
            | Self::SendQueueDrained(qp)
            | Self::LastWqeReached(qp) => Some(qp),
            _ => None,
        }
    }
}

impl Event for AsyncEvent {
    fn subject(self) -> Option<Subject> {
        match self {
            Self::CqError(cq) => Some(cq.into()),
            Self::SrqLimitReached(srq) | Self::SrqError(srq) => Some(srq.into()),
            other => other.qp().map(Subject::Qp),
        }
    }
}

/// A completion on an armed CQ.
impl Event for CqId {
    fn subject(self) -> Option<Subject> {
        Some(self.into())
    }
}

/// A queue of events, with a descriptor that is readable while a notified event is unread.
#[derive(Debug)]
pub struct EventQueue<T> {
    state: Mutex<State<T>>,
    /// Changed only under `state`, but for a blocked reader's [`ReadyFlag::take`].
    ready: ReadyFlag,
    fork_generation: ForkGeneration,
}

#[derive(Debug)]
struct State<T> {
    events: Pending<T>,
    /// Whether `ready` has been set since the queue was last empty.
    is_notified: bool,
    is_closed: bool,
    /// See [`EventQueue::count_in`].
    backlog: Option<Arc<AtomicU32>>,
}

impl<T: Event> EventQueue<T> {
    /// An empty queue. The caller chooses the descriptor's blocking mode.
    pub fn new() -> Result<Self> {
        let ready = ReadyFlag::new().in_order_to("make an event queue")?;
        let state =
            State { events: Pending::new(), is_notified: false, is_closed: false, backlog: None };
        Ok(Self { state: Mutex::new(state), ready, fork_generation: ForkGeneration::current() })
    }

    /// Replaces the descriptor with the duplicate that `copy` returns.
    #[must_use]
    pub fn map_descriptor(self, copy: impl FnOnce(OwnedFd) -> OwnedFd) -> Self {
        Self { ready: self.ready.map_descriptor(copy), ..self }
    }

    /// Adds an event.
    pub fn push(&self, event: T) {
        self.add(event);
        self.notify();
    }

    /// Adds an event that the descriptor does not show until [`Self::notify`].
    pub fn add(&self, event: T) {
        let State { events, backlog, is_closed: false, .. } = &mut *lock(&self.state) else {
            return;
        };
        backlog.as_ref().filter(|_| events.is_empty()).map(|it| it.fetch_add(1, Relaxed));
        events.push(event);
    }

    /// Has the first event add one to `backlog`, unless there is an event already. The next call
    /// takes that one off again.
    pub fn count_in(&self, backlog: Option<&Arc<AtomicU32>>) {
        let state = &mut *lock(&self.state);
        let is_empty = state.events.is_empty();
        let old = std::mem::replace(&mut state.backlog, backlog.filter(|_| is_empty).cloned());
        if let Some(old) = old.filter(|_| !is_empty) {
            _ = old.fetch_update(Relaxed, Relaxed, |count| count.checked_sub(1));
        }
    }

    /// Whether it holds no event.
    pub fn is_empty(&self) -> bool {
        lock(&self.state).events.is_empty()
    }

    /// Makes the descriptor readable, unless every event has been taken.
    pub fn notify(&self) {
        let mut state = lock(&self.state);
        if !state.events.is_empty() || state.is_closed {
            state.is_notified = true;
            self.ready.set();
        }
    }

    /// Discards every event, and makes [`Self::wait`] fail with EIO from now on.
    pub fn close(&self) {
        self.remove(|events| *events = Pending::new());
        self.finish();
    }

    /// Takes no more events, and makes [`Self::wait`] fail with EIO once the rest have been read.
    pub fn finish(&self) {
        lock(&self.state).is_closed = true;
        self.notify();
    }

    /// Waits until there may be an event, as a `read` of the descriptor would: `O_NONBLOCK`, signals
    /// and `pthread_cancel` act as they do there.
    pub fn wait(&self) -> nix::Result<()> {
        if self.fork_generation.is_inherited() {
            return Err(Errno::EACCES);
        }
        self.ready.take()?;
        // The descriptor must stay readable for as long as there are events.
        self.notify();
        if self.is_closed() && self.is_empty() { Err(Errno::EIO) } else { Ok(()) }
    }

    /// Whether [`Self::close`] or [`Self::finish`] has been called.
    pub fn is_closed(&self) -> bool {
        lock(&self.state).is_closed
    }

    /// Takes the oldest event.
    pub fn pop(&self) -> Option<T> {
        self.remove(Pending::pop).flatten()
    }

    /// Discards the events of a destroyed object.
    pub fn discard(&self, subject: impl Into<Subject>) {
        self.remove(|events| events.discard(subject.into()));
    }

    /// Blocks any thread that raises an event, until the result is dropped.
    #[cfg(feature = "test-support")]
    pub fn hold(&self) -> impl Sized {
        lock(&self.state)
    }

    fn remove<R>(&self, remove: impl FnOnce(&mut Pending<T>) -> R) -> Option<R> {
        // A fork child shares the descriptor, and must not take its parent's wake-up.
        if self.fork_generation.is_inherited() {
            return None;
        }
        let State { events, is_notified, is_closed, .. } = &mut *lock(&self.state);
        let removed = remove(events);
        if events.is_empty() && !*is_closed && std::mem::take(is_notified) {
            self.ready.clear();
        }
        Some(removed)
    }

    /// Sleeps until the queue holds an event, a signal arrives or the deadline passes.
    pub fn sleep(&self, deadline: Option<Instant>) -> Result<()> {
        if self.fork_generation.is_inherited() {
            return Err(super::Error::Inherited);
        }
        sleep_until_readable(self.as_fd(), deadline)
    }
}

/// Sleeps until a descriptor is readable, a signal arrives or the deadline passes.
pub fn sleep_until_readable(descriptor: BorrowedFd<'_>, deadline: Option<Instant>) -> Result<()> {
    let left = deadline.map(|deadline| deadline.saturating_duration_since(Instant::now()).into());
    match ppoll(&mut [PollFd::new(descriptor, PollFlags::POLLIN)], left, None) {
        Ok(_) | Err(nix::Error::EINTR) => Ok(()),
        Err(error) => Err(error).in_order_to("wait for an event"),
    }
}

impl<T> AsFd for EventQueue<T> {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.ready.as_fd()
    }
}
