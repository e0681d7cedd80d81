//! Events, and the pollable queues that carry them.

use super::pending::{Event, Pending};
use super::{CqId, OsContext, QpNum, Result, SrqId, Subject};
use bnxt_re_os::sync::{Mutex, lock};
use bnxt_re_os::{ForkGeneration, discard_datagrams, uncancelled};
use nix::poll::{PollFd, PollFlags, ppoll};
use nix::sys::socket::{MsgFlags, send};
use std::net::Shutdown;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixDatagram;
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
            Self::SrqLimitReached(srq) => Some(srq.into()),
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
    /// Taken under `state` and held during a notification, so that the woken thread finds `state`
    /// unlocked.
    sending: Mutex<()>,
    /// A socket, unlike an eventfd, can be peeked at, and read without blocking in either mode.
    /// Unlike a stream, it does not wake a thread that polls it when the other end is closed.
    ready: UnixDatagram,
    sender: UnixDatagram,
    fork_generation: ForkGeneration,
}

#[derive(Debug)]
struct State<T> {
    events: Pending<T>,
    /// Notifications started since the queue was last empty.
    notifications: usize,
}

impl<T: Event> EventQueue<T> {
    /// An empty queue. The caller chooses the descriptor's blocking mode.
    pub fn new() -> Result<Self> {
        let (ready, sender) = UnixDatagram::pair().in_order_to("make an event queue")?;
        let state = Mutex::new(State { events: Pending::new(), notifications: 0 });
        let fork_generation = ForkGeneration::current();
        Ok(Self { state, sending: Mutex::new(()), ready, sender, fork_generation })
    }

    /// Replaces the descriptor with the duplicate that `copy` returns.
    #[must_use]
    pub fn map_descriptor(self, copy: impl FnOnce(OwnedFd) -> OwnedFd) -> Self {
        Self { ready: copy(self.ready.into()).into(), ..self }
    }

    /// Adds an event.
    pub fn push(&self, event: T) {
        self.add(event);
        self.notify();
    }

    /// Adds an event that the descriptor does not show until [`Self::notify`].
    pub fn add(&self, event: T) {
        lock(&self.state).events.push(event);
    }

    /// Makes the descriptor readable, unless every event has been taken.
    pub fn notify(&self) {
        let mut state = lock(&self.state);
        if state.events.is_empty() {
            return;
        }
        state.notifications += 1;
        let _sending = lock(&self.sending);
        drop(state);
        self.send(&[0]);
    }

    /// Wakes one reader. A socket that is full is readable already.
    fn send(&self, datagram: &[u8]) {
        let flags = MsgFlags::MSG_DONTWAIT | MsgFlags::MSG_NOSIGNAL;
        let _ = uncancelled(|| send(self.sender.as_raw_fd(), datagram, flags));
    }

    /// Discards every event, and wakes every reader. A peek then gives no bytes, blocking or not.
    pub fn close(&self) {
        self.remove(|events| *events = Pending::new());
        self.send(&[]);
        let _ = self.ready.shutdown(Shutdown::Read);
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
        let State { events, notifications } = &mut *lock(&self.state);
        if events.is_empty() {
            return None;
        }
        let removed = remove(events);
        let begun = if events.is_empty() { std::mem::take(notifications) } else { 0 };
        if begun != 0 && self.drain(begun) < begun {
            // The last notification is still being sent, and must not outlast its event.
            let _sending = lock(&self.sending);
            self.drain(begun);
        }
        Some(removed)
    }

    /// Makes the descriptor unreadable, and returns how many of the `begun` notifications it held.
    fn drain(&self, begun: usize) -> usize {
        uncancelled(|| discard_datagrams(self.ready.as_fd(), begun))
    }

    /// Sleeps until the queue holds an event, a signal arrives or the deadline passes.
    pub fn sleep(&self, deadline: Option<Instant>) -> Result<()> {
        if self.fork_generation.is_inherited() {
            return Err(super::Error::Inherited);
        }
        let left =
            deadline.map(|deadline| deadline.saturating_duration_since(Instant::now()).into());
        match ppoll(&mut [PollFd::new(self.as_fd(), PollFlags::POLLIN)], left, None) {
            Ok(_) | Err(nix::Error::EINTR) => Ok(()),
            Err(error) => Err(error).in_order_to("wait for an event"),
        }
    }
}

impl<T> AsFd for EventQueue<T> {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.ready.as_fd()
    }
}
