//! A process's rdma_cm ids and event channels.
//!
//! This file creates and destroys ids. `addresses` and `state_machine` add the calls in between.

mod addresses;
mod events;
mod pending;
mod qp_attributes;
mod removal;
mod state_machine;
mod sysctl;

pub use addresses::{IdOption, Route, check_source};
pub use events::{Event, EventKind};
pub use qp_attributes::PathParams;

use crate::protocol::{ConnParam, ConnectRequest, IdResource, PortSpace, ResourceState, State};
use crate::transport::{Claim, CmTransport, LocalNic, Peer};
use bnxt_re_backend::{Gid, QpNum, Transport};
use bnxt_re_os::ReadyFlag;
use bnxt_re_os::secret;
use events::Queue;
use nix::errno::Errno;
use pending::PendingRequests;
use std::collections::{BTreeSet, HashMap};
use std::net::{IpAddr, SocketAddr};
use std::ops::RangeInclusive;
use std::sync::Arc;
use std::time::Instant;
use sysctl::Sysctls;

/// The largest listen backlog, which is also the default, as in Linux.
const MAX_BACKLOG: usize = 1024;

/// The handle of an `rdma_cm_id`: a listener, or one end of a connection. Within a fabric it is
/// also the communication ID, so numbers are not reused soon.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Id(pub u32);

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct ChannelId(u64);

