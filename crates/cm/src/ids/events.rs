//! CM events, and the queue behind an event channel.

use super::Id;
use crate::protocol::{ConnParam, RejectReason, SidrStatus};
use bnxt_re_backend::{Path, Transport};
use bnxt_re_os::ReadyFlag;
use nix::errno::Errno;
use std::collections::VecDeque;
use std::sync::Arc;

/// An event on an id: `struct rdma_cm_event`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Event {
    /// The id. For a request, the listener.
    pub id: Id,
    /// The value that the program gave when it created or accepted that id.
    pub context: u64,
    /// What happened.
    pub kind: EventKind,
}

/// The type and the details of an event.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum EventKind {
    /// The destination is reachable.
    AddressResolved,
    /// The destination is unreachable, or is a UD service with another Q_Key.
    AddressError(Errno),
    /// The id is ready to connect.
    RouteResolved,
    /// A connect request, to be accepted or rejected through this new id.
    Request(Id, Transport, ConnParam),
    /// The passive side has accepted (REP). Move the QP to RTS, then establish or reject.
    Response(ConnParam),
    /// The active side has confirmed the connection (RTU).
    Established,
    /// The remote side has rejected, with this private data.
    Rejected(RejectReason, Vec<u8>),
    /// A UD service's QP and Q_Key, and the path to it.
    ServiceFound(ConnParam, Path),
    /// A UD service has rejected the request, with this private data.
    Unreachable(SidrStatus, Vec<u8>),
    /// Another host has not answered a request or a REP.
    TimedOut,
    /// The connection has ended. There is an error if the peer did not answer the DREQ.
    Disconnected(Option<Errno>),
    /// The id's interface is a bond, which has failed over to another MAC address.
    AddressChanged,
    /// The id's device has been removed. The id can only be destroyed.
    DeviceRemoved,
    /// The connection's packets have left the network, so its QP may be reused.
    TimewaitExit,
    /// An event from `rdma_write_cm_event`.
    Posted {
        /// The event type, which the CM does not interpret.
        code: u32,
        /// The status.
        status: i32,
        /// The argument.
        argument: u64,
    },
}

/// A channel's unread events.
#[derive(Debug)]
pub struct Queue {
    events: VecDeque<Event>,
    readiness: Arc<ReadyFlag>,
}

impl Queue {
    pub fn new(readiness: Arc<ReadyFlag>) -> Self {
        Self { events: VecDeque::new(), readiness }
    }

    /// Changes the queue, and updates the descriptor to match.
    fn change<R>(&mut self, change: impl FnOnce(&mut VecDeque<Event>) -> R) -> R {
        let before = self.events.len();
        let result = change(&mut self.events);
        if self.events.len() > before {
            self.readiness.set();
        } else if before != 0 && self.events.is_empty() {
            self.readiness.clear();
        }
        result
    }

    /// Sets the flag again after a waiter has taken it, if there are events.
    pub fn notify(&self) {
        if !self.events.is_empty() {
            self.readiness.set();
        }
    }

    pub fn push(&mut self, event: Event) {
        self.change(|events| events.push_back(event));
    }

    pub fn pop(&mut self) -> Option<Event> {
        self.change(VecDeque::pop_front)
    }

    /// How many unread requests a listener has.
    pub fn requests(&self, listener: Id) -> usize {
        let its = self.events.iter().filter(|event| event.id == listener);
        its.filter(|event| matches!(event.kind, EventKind::Request(..))).count()
    }

    /// Removes one id's events, and returns them.
    pub fn remove_for(&mut self, id: Id) -> VecDeque<Event> {
        self.change(|events| {
            let (taken, kept) = events.drain(..).partition(|event| event.id == id);
            *events = kept;
            taken
        })
    }
}
