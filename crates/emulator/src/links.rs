//! An engine's lanes: making, finding and waking them.

use crate::common::Common;
use crate::cross_memory::Asking;
use crate::direct::Issued;
use crate::fabric::{BLOCK_SIZE, Place};
use crate::lag::Lag;
use crate::polling_mode::{Role, Wake, Watch};
use crate::qp::Qp;
use crate::requester::Cursor;
use crate::revocation::PeerMappings;
use crate::source::Source;
use crate::transport::shm::{
    Channel, CrossMemoryTarget, MappingIssuer, Message, NeedWakeup, RequestRing, ServingRing,
    ShmRing,
};
use crate::wire::Wire;
use bitfield_struct::bitfield;
use bnxt_re_backend::{QpNum, Refusal};
use bnxt_re_os::Barrier;
use bnxt_re_os::as_system_call;
use slab::Slab;
use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::io::{self, ErrorKind};
use std::os::fd::AsFd;
use std::sync::Arc;

/// Who sent a fragment: a QP, in one run between rewinds. The default is nobody.
#[bitfield(u64)]
#[derive(PartialEq, Eq, PartialOrd, Ord)]
pub struct Sender {
    /// The QP's slot.
    pub qp: u32,
    /// A number that no other run on the engine has.
    pub attempt: u32,
}

impl Sender {
    /// The QP, unless it has since disowned the run.
    #[inline(always)]
    pub fn find(self, qps: &mut Slab<Qp>) -> Option<&mut Qp> {
        qps.get_mut(self.qp() as usize).filter(|qp| qp.sq.sender == self)
    }
}

/// What a requester needs to know when a fragment is answered.
#[derive(Clone, Copy, Debug, Default)]
pub struct Note {
    pub sender: Sender,
    pub at: Cursor,
}

/// A lane that carries this engine's requests.
pub struct Outbound {
    pub ring: RequestRing<Note>,
    pub channel: Channel,
    barrier: Barrier,
    pub place: Place,
    /// The slots of QPs that go on when answers come.
    pub waiters: VecDeque<u32>,
    /// The slots of QPs that may hold a grant or an inlet from it.
    pub holders: BTreeSet<usize>,
    /// The count of answers at which the lane was found to stand still.
    pub stuck_at: Option<u32>,
    /// The count of answers at the last idle spell, and how many spells it has stood for.
    unmoved: (u32, u8),
    pub asking: Asking,
}

/// A lane that brings this engine requests.
pub struct Inbound {
    pub ring: ServingRing,
    pub channel: Channel,
    pub issuer: MappingIssuer,
    pub issued: Vec<Issued>,
    pub mappings: Arc<PeerMappings>,
    pub keeper: Option<CrossMemoryTarget>,
    pub lag: Lag,
    /// The requester's member id.
    pub member: u64,
}

impl Outbound {
    /// After sending: wakes the responder if it is asleep.
    #[inline(always)]
    pub fn announce(&mut self) {
        if !self.ring.memory().responder().is_polling(self.barrier) {
            self.rouse();
        }
    }

    #[cold]
    fn rouse(&mut self) {
        if self.ring.memory().responder().needs_waking(self.barrier) {
            self.channel.wake(Wake::REQUEST);
            self.consider_cross_memory();
        }
    }

    /// After an idle spell: wakes a peer that holds its lease but has stopped polling, if a
    /// one-sided request is waiting. The peer's program has no reason to poll for that.
    pub fn chase(&mut self) {
        const SPELLS: u8 = 4;
        let taken = self.ring.taken();
        let waited =
            if self.ring.is_waiting() && self.unmoved.0 == taken { self.unmoved.1 } else { 0 };
        self.unmoved = (taken, waited.saturating_add(1));
        if waited == SPELLS && self.ring.outstanding().any(|(tag, _)| !tag.kind().is_send()) {
            self.channel.wake(Wake::TAKE_OVER);
        }
    }
}

impl Inbound {
    /// After acknowledging: wakes the requester if it is asleep.
    #[inline(always)]
    pub fn announce_answers(&mut self, barrier: Barrier) {
        if self.ring.memory().requester().needs_waking(barrier) {
            self.channel.wake(Wake::ANSWER);
        }
    }
}

impl Drop for Inbound {
    fn drop(&mut self) {
        self.revoke(|_| true);
    }
}

pub struct Links {
    pub outbound: Slab<Outbound>,
    pub inbound: Slab<Inbound>,
    /// One past the highest index that each table has used.
    pub outbound_end: usize,
    pub inbound_end: usize,
    /// The lane to each block of QP numbers. A member keeps its blocks until it leaves.
    routes: BTreeMap<u32, u32>,
    /// The last member that was found to have left. Each of its peer QPs would try it again.
    gone: Option<u64>,
    /// A bit for each other engine of this NIC that has shared a lane with this one.
    pub siblings: u32,
    engine: u8,
    pub watch: Arc<Watch>,
    pub wire: Option<Box<Wire>>,
}

