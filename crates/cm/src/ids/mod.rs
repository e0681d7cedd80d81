//! A process's rdma_cm ids and event channels.
//!
//! This file creates and destroys ids. `addresses` and `state_machine` add the calls in between.

mod addresses;
mod events;
mod qp_attributes;
mod state_machine;
mod sysctl;

pub use addresses::{IdOption, Route, check_source};
pub use events::{Event, EventKind, Readiness};
pub use qp_attributes::PathParams;

use crate::protocol::{ConnParam, ConnectRequest, IdResource, PortSpace, ResourceState, State};
use crate::transport::{Claim, CmTransport, Peer};
use bnxt_re_backend::{Gid, QpNum, Transport};
use bnxt_re_os::secret;
use events::Queue;
use nix::errno::Errno;
use std::collections::{BTreeSet, HashMap, VecDeque};
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Instant;
use sysctl::Sysctls;

/// The largest listen backlog, which is also the default, as in Linux.
const MAX_BACKLOG: usize = 1024;

/// The handle of an `rdma_cm_id`: a listener, or one end of a connection. Within a fabric it is
/// also the communication ID, so numbers are not reused soon.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Id(pub u32);

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct ChannelId(u64);

/// The state behind an [`Id`]: Linux's `rdma_id_private`.
#[derive(Default)]
pub struct IdEntry {
    channel: ChannelId,
    /// The id of an incoming request has no context, and so no events, until it is accepted.
    context: Option<u64>,
    events_read: u32,
    pub space: PortSpace,
    transport: Transport,
    pub state: State,
    deadline: Option<Instant>,

    claim: Option<Claim>,
    pub source: Option<SocketAddr>,
    pub destination: Option<SocketAddr>,
    reuse_address: bool,
    /// Binding sets it, unless the program has.
    af_only: Option<bool>,
    /// Takes effect when the route is resolved.
    type_of_service: u8,
    /// Takes effect on the path when the route is resolved, and on the local QP at any time.
    ack_timeout: Option<u8>,
    /// With this many requests unread, requests from other hosts are dropped.
    backlog: usize,
    /// The device's network address, if it has one.
    pub host: Option<Gid>,
    /// Whether the destination is reached over that network.
    pub is_remote: bool,
    pub path_params: PathParams,

    peer: Option<Peer>,
    /// The request that was sent, and until when to resend it if nothing is bound to its port.
    request: Option<(ConnectRequest, Instant)>,
    /// The peer's communication ID, or zero.
    remote_id: u32,
    /// The remote QP, and the depths and retry counts for the local QP.
    param: ConnParam,
    /// The QP that the program named when it connected or accepted.
    local_qp: Option<QpNum>,
    send_psn: u32,
    receive_psn: u32,
}

/// An incoming request, which may have to wait for a bound port to start listening.
struct PendingRequest {
    peer: Peer,
    from: u32,
    request: ConnectRequest,
    until: Instant,
}

pub struct IdTable {
    network: CmTransport,
    /// Tells the CM's thread to exit.
    pub is_stopping: bool,
    entries: HashMap<Id, IdEntry>,
    /// The ids that hold a port, by port number.
    bound: BTreeSet<(u16, Id)>,
    /// Oldest first.
    pending: VecDeque<PendingRequest>,
    deadlines: BTreeSet<(Instant, Id)>,
    /// For each QP of this fabric, the id that is connected or connecting to it.
    remote_qps: HashMap<QpNum, Id>,
    sysctls: Sysctls,
    queues: HashMap<ChannelId, Queue>,
    last_id: u32,
    last_channel: u64,
}

impl IdTable {
    pub fn new(network: CmTransport) -> Self {
        Self {
            network,
            is_stopping: false,
            entries: HashMap::new(),
            bound: BTreeSet::new(),
            pending: VecDeque::new(),
            deadlines: BTreeSet::new(),
            remote_qps: HashMap::new(),
            sysctls: Sysctls::read(),
            queues: HashMap::new(),
            last_id: 0,
            last_channel: 0,
        }
    }

    /// Runs the timers, processes all received messages, and then runs `call`. A program may learn
    /// through its QP that the peer is connected, so a call must not overtake an earlier message.
    pub fn run<R>(&mut self, call: impl FnOnce(&mut Self) -> R) -> R {
        let received = self.network.receive();
        self.run_timers();
        received.into_iter().for_each(|(peer, incoming)| self.receive(peer, incoming));
        let result = call(self);
        let next = if self.is_stopping { Some(self.network.now) } else { self.next_deadline() };
        self.network.flush_and_arm(next);
        result
    }

    /// The ids that pass a test, in ascending order.
    fn select(&self, test: impl Fn(&IdEntry) -> bool) -> BTreeSet<Id> {
        self.entries.iter().filter(|(_, entry)| test(entry)).map(|(&id, _)| id).collect()
    }