/// The state behind an [`Id`]: Linux's `rdma_id_private`.
#[derive(Default)]
pub struct IdEntry {
    channel: ChannelId,
    /// The id of an incoming request has no context, and so no events, until it is accepted.
    context: Option<u64>,
    events_read: u32,
    /// Saves a search of the channel's queue for an id that has no events there.
    events_unread: usize,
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
    /// The id's NIC, once it has a source address that is not a wildcard.
    pub nic: LocalNic,
    /// Whether the destination is reached over the NIC's network.
    pub is_remote: bool,
    /// The destination's GID, if it has one of its own.
    peer_gid: Option<Gid>,
    /// In `AddressQuery`: the addresses that the id will have, and when to give up.
    query: Option<(SocketAddr, SocketAddr, Instant)>,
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

pub struct IdTable {
    network: CmTransport,
    is_removed: fn(u8) -> bool,
    /// Tells the CM's thread to exit.
    pub is_stopping: bool,
    entries: HashMap<Id, IdEntry>,
    by_channel: BTreeSet<(ChannelId, Id)>,
    /// The ids that have a peer, by that peer and its communication ID.
    by_peer: BTreeSet<(Peer, u32, Id)>,
    /// The ids in the states `Bound` and `Listening`, by port, state and address.
    bound: BTreeSet<(PortSpace, u16, State, IpAddr, Id)>,
    pending: PendingRequests,
    deadlines: BTreeSet<(Instant, Id)>,
    /// For each QP of this fabric, the id that is connected or connecting to it.
    remote_qps: HashMap<QpNum, Id>,
    sysctls: Sysctls,
    queues: HashMap<ChannelId, Queue>,
    last_id: u32,
    last_channel: u64,
}

impl IdTable {
    pub fn new(network: CmTransport, is_removed: fn(u8) -> bool) -> Self {
        Self {
            network,
            is_removed,
            is_stopping: false,
            entries: HashMap::new(),
            by_channel: BTreeSet::new(),
            by_peer: BTreeSet::new(),
            bound: BTreeSet::new(),
            pending: PendingRequests::default(),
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
        self.network.take_failovers().into_iter().for_each(|nic| self.report_failover(nic));
        self.run_timers();
        received.into_iter().for_each(|(peer, incoming)| self.receive(peer, incoming));
        let result = call(self);
        let next = if self.is_stopping { Some(self.network.now) } else { self.next_deadline() };
        self.network.flush_and_arm(next);
        result
    }

    fn set_peer(&mut self, id: Id, peer: Option<Peer>, remote_id: u32) {
        let entry = self.entry(id);
        let old = entry.peer.map(|peer| (peer, entry.remote_id, id));
        (entry.peer, entry.remote_id) = (peer, remote_id);
        old.map(|old| self.by_peer.remove(&old));
        self.by_peer.extend(peer.map(|peer| (peer, remote_id, id)));
    }

    /// The ids that are connected to these communication IDs of a peer, in ascending order.
    fn ids_of(&self, peer: Peer, remote: RangeInclusive<u32>) -> BTreeSet<Id> {
        let range = (peer, *remote.start(), Id(0))..=(peer, *remote.end(), Id(u32::MAX));
        self.by_peer.range(range).map(|&(.., id)| id).collect()
    }

    fn set_channel(&mut self, id: Id, to: ChannelId) {
        let from = std::mem::replace(&mut self.entry(id).channel, to);
        self.by_channel.remove(&(from, id));
        self.by_channel.insert((to, id));
    }

    /// Removes an id's events from its channel, and returns them.
    fn take_events(&mut self, id: Id) -> Vec<Event> {
        let entry = self.entry(id);
        match (std::mem::take(&mut entry.events_unread), entry.channel) {
            (0, _) => Vec::new(),
            (_, channel) => self.queue(channel).remove_for(id).into(),
        }
    }

    pub fn open_channel(&mut self, readiness: Arc<ReadyFlag>) -> ChannelId {
        self.last_channel += 1;
        self.queues.insert(ChannelId(self.last_channel), Queue::new(readiness));
        ChannelId(self.last_channel)
    }

    pub fn close_channel(&mut self, channel: ChannelId) {
        let range = (channel, Id(0))..=(channel, Id(u32::MAX));
        while let Some(&(_, id)) = self.by_channel.range(range.clone()).next() {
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
        let nic = self.network.uplinks.first();
        let entry = IdEntry {
            channel,
            context,
            space,
            transport,
            backlog: MAX_BACKLOG,
            nic,
            path_params: PathParams::resolved(nic.mtu, 0, None),
            receive_psn: secret() as u32 >> 8,
            ..IdEntry::default()
        };
        self.entries.insert(id, entry);
        self.by_channel.insert((channel, id));
        id
    }

    /// Destroys an id with its unread events, and returns how many events the program has read.
    pub fn destroy(&mut self, id: Id) -> u32 {
        if !self.entries.contains_key(&id) {
            return 0;
        }
        for event in self.take_events(id) {
            if let EventKind::Request(unread, ..) = event.kind {
                self.destroy(unread);
            }
        }
        self.shut_down(id);
        self.enter(id, State::Closed);
        self.set_peer(id, None, 0);
        self.release_port(id);
        let entry = self.entries.remove(&id).expect("it was there above");
        self.by_channel.remove(&(entry.channel, id));
        entry.events_read
    }

    fn release_port(&mut self, id: Id) {
        if let Some(claim) = self.entry(id).claim.take() {
            self.network.ports().release(claim);
            self.retry_pending(claim.address.port());
        }
    }

    /// Moves an id with its unread events, and returns how many have been read.
    pub fn migrate(&mut self, id: Id, to: ChannelId) -> u32 {
        let events = self.take_events(id);
        self.set_channel(id, to);
        self.entry(id).events_unread = events.len();
        for event in events {
            if let EventKind::Request(unread, ..) = event.kind
                && self.entries.contains_key(&unread)
            {
                self.set_channel(unread, to);
            }
            self.queue(to).push(event);
        }
        self.entry(id).events_read
    }

    pub fn report(&mut self, id: Id, kind: EventKind) {
        if let &mut IdEntry { channel, context: Some(context), .. } = self.entry(id) {
            self.queue(channel).push(Event { id, context, kind });
            self.entry(id).events_unread += 1;
        }
    }

    pub fn notify(&self, channel: ChannelId) {
        self.queues.get(&channel).inspect(|queue| queue.notify());
    }

    pub fn next_event(&mut self, channel: ChannelId) -> Option<Event> {
        let event = self.queue(channel).pop()?;
        let entry = self.entry(event.id);
        entry.events_read += 1;
        entry.events_unread -= 1;
        Some(event)
    }

    /// Describes the ids that Linux's resource tracking would list.
    pub fn resources(&self) -> Vec<IdResource> {
        let describe = |(&Id(id), entry): (&Id, &IdEntry)| {
            let IdEntry { space, source, destination, .. } = *entry;
            let device = entry.gid().map(|_| entry.nic.device);
            let state = match entry.state {
                State::Listening => ResourceState::Listen,
                State::Removed => return None,
                _ if device.is_none() => return None,
                State::Idle | State::Bound => ResourceState::AddrBound,
                State::AddressQuery => ResourceState::AddrQuery,
                State::AddressResolved => ResourceState::AddrResolved,
                State::RouteResolved => ResourceState::RouteResolved,
                State::DreqReceived | State::Timewait => ResourceState::Disconnect,
                _ => ResourceState::Connect,
            };
            let qp = entry.local_qp.map(|qp| (qp, entry.transport));
            Some(IdResource { id, state, space, device, qp, source, destination })
        };
        self.entries.iter().filter_map(describe).collect()
    }
}