impl Links {
    pub fn new(engine: u8, watch: Arc<Watch>) -> Self {
        Self {
            outbound: Slab::new(),
            inbound: Slab::new(),
            outbound_end: 0,
            inbound_end: 0,
            routes: BTreeMap::new(),
            gone: None,
            siblings: 0,
            engine,
            watch,
            wire: None,
        }
    }

    /// This engine's presence word on each lane where it has that role.
    pub fn need_wakeup_flags(&self, role: Role) -> impl Iterator<Item = NeedWakeup<'_>> {
        let serving = self.inbound.iter().map(|(_, link)| link.ring.memory().responder());
        let asking = self.outbound.iter().map(|(_, link)| link.ring.memory().requester());
        let (is_serving, is_asking) = (role == Role::Responder, role == Role::Requester);
        serving.take_while(move |_| is_serving).chain(asking.take_while(move |_| is_asking))
    }

    /// Has a QP go on when its lane next brings answers.
    pub fn enqueue(&mut self, qp: &mut Qp) {
        if let Some(link) = qp.sq.link.and_then(|link| self.outbound.get_mut(link as usize))
            && !std::mem::replace(&mut qp.sq.waiting, true)
        {
            link.waiters.push_back(qp.slot);
            link.ring.expect_answers();
        }
    }

    /// The lane to a QP, as last found.
    #[inline]
    pub fn route(&mut self, to: QpNum, common: &Common) -> Result<u32, Refusal> {
        match self.routes.get(&(to.0 / BLOCK_SIZE)) {
            Some(&link) => Ok(link),
            None => self.look_up(to, common),
        }
    }

    /// The lane to a QP, as the fabric has it now.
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
            None => as_system_call(|| self.open(place, common)).map_err(failed),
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

    /// Makes a lane, which can be filled before the responder has heard of it.
    fn open(&mut self, place: Place, common: &Common) -> io::Result<usize> {
        let channel = common.member.fabric().call(place.member)?;
        let (link, file) = ShmRing::create()?;
        if self.watch.holds(Role::Requester) {
            link.requester().attend(common.barrier);
        } else {
            link.requester().retire();
        }
        let hello = Message::Hello {
            engine: place.engine,
            member: common.member.id(),
            from_engine: self.engine,
            identity: common.identity,
        };
        channel.greet(&hello, file.as_fd())?;
        channel.greet(&Message::Welcome(common.identity), self.watch.as_fd())?;
        let index = self.outbound.vacant_key();
        Source::Outbound { engine: self.engine, index: index as u32 }.register(&channel, common)?;
        self.note_sibling(place, common);
        self.outbound_end = self.outbound_end.max(index + 1);
        Ok(self.outbound.insert(Outbound {
            ring: RequestRing::new(link),
            channel,
            barrier: common.barrier,
            place,
            waiters: VecDeque::new(),
            holders: BTreeSet::new(),
            stuck_at: None,
            unmoved: (0, 0),
            asking: Asking::default(),
        }))
    }

    /// Adds the lane that a requester at `place` has sent.
    pub fn admit(
        &mut self,
        link: ShmRing,
        channel: Channel,
        place: Place,
        common: &Common,
    ) -> Result<(), (Channel, io::Error)> {
        let source =
            Source::Inbound { engine: self.engine, index: self.inbound.vacant_key() as u32 };
        let welcomed = channel.greet(&Message::Welcome(common.identity), self.watch.as_fd());
        if let Err(error) = welcomed.and_then(|()| source.register(&channel, common)) {
            return Err((channel, error));
        }
        if self.watch.holds(Role::Responder) {
            link.responder().attend(common.barrier);
        }
        self.note_sibling(place, common);
        let (issuer, ring) = (MappingIssuer::new(link.clone()), ServingRing::new(link));
        let (issued, keeper, lag) = Default::default();
        let (mappings, member) = (common.peer_mappings.clone(), place.member);
        let link = Inbound { ring, channel, issuer, issued, mappings, keeper, lag, member };
        let index = self.inbound.insert(link);
        self.inbound_end = self.inbound_end.max(index + 1);
        Ok(())
    }

    fn note_sibling(&mut self, place: Place, common: &Common) {
        if place.member == common.member.id() && place.engine != self.engine {
            self.siblings |= 1_u32.checked_shl(place.engine.into()).unwrap_or(0);
        }
    }

    /// Removes a lane whose responder has gone.
    pub fn remove_outbound(&mut self, index: u32, common: &Common) -> Outbound {
        self.routes.retain(|_, &mut link| link != index);
        let link = self.outbound.remove(index as usize);
        Source::unregister(&link.channel, common);
        link
    }
}
