//! Events, and the queue behind a channel.

use super::Id;
use super::message::{Offer, RejectReason, SidrStatus};
use bnxt_re_backend::{Path, Transport};
use bnxt_re_os::discard_datagrams;
use nix::errno::Errno;
use nix::sys::socket::{MsgFlags, send};
use std::collections::VecDeque;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::sync::Arc;

/// Something that happened to an id.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Event {
    /// The id. For a request, the listener.
    pub id: Id,
    /// What the program gave when it made or accepted that id.
    pub context: u64,
    /// What happened.
    pub kind: EventKind,
}

/// What happened.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum EventKind {
    /// The destination can be reached.
    AddressResolved,
    /// It cannot.
    AddressError(Errno),
    /// The id is ready to connect.
    RouteResolved,
    /// A caller waits to be accepted or rejected through this new id.
    Request(Id, Transport, Offer),
    /// The listener's side has accepted. Ready the QP, then establish or reject.
    Response(Offer),
    /// The caller has confirmed an accepted connection.
    Established,
    /// The other side has refused, with this private data.
    Rejected(RejectReason, Vec<u8>),
    /// A datagram service's QP and Q_Key, and the way to it.
    ServiceFound(Offer, Path),
    /// A datagram service has refused, with this private data.
    Unreachable(SidrStatus, Vec<u8>),
    /// Another host has not answered a request or an acceptance.
    TimedOut,
    /// The connection is over. The error is for a peer that did not answer.
    Disconnected(Option<Errno>),
    /// Its packets have left the network, so its QP may be used again.
    TimewaitExit,
    /// The program posted it itself.
    Posted {
        /// Its type, which means nothing here.
        code: u32,
        /// Its status.
        status: i32,
        /// Its argument.
        argument: u64,
    },
}

/// A socket pair that holds datagrams while there are events. Unlike an eventfd it can be waited
/// on without being emptied, by a call that signals interrupt or restart as they do the kernel's.
/// Unlike a stream, it does not wake a thread that polls it when it is closed.
#[derive(Debug)]
pub struct Flag {
    pub reader: OwnedFd,
    pub writer: OwnedFd,
}

/// A channel's unread events.
#[derive(Debug)]
pub struct Queue {
    events: VecDeque<Event>,
    flag: Arc<Flag>,
}

impl Queue {
    pub fn new(flag: Arc<Flag>) -> Self {
        Self { events: VecDeque::new(), flag }
    }

    fn change<R>(&mut self, change: impl FnOnce(&mut VecDeque<Event>) -> R) -> R {
        let before = self.events.len();
        let result = change(&mut self.events);
        if self.events.len() > before {
            // Each datagram wakes one reader.
            let flags = MsgFlags::MSG_DONTWAIT | MsgFlags::MSG_NOSIGNAL;
            _ = send(self.flag.writer.as_raw_fd(), &[1], flags);
        } else if before != 0 && self.events.is_empty() {
            discard_datagrams(self.flag.reader.as_fd(), usize::MAX);
        }
        result
    }

    pub fn push(&mut self, event: Event) {
        self.change(|events| events.push_back(event));
    }

    pub fn pop(&mut self) -> Option<Event> {
        self.change(VecDeque::pop_front)
    }

    /// How many requests a listener has waiting.
    pub fn requests(&self, listener: Id) -> usize {
        let its = self.events.iter().filter(|event| event.id == listener);
        its.filter(|event| matches!(event.kind, EventKind::Request(..))).count()
    }

    /// Takes out one id's events.
    pub fn withdraw(&mut self, id: Id) -> VecDeque<Event> {
        self.change(|events| {
            let (taken, kept) = events.drain(..).partition(|event| event.id == id);
            *events = kept;
            taken
        })
    }
}
