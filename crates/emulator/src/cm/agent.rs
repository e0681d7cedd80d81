//! A process's ids and channels, and their lifetimes.

use super::attributes::PathTerms;
use super::events::{Event, EventKind, Queue};
use super::message::{Offer, PortSpace, Request};
use super::network::Network;
use super::sysctl::Sysctls;
use crate::fabric::Claim;
use bnxt_re_backend::{Gid, QpNum, Transport};
use bnxt_re_os::secret;
use nix::errno::Errno;
use std::collections::{BTreeSet, HashMap, VecDeque};
use std::net::SocketAddr;
use std::time::Instant;

/// The most that a listener may ask for, and what it gets by default, as in Linux.
pub const MOST_BACKLOG: usize = 1024;

/// A listener, or one end of a connection. Within the fabric it is also that end's
/// communication id, so its number is not soon used again.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Id(pub u32);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct ChannelId(u64);

/// From `ReqSent` on, these are InfiniBand's.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum State {
    Idle,
    Bound,
    Listening,
    AddressResolved,
    RouteResolved,
    ReqSent,
    ReqReceived,
    RepSent,
    RepReceived,
    Established,
    DreqSent,
    DreqReceived,
    Timewait,
    /// It can only be destroyed.
    Closed,
}

/// What stands behind an [`Id`].
pub struct End<Peer> {
    pub channel: ChannelId,
    /// A request's id has none until it is accepted, and so has no events.
    pub context: Option<u64>,
    pub events_read: u32,
    pub space: PortSpace,
    pub transport: Transport,
    pub state: State,
    pub deadline: Option<Instant>,

    pub claim: Option<Claim>,
    pub source: Option<SocketAddr>,
    pub destination: Option<SocketAddr>,
    pub reuse_address: bool,
    /// Binding chooses it, unless the program has.
    pub one_family: Option<bool>,
    /// It counts when the route is resolved.
    pub type_of_service: u8,
    /// It counts then too, and for this end's own QP at any time.
    pub ack_timeout: Option<u8>,
    /// How many unread requests keep those of other hosts out.
    pub backlog: usize,
    /// The device's address on a network.
    pub host: Option<Gid>,
    /// Whether the destination is across that network.
    pub is_remote: bool,
    pub path_terms: PathTerms,

    pub peer: Option<Peer>,
    /// Its request, and until when to repeat it if nothing is at the port.
    pub call: Option<(Request, Instant)>,
    /// The other end's communication id, or zero.
    pub remote: u32,
    /// The other end's QP, and the depths and retries for ours.
    pub terms: Offer,
    /// The QP that it has offered the other end.
    pub own_qp: Option<QpNum>,
    pub send_psn: u32,
    pub receive_psn: u32,
}

/// A request for a port that is bound, and not yet listening.
pub struct Held<Peer> {
    pub peer: Peer,
    pub from: u32,
    pub request: Request,
    pub until: Instant,
}

pub struct Agent<N: Network> {
    pub network: N,
    pub ends: HashMap<Id, End<N::Peer>>,
    /// The ids that hold a port, by its number.
    pub bound: BTreeSet<(u16, Id)>,
    /// Oldest first.
    pub held: VecDeque<Held<N::Peer>>,
    pub deadlines: BTreeSet<(Instant, Id)>,
    /// For each QP of this fabric, the id that is connected to it or is about to be.
    pub peer_qps: HashMap<QpNum, Id>,
    pub sysctls: Sysctls,
    /// The time, as last given to [`Self::advance`].
    pub now: Instant,
    queues: HashMap<ChannelId, Queue>,
    last_id: u32,
    last_channel: u64,
}

impl<N: Network> Agent<N> {
    pub fn new(network: N, now: Instant) -> Self {
        Self {
            network,
            ends: HashMap::new(),
            bound: BTreeSet::new(),
            held: VecDeque::new(),
            deadlines: BTreeSet::new(),
            peer_qps: HashMap::new(),
            sysctls: Sysctls::read(),
            now,
            queues: HashMap::new(),
            last_id: 0,
            last_channel: 0,
        }
    }

