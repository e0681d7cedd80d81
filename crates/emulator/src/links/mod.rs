//! An engine's connections to its peers, over both transports.
//!
//! A *link* joins two engines of one host: a shared-memory ring, and a channel for control
//! messages. The *wire* carries RoCEv2 packets. A requester asks [`Links`]
//! for the way to its peer, and whatever arrives either way reaches the responder as a fragment.

mod batching;
pub mod congestion;
mod deferred_wakeups;
mod delayed_ack;
mod inbound;
mod outbound;
mod waker;
mod wire;

pub use inbound::{Inbound, Issued};
pub use outbound::{Outbound, Outstanding, SendCursor};
pub use waker::{Role, Wake, Waker};
pub use wire::{DelayedPackets, ENVELOPE_BYTES, Outbox, Wire};

use crate::common::Common;
use crate::fabric::{BLOCK_SIZE, EngineAddress};
use crate::transport::shm::{Channel, LinkId, Message, NeedWakeup, ShmRing};
use bnxt_re_backend::{QpNum, Refusal};
use bnxt_re_os::as_system_call;
use slab::Slab;
use std::collections::BTreeMap;
use std::io::{self, ErrorKind};
use std::os::fd::AsFd;
use std::sync::Arc;

pub struct Links {
    pub outbound: Slab<Outbound>,
    pub inbound: Slab<Inbound>,
    /// One past the highest index that each table has used.
    pub outbound_end: usize,
    pub inbound_end: usize,
    /// The outbound link for each block of QP numbers. A member keeps its blocks until it leaves.
    routes: BTreeMap<u32, u32>,
    /// The last member found to have left, so that each QP connected to it need not try again.
    gone: Option<u64>,
    /// A bit for each other engine of this NIC that has had a link with this one.
    pub siblings: u32,
    engine: u8,
    pub waker: Arc<Waker>,
    pub wire: Option<Box<Wire>>,
    pub deferred: deferred_wakeups::DeferredWakeups,
}

impl Links {
    pub fn new(engine: u8, waker: Arc<Waker>) -> Self {
        Self {
            outbound: Slab::new(),
            inbound: Slab::new(),
            outbound_end: 0,
            inbound_end: 0,
            routes: BTreeMap::new(),
            gone: None,
            siblings: 0,
            engine,
            waker,
            wire: None,
            deferred: Default::default(),
        }
    }

    /// This engine's need-wakeup flag on each link where it has that role.
    pub fn need_wakeup_flags(&self, role: Role) -> impl Iterator<Item = NeedWakeup<'_>> {
        let serving = self.inbound.iter().map(|(_, link)| link.ring.memory().responder());
        let asking = self.outbound.iter().map(|(_, link)| link.ring.memory().requester());
        let (is_serving, is_asking) = (role == Role::Responder, role == Role::Requester);
        serving.take_while(move |_| is_serving).chain(asking.take_while(move |_| is_asking))
    }

    /// The outbound link with this index, if there is one.
    #[inline]
    pub fn get(&mut self, index: Option<u32>) -> Option<&mut Outbound> {
        self.outbound.get_mut(index? as usize)
    }

    /// Whether any outbound link is half full, so that its responses should be collected.
    pub fn is_any_half_full(&self) -> bool {
        self.outbound.iter().any(|(_, link)| link.ring.is_half_full())
    }

    /// The link to a QP, from the cache if possible.
    #[inline]
    pub fn route(&mut self, to: QpNum, common: &Common) -> Result<u32, Refusal> {
        match self.routes.get(&(to.0 / BLOCK_SIZE)) {
            Some(&link) => Ok(link),
            None => self.look_up(to, common),
        }
    }

    /// The link to a QP, by the fabric's current table of QP numbers.
    #[cold]
    pub fn look_up(&mut self, to: QpNum, common: &Common) -> Result<u32, Refusal> {
        let failed = |error: io::Error| match error.kind() {
            ErrorKind::NotFound | ErrorKind::ConnectionRefused => Refusal::PeerGone,
            _ => Refusal::LinkFailed { errno: error.raw_os_error().unwrap_or(nix::libc::EIO) },
        };
        let place =
            as_system_call(|| common.member.find(to)).map_err(failed)?.ok_or(Refusal::NoSuchQp)?;
        let known =
            self.outbound.iter().find(|(_, link)| link.place == place).map(|(index, _)| index);
        let found = match known {
            Some(link) => Ok(link),
            None if self.gone == Some(place.member) => Err(Refusal::PeerGone),
            None => as_system_call(|| self.open(to, place, common)).map_err(failed),
        };
        match found {
            Err(Refusal::PeerGone) => self.gone = Some(place.member),
            Err(Refusal::LinkFailed { errno }) => self.on_link_failed(place.member, errno, common),
            _ => {}
        }
        let link = found? as u32;
        self.routes.insert(to.0 / BLOCK_SIZE, link);
        Ok(link)
    }

    /// Opens a link. Requests can be written to it before the responder has accepted it.
    fn open(&mut self, to: QpNum, place: EngineAddress, common: &Common) -> io::Result<usize> {
        let id = LinkId { requester: self.engine, responder: place.engine };
        let (link, file) = ShmRing::create()?;
        let channel =
            Channel::new(common.connection_to(place.member)?, id, common.member.owner(to));
        if self.waker.is_polling(Role::Requester) {
            link.requester().announce_polling(common.barrier);
        } else {
            link.requester().request_wakeup();
        }
        let hello = Message::Hello { member: common.member.id(), identity: common.identity };
        channel.send_handshake(&hello, file.as_fd())?;
        // Without the eventfd, the responder wakes this engine through the socket.
        _ = channel.send(&Message::Welcome, &[self.waker.as_fd()]);
        let index = self.outbound.vacant_key();
        self.note_sibling(place, common);
        self.outbound_end = self.outbound_end.max(index + 1);
        Ok(self.outbound.insert(Outbound::new(link, channel, common.barrier, place)))
    }

    /// No link could be opened to a member. If that has a link to this engine, it may be waiting
    /// for a reply, so it is told.
    #[cold]
    fn on_link_failed(&self, member: u64, errno: i32, common: &Common) {
        common.link_failures.record(Some(member), Refusal::LinkFailed { errno });
        for (_, link) in self.inbound.iter().filter(|(_, link)| link.place.member == member) {
            _ = link.channel.send(&Message::CannotReply(errno), &[]);
        }
    }

    /// Adds the link that a requester at `place` has opened.
    pub fn admit(
        &mut self,
        link: ShmRing,
        channel: Channel,
        place: EngineAddress,
        common: &Common,
    ) {
        _ = channel.send(&Message::Welcome, &[self.waker.as_fd()]);
        if self.waker.is_polling(Role::Responder) {
            link.responder().announce_polling(common.barrier);
        }
        self.note_sibling(place, common);
        let link = Inbound::new(link, channel, place, common.peer_mappings.clone());
        let index = self.inbound.insert(link);
        self.inbound_end = self.inbound_end.max(index + 1);
    }

    fn note_sibling(&mut self, place: EngineAddress, common: &Common) {
        if place.member == common.member.id() && place.engine != self.engine {
            self.siblings |= 1_u32.checked_shl(place.engine.into()).unwrap_or(0);
        }
    }

    /// Removes a link whose responder has gone.
    pub fn remove_outbound(&mut self, index: u32) -> Outbound {
        self.routes.retain(|_, &mut link| link != index);
        self.outbound.remove(index as usize)
    }
}