    pub fn open_channel(&mut self, readiness: Arc<Readiness>) -> ChannelId {
        self.last_channel += 1;
        self.queues.insert(ChannelId(self.last_channel), Queue::new(readiness));
        ChannelId(self.last_channel)
    }

    pub fn close_channel(&mut self, channel: ChannelId) {
        for id in self.select(|entry| entry.channel == channel) {
            self.destroy(id);
        }
        self.queues.remove(&channel);
    }

    fn queue(&mut self, channel: ChannelId) -> &mut Queue {
        self.queues.get_mut(&channel).expect("a channel outlives its ids")
    }

    /// Validates an id that the program passed. The other methods panic on an unknown id.
    pub fn check(&self, channel: ChannelId, id: Id) -> nix::Result<()> {
        let entry = self.entries.get(&id).ok_or(Errno::ENOENT)?;
        if entry.channel == channel { Ok(()) } else { Err(Errno::EINVAL) }
    }

    pub fn entry(&mut self, id: Id) -> &mut IdEntry {
        self.entries.get_mut(&id).expect("the id has been checked")
    }

    /// The id's entry, or EINVAL if it is in another state.
    fn entry_in(&mut self, id: Id, state: State) -> nix::Result<&mut IdEntry> {
        Some(self.entry(id)).filter(|entry| entry.state == state).ok_or(Errno::EINVAL)
    }

    pub fn create(
        &mut self,
        channel: ChannelId,
        context: Option<u64>,
        space: PortSpace,
        transport: Transport,
    ) -> Id {
        let id = loop {
            self.last_id = self.last_id % i32::MAX as u32 + 1;
            if !self.entries.contains_key(&Id(self.last_id)) {
                break Id(self.last_id);
            }
        };
        let entry = IdEntry {
            channel,
            context,
            space,
            transport,
            backlog: MAX_BACKLOG,
            host: self.network.address(),
            path_params: PathParams::resolved(self.network.mtu(), 0, None),
            receive_psn: secret() as u32 >> 8,
            ..IdEntry::default()
        };
        self.entries.insert(id, entry);
        id
    }

    /// Destroys an id with its unread events, and returns how many events the program has read.
    pub fn destroy(&mut self, id: Id) -> u32 {
        let Some(entry) = self.entries.get(&id) else { return 0 };
        for event in self.queue(entry.channel).remove_for(id) {
            if let EventKind::Request(unread, ..) = event.kind {
                self.destroy(unread);
            }
        }
        self.shut_down(id);
        self.enter(id, State::Closed);
        let entry = self.entries.remove(&id).expect("it was there above");
        if let Some(claim) = entry.claim {
            self.bound.remove(&(claim.address.port(), id));
            self.network.ports().release(claim);
            self.retry_pending();
        }
        entry.events_read
    }

    /// Moves an id with its unread events, and returns how many have been read.
    pub fn migrate(&mut self, id: Id, to: ChannelId) -> u32 {
        let from = std::mem::replace(&mut self.entry(id).channel, to);
        for event in self.queue(from).remove_for(id) {
            if let EventKind::Request(unread, ..) = event.kind
                && let Some(entry) = self.entries.get_mut(&unread)
            {
                entry.channel = to;
            }
            self.queue(to).push(event);
        }
        self.entry(id).events_read
    }

    pub fn report(&mut self, id: Id, kind: EventKind) {
        if let &mut IdEntry { channel, context: Some(context), .. } = self.entry(id) {
            self.queue(channel).push(Event { id, context, kind });
        }
    }

    pub fn next_event(&mut self, channel: ChannelId) -> Option<Event> {
        let event = self.queue(channel).pop()?;
        self.entry(event.id).events_read += 1;
        Some(event)
    }

    /// Describes the ids that Linux's resource tracking would list.
    pub fn resources(&self) -> Vec<IdResource> {
        let describe = |(&Id(id), entry): (&Id, &IdEntry)| {
            let IdEntry { space, source, destination, .. } = *entry;
            let has_device = entry.gid().is_some();
            let state = match entry.state {
                State::Listening => ResourceState::Listen,
                _ if !has_device => return None,
                State::Idle | State::Bound => ResourceState::AddrBound,
                State::AddressResolved => ResourceState::AddrResolved,
                State::RouteResolved => ResourceState::RouteResolved,
                State::DreqReceived | State::Timewait => ResourceState::Disconnect,
                _ => ResourceState::Connect,
            };
            let qp = entry.local_qp.map(|qp| (qp, entry.transport));
            Some(IdResource { id, state, space, has_device, qp, source, destination })
        };
        self.entries.iter().filter_map(describe).collect()
    }
}