    pub fn open_channel(&mut self, queue: Queue) -> ChannelId {
        self.last_channel += 1;
        self.queues.insert(ChannelId(self.last_channel), queue);
        ChannelId(self.last_channel)
    }

    pub fn close_channel(&mut self, channel: ChannelId) {
        let on_it = self.ends.iter().filter(|(_, end)| end.channel == channel);
        for id in on_it.map(|(&id, _)| id).collect::<Vec<_>>() {
            self.destroy(id);
        }
        self.queues.remove(&channel);
    }

    pub fn queue(&mut self, channel: ChannelId) -> &mut Queue {
        self.queues.get_mut(&channel).expect("a channel outlives its ids")
    }

    /// Checks an id that the program gave. The other calls trust theirs.
    pub fn check(&self, channel: ChannelId, id: Id) -> nix::Result<()> {
        let end = self.ends.get(&id).ok_or(Errno::ENOENT)?;
        if end.channel == channel { Ok(()) } else { Err(Errno::EINVAL) }
    }

    pub fn end(&mut self, id: Id) -> &mut End<N::Peer> {
        self.ends.get_mut(&id).expect("the id has been checked")
    }

    /// The id's end, if it is in this state.
    pub fn end_in(&mut self, id: Id, state: State) -> nix::Result<&mut End<N::Peer>> {
        Some(self.end(id)).filter(|end| end.state == state).ok_or(Errno::EINVAL)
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
            if !self.ends.contains_key(&Id(self.last_id)) {
                break Id(self.last_id);
            }
        };
        let end = End {
            channel,
            context,
            events_read: 0,
            space,
            transport,
            state: State::Idle,
            deadline: None,
            claim: None,
            source: None,
            destination: None,
            reuse_address: false,
            one_family: None,
            type_of_service: 0,
            ack_timeout: None,
            backlog: MOST_BACKLOG,
            host: self.network.address(),
            is_remote: false,
            path_terms: PathTerms::resolved(self.network.mtu(), 0, None),
            peer: None,
            call: None,
            remote: 0,
            terms: Offer::default(),
            own_qp: None,
            send_psn: 0,
            receive_psn: secret() as u32 >> 8,
        };
        self.ends.insert(id, end);
        id
    }

    /// Returns how many of the id's events the program has read. The rest are dropped.
    pub fn destroy(&mut self, id: Id) -> u32 {
        let Some(end) = self.ends.get(&id) else { return 0 };
        for event in self.queue(end.channel).withdraw(id) {
            if let EventKind::Request(unseen, ..) = event.kind {
                self.destroy(unseen);
            }
        }
        self.take_leave(id);
        self.enter(id, State::Closed);
        let end = self.ends.remove(&id).expect("it was there above");
        if let Some(claim) = end.claim {
            self.bound.remove(&(claim.address.port(), id));
            self.network.ports().release(claim);
            self.review_held();
        }
        end.events_read
    }

    /// Moves an id with its unread events, and returns how many have been read.
    pub fn migrate(&mut self, id: Id, to: ChannelId) -> u32 {
        let from = std::mem::replace(&mut self.end(id).channel, to);
        for event in self.queue(from).withdraw(id) {
            if let EventKind::Request(unseen, ..) = event.kind
                && let Some(end) = self.ends.get_mut(&unseen)
            {
                end.channel = to;
            }
            self.queue(to).push(event);
        }
        self.end(id).events_read
    }

    pub fn report(&mut self, id: Id, kind: EventKind) {
        if let &mut End { channel, context: Some(context), .. } = self.end(id) {
            self.queue(channel).push(Event { id, context, kind });
        }
    }

    pub fn next_event(&mut self, channel: ChannelId) -> Option<Event> {
        let event = self.queue(channel).pop()?;
        self.end(event.id).events_read += 1;
        Some(event)
    }
}
