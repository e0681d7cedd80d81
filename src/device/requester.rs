//! The requester: turns send WQEs into fragments, and their answers into CQEs.

use super::context::{Context, count};
use super::direct::Grant;
use super::lanes::{Lanes, Note, Outbound, Sender};
use super::qp::Qp;
use super::scatter::{self, Direction, ListFault};
use super::wire::Flight;
use super::wqe::Wqe;
use crate::control::{
    AsyncEvent, Cause, Error, Key, QpAttributes, QpState, Refusal, Result, Transport, WqeFault,
};
use crate::link::{
    Answer, FRAGMENT_BYTES, Fragment, InletOffer, MAX_FRAGMENT_BYTES, Route, Tag, Ticket,
};
use crate::memory::{Span, Words};
use bitfield_struct::bitfield;
use bnxt_re_hw::{
    AtomicHeader, BindHeader, Cqe, CqeControl, HEADER_SLOTS, MAX_MESSAGE, Psn, RdmaHeader,
    RequesterCqe, RequesterStatus, STATIC_SLOTS, SendGeometry, WqeControl, WqeFlags, WqeType,
};

/// Where a WQE is. It is one word, since it is copied for every fragment.
#[bitfield(u64)]
pub struct Position {
    /// The WQE's first slot.
    pub slot: u32,
    /// The WQE's number, as CQEs count.
    pub index: u32,
}

/// A place in the stream of requests, from which sending can start again.
#[derive(Clone, Copy, Debug, Default)]
pub struct Cursor {
    pub route: Route,
    pub wqe: Position,
    /// Bytes of the message that come before.
    pub offset: u32,
}

/// Why no fragment could be sent.
pub enum Stop {
    /// Not until the lane has brought answers.
    Wait,
    /// The QP has dealt with it, and is no longer sending.
    Handled,
    /// The WQE at the cursor fails, once all before it have finished.
    Fail(Box<Cause>),
}

impl From<Cause> for Stop {
    #[cold]
    fn from(cause: Cause) -> Self {
        Self::Fail(Box::new(cause))
    }
}

/// The sending half of a QP.
pub struct Requester {
    pub ring: Words,
    pub variable: bool,
    /// Where the doorbell's and the CQEs' indices wrap.
    pub indices: u32,
    /// The slot that the last doorbell announced.
    pub tail: u32,
    slots_per_index: u32,
    /// The slots that a WQE of one data slot occupies.
    pub short_stride: u32,
    pub next: Cursor,
    /// One past the last WQE that succeeded, unless an error CQE has said more.
    pub finished: Option<u16>,
    /// Whether it may send: it is in RTS or SQD, and no timer holds it.
    pub open: bool,
    pub paused: bool,
    /// The alarm that ends a wait which a fault rule, or chaos, has imposed.
    pub hold: Option<Sender>,
    /// In SQD, the slot at which to stop, and whether an event is still owed.
    draining: Option<(u32, bool)>,
    /// Whether the short ways are open: it is an open RC QP that is not draining.
    pub express: bool,
    pub is_watched: bool,
    /// The first WQE that observers have not been shown, and its PSN.
    pub shown: Position,
    pub shown_psn: Psn,
    pub sender: Sender,
    /// Fragments of this attempt that await answers.
    pub in_flight: u32,
    /// Reads and atomics among them, and how many there may be.
    pub fetches: u8,
    pub max_fetches: u8,
    /// Resends since the last success: to a silent peer, and to one that was not ready.
    pub retries: [u8; 2],
    /// Why the peer was silent, while the timeout for that runs.
    pub silence: Option<Refusal>,
    /// The bits that every fragment's tag starts with.
    pub tag: Tag,
    pub mtu_shift: u8,
    /// The lane to the peer; for UD, the one last waited for.
    pub lane: Option<u32>,
    /// What it has in place of a lane, if it sends packets.
    pub flight: Option<Box<Flight>>,
    /// Whether it is in that lane's queue.
    pub waiting: bool,
    /// For UD, a full lane that a timer is watching, and its count of answers then.
    pub watched_lane: Option<(u32, u32)>,
    pub grants: Vec<Grant>,
    pub inlets: Vec<InletOffer>,
    /// How many more requests that a grant covers may follow others into the lane.
    pub detours: u8,
}

impl Requester {
    pub fn new(memory: Words, geometry: SendGeometry) -> Result<Self> {
        let words = 2 * geometry.slots as usize;
        if !(2..=1 << 16).contains(&geometry.indices())
            || !geometry.slots.is_multiple_of(STATIC_SLOTS)
            || words > memory.all().len()
        {
            return Err(Error::Invalid(format!(
                "the send ring does not have the shape {geometry:?}"
            )));
        }
        Ok(Self::idle(memory.part(0, words), geometry.variable, geometry.indices()))
    }

    fn idle(ring: Words, variable: bool, indices: u32) -> Self {
        Self {
            ring,
            variable,
            indices,
            tail: 0,
            slots_per_index: if variable { 1 } else { STATIC_SLOTS },
            short_stride: if variable { HEADER_SLOTS + 1 } else { STATIC_SLOTS },
            next: Cursor::default(),
            finished: Some(0),
            open: false,
            paused: false,
            hold: None,
            draining: None,
            express: false,
            is_watched: false,
            shown: Position::new(),
            shown_psn: Psn::default(),
            sender: Sender::new(),
            in_flight: 0,
            fetches: 0,
            max_fetches: 1,
            retries: [0; 2],
            silence: None,
            tag: Tag::new(),
            mtu_shift: 0,
            lane: None,
            flight: None,
            waiting: false,
            watched_lane: None,
            grants: Vec::new(),
            inlets: Vec::new(),
            detours: 0,
        }
    }

    pub fn reset(&mut self) {
        *self = Self {
            sender: self.sender,
            is_watched: self.is_watched,
            ..Self::idle(self.ring.clone(), self.variable, self.indices)
        };
    }

    pub fn configure(&mut self, attributes: &QpAttributes, state: QpState) {
        let mtu = attributes.path_mtu.unwrap_or_default();
        (self.tag, self.mtu_shift) = (self.tag.with_mtu(mtu as u8), mtu.shift());
        self.max_fetches = attributes.max_rd_atomic.unwrap_or(1).max(1);
        self.open =
            matches!(state, QpState::Rts | QpState::Sqd) && !self.paused && self.hold.is_none();
        if state != QpState::Sqd {
            self.draining = None;
        }
        // Only an RC QP has a peer.
        self.express = self.open
            && self.draining.is_none()
            && attributes.dest_qp.is_some()
            && !self.is_watched;
    }

    /// Stops sending, and disowns the answers that are still to come.
    pub fn disown(&mut self, cx: &mut Context) {
        (self.open, self.express, self.waiting, self.in_flight, self.fetches) = Default::default();
        self.sender.set_attempt(cx.next_attempt());
        self.flight.iter_mut().for_each(|flight| flight.clear());
    }

    /// As [`Self::disown`], for good.
    pub fn halt(&mut self, cx: &mut Context) {
        if std::mem::take(&mut self.paused) | self.watched_lane.take().is_some() {
            cx.timers.cancel(self.sender);
        }
        self.disown(cx);
        self.keep_grants(|_| false);
    }

    /// Drops the other grants and inlets.
    pub fn keep_grants(&mut self, keep: impl Fn(Ticket) -> bool) {
        self.grants.retain(|grant| keep(grant.ticket));
        self.inlets.retain(|inlet| keep(inlet.ticket));
    }

    /// Takes a doorbell's index, unless it lies outside the ring.
    #[inline(always)]
    pub fn announce(&mut self, index: u32) -> Result<(), WqeFault> {
        if index >= self.indices {
            return Err(WqeFault::Doorbell { index, size: self.indices });
        }
        self.tail = index * self.slots_per_index;
        Ok(())
    }

    /// Lets only the WQEs that have been begun go on.
    pub fn begin_drain(&mut self, notify: bool) {
        let begun = self.next.wqe.slot() != self.tail && (self.next.offset != 0 || self.paused);
        let resent = self.flight.as_ref().and_then(|flight| flight.last_begun);
        let last = resent.or(begun.then_some(self.next.wqe.slot()));
        let current = last.and_then(|slot| self.wqe_at(slot).ok());
        self.draining = Some((current.map_or(self.next.wqe.slot(), |wqe| wqe.end), notify));
    }

    /// Moves past the WQEs that the driver has flushed.
    pub fn skip_flushed(&mut self) {
        while self.next.wqe.slot() != self.tail {
            let end = self.wqe_at(self.next.wqe.slot()).map_or(self.tail, |wqe| wqe.end);
            self.pass(end);
        }
    }

    #[inline(always)]
    pub fn wqe_at(&self, slot: u32) -> Result<Wqe<'_>, WqeFault> {
        Wqe::read(&self.ring, self.variable, slot, self.tail)
    }

    #[inline(always)]
    pub fn index_after(&self, index: u32) -> u32 {
        if index + 1 == self.indices { 0 } else { index + 1 }
    }

    /// Moves the cursor, which is at the start of a WQE, to the next one at slot `end`.
    #[inline(always)]
    pub fn pass(&mut self, end: u32) {
        self.next.wqe =
            Position::new().with_slot(end).with_index(self.index_after(self.next.wqe.index()));
    }

    /// Moves the cursor past bytes that have been sent, of the WQE that ends at slot `end`.
    #[inline(always)]
    fn advance(&mut self, bytes: u32, last: bool, end: u32) {
        if last {
            self.next.offset = 0;
            self.pass(end);
        } else {
            self.next.offset += bytes;
        }
    }

    /// Whether nothing before the WQE at the cursor awaits an answer. Its own packets may never
    /// get one, since only the last is sure to ask.
    fn is_oldest(&self) -> bool {
        let oldest = self.flight.as_ref().and_then(|flight| flight.oldest());
        self.in_flight == 0 || oldest.is_some_and(|sent| sent.at.wqe.slot() == self.next.wqe.slot())
    }

    #[inline(always)]
    pub fn has_work(&self) -> bool {
        self.open && self.next.wqe.slot() != self.draining.map_or(self.tail, |(end, _)| end)
    }

    /// The tag of a fragment of `bytes`, but for its place in the message.
    #[inline(always)]
    pub fn tag_for(&self, control: WqeControl, bytes: u32) -> Tag {
        let asked = (Tag::new().with_length(bytes as u16).with_kind(control.kind))
            .with_solicited(control.flags.contains(WqeFlags::SOLICITED))
            .with_signalled(control.flags.contains(WqeFlags::SIGNALLED));
        Tag::from_bits(self.tag.into_bits() | asked.into_bits())
    }

    #[cold]
    pub fn malformed(&self, fault: WqeFault) -> Cause {
        Cause::Malformed { slot: self.next.wqe.slot(), fault }
    }
}

/// Why the list of the WQE at `slot` could not serve.
#[cold]
pub fn list_cause(slot: u32, fault: ListFault) -> Cause {
    match fault {
        ListFault::Key(refusal) => Cause::LocalKey(*refusal),
        ListFault::Short(missing) => {
            Cause::Malformed { slot, fault: WqeFault::ShortData { missing } }
        }
    }
}

impl Qp {
    /// Sends as much as it can.
    #[inline(never)]
    pub fn transmit(&mut self, lanes: &mut Lanes, cx: &mut Context) {
        while self.sq.has_work() {
            if self
                .send_short(lanes, |announced, stride| announced >= stride)
                .map(Outbound::announce)
                .is_none()
                && self.send_plain(lanes, cx).is_none()
                && let Err(stop) = match self.sq.is_watched {
                    true => self.send_watched(lanes, cx),
                    false => self.send_next(lanes, cx),
                }
            {
                self.stall(stop, lanes, cx);
                break;
            }
        }
        if self.sq.draining.is_some() {
            // The end of a drain is an event, even if no request is signalled.
            if self.sq.in_flight != 0 {
                lanes.enqueue(self);
            }
            self.check_drained(cx);
        }
    }

    #[cold]
    fn stall(&mut self, stop: Stop, lanes: &mut Lanes, cx: &mut Context) {
        match stop {
            Stop::Handled => {}
            Stop::Fail(cause) if self.sq.is_oldest() => self.fail_send(self.sq.next, *cause, cx),
            // A failure is met again, in its turn, when the answers have come.
            Stop::Wait | Stop::Fail(_) => lanes.enqueue(self),
        }
    }

    #[cold]
    fn check_drained(&mut self, cx: &mut Context) {
        let drained = self.sq.in_flight == 0 && self.sq.open && !self.sq.has_work();
        if drained && self.sq.draining.as_mut().is_some_and(|(_, owed)| std::mem::take(owed)) {
            cx.release_held();
            cx.common.events.push(AsyncEvent::SendQueueDrained(self.number));
        }
    }

    /// Fills `target` from a WQE's data, starting `offset` bytes in.
    #[inline(always)]
    pub fn gather(
        &self,
        wqe: &Wqe<'_>,
        offset: u32,
        target: Span<'_>,
        cx: &mut Context,
    ) -> Result<(), Stop> {
        if wqe.is_inline() {
            return wqe
                .copy_inline(offset, target)
                .map_err(|fault| self.sq.malformed(fault).into());
        }
        scatter::copy(Direction::Gather, wqe.entries(), offset, target, self.pd, &mut cx.keys)
            .map_err(|fault| list_cause(self.sq.next.wqe.slot(), fault).into())
    }

    #[cold]
    fn send_watched(&mut self, lanes: &mut Lanes, cx: &mut Context) -> Result<(), Stop> {
        self.meddle(lanes, cx)?;
        let before = self.sq.next.route;
        self.send_next(lanes, cx)?;
        if self.sq.next.route != before {
            self.on_fragment_sent();
        }
        Ok(())
    }

    /// Sends one fragment, or does one request that needs none.
    #[inline(never)]
    fn send_next(&mut self, lanes: &mut Lanes, cx: &mut Context) -> Result<(), Stop> {
        let at = self.sq.next;
        let wqe = self.sq.wqe_at(at.wqe.slot()).map_err(|fault| self.sq.malformed(fault))?;
        let (kind, flags, end, length) = (wqe.kind, wqe.flags, wqe.end, wqe.header.length());
        if self.transport == Transport::Ud {
            return self.send_datagram(lanes, cx);
        }
        if flags.intersects(WqeFlags::FENCE | WqeFlags::READ_FENCE)
            && at.offset == 0
            && self.sq.in_flight != 0
        {
            return Err(Stop::Wait);
        }
        let mut detours_left = self.sq.detours;
        if !kind.is_send() {
            if !kind.is_write() && !kind.fetches() {
                return self.run_local(cx);
            }
            if kind.fetches() && wqe.is_inline() {
                return Err(self.sq.malformed(WqeFault::Inline(kind)).into());
            }
            if at.offset == 0 && self.sq.in_flight != 0 && self.sq.grant_for(wqe.header).is_some() {
                // A steady stream would never leave the lane empty, as a grant needs it to be.
                let Some(detours) = self.sq.detours.checked_sub(1) else { return Err(Stop::Wait) };
                detours_left = detours;
            }
            if kind.fetches() && at.offset == 0 && self.sq.fetches >= self.sq.max_fetches {
                return Err(Stop::Wait);
            }
        }
        // A program can change a WQE under the cursor, so the length is checked every time.
        if length > MAX_MESSAGE || length < at.offset {
            return Err(Cause::TooLong { length, limit: MAX_MESSAGE }.into());
        }
        let Some(lane) = self.sq.lane.and_then(|lane| lanes.outbound.get_mut(lane as usize)) else {
            if self.sq.flight.is_none() {
                return self.connect(lanes, cx);
            }
            let bytes = self.send_packet(wqe.header, length - at.offset, lanes, cx)?;
            self.sq.advance(bytes, at.offset + bytes == length, end);
            return Ok(());
        };

        let remaining = length - at.offset;
        let last = remaining <= MAX_FRAGMENT_BYTES;
        let bytes = if last { remaining } else { FRAGMENT_BYTES };
        let payload = lane.ring.reserve(bytes).ok_or(Stop::Wait)?;
        let header = RdmaHeader::from_words(wqe.header.0);
        let mut immediate = header.immediate.get();
        let (mut key, mut address) =
            (header.rkey.get(), header.address.get().wrapping_add(at.offset.into()));
        if !kind.fetches() {
            self.gather(&wqe, at.offset, payload, cx)?;
        } else {
            if kind.is_atomic() {
                let atomic = AtomicHeader::from_words(wqe.header.0);
                (key, address) = (atomic.rkey.get(), atomic.address.get());
                lane.ring.set_operands(atomic.operand.get(), atomic.compare.get());
            }
            self.sq.fetches += u8::from(at.offset == 0);
            immediate = Fragment::stating_depth(self.sq.max_fetches, self.sq.fetches);
            lane.ring.expect_answers();
        }
        let tag = self.sq.tag_for(header.control, bytes).with_first(at.offset == 0).with_last(last);
        let fragment =
            Fragment { tag, route: at.route, immediate, key: Key(key), address, remaining };
        self.sq.detours = detours_left;
        self.emit(lane, &fragment, at, Psn::packets(bytes, self.sq.mtu_shift));
        lane.announce();
        self.sq.advance(bytes, last, end);
        Ok(())
    }

    /// Sends the fragment whose payload is in place, and moves the cursor's PSN past it.
    #[inline(always)]
    pub fn emit(&mut self, lane: &mut Outbound, fragment: &Fragment, at: Cursor, packets: u32) {
        self.sq.tag = Tag::from_bits(
            self.sq.tag.into_bits() & !Tag::new().with_after_direct(true).into_bits(),
        );
        self.sq.in_flight += 1;
        self.sq.next.route = at.route.plus(packets);
        lane.ring.send(fragment, Note { sender: self.sq.sender, at });
    }

    /// Carries out a bind or an invalidation, in its turn.
    #[cold]
    fn run_local(&mut self, cx: &mut Context) -> Result<(), Stop> {
        if self.sq.in_flight != 0 {
            return Err(Stop::Wait);
        }
        let wqe =
            self.sq.wqe_at(self.sq.next.wqe.slot()).map_err(|fault| self.sq.malformed(fault))?;
        let Wqe { header, kind, flags, end, .. } = wqe;
        match kind {
            WqeType::BIND => {
                cx.common.keys_mut().bind(&BindHeader::from_words(header.0), self.number, self.pd)
            }
            WqeType::LOCAL_INV => {
                let key = Key(RdmaHeader::from_words(header.0).immediate.get());
                cx.common.keys_mut().invalidate(key, self.pd, None)
            }
            _ => {
                return Err(self
                    .sq
                    .malformed(WqeFault::Type { kind, transport: self.transport })
                    .into());
            }
        }
        .map_err(Cause::Window)?;
        self.finish_now(flags, end, cx);
        Ok(())
    }

    /// Completes the WQE at the cursor, which needs no answer.
    #[inline(always)]
    pub fn finish_now(&mut self, flags: WqeFlags, end: u32, cx: &mut Context) {
        self.sq.pass(end);
        self.finish_before(self.sq.next.wqe.index(), flags.contains(WqeFlags::SIGNALLED), cx);
    }

    #[inline(always)]
    fn finish_before(&mut self, index: u32, signalled: bool, cx: &mut Context) {
        self.sq.finished = Some(index as u16);
        if signalled {
            cx.complete(self.send_cq, self.requester_cqe(index, RequesterStatus::OK), false);
        }
    }

    #[inline(always)]
    pub fn requester_cqe(&self, index: u32, status: RequesterStatus) -> Cqe {
        let body = RequesterCqe {
            handle: self.handle.into(),
            index: (index as u16).into(),
            ..RequesterCqe::default()
        };
        Cqe { body: body.to_words(), control: CqeControl::new().with_status(status.0) }
    }

    /// Takes the answer to fragments of the current attempt.
    #[inline(always)]
    pub fn on_answer(&mut self, answer: &Answer<'_, Note>, cx: &mut Context) {
        let (tag, at) = (answer.tag, answer.note.at);
        if answer.may_be_refused()
            && let Some(refusal) = answer.refusal()
        {
            return self.on_refusal(at, refusal, cx);
        }
        if tag.kind().fetches() {
            if let Err(cause) = self.land_answer(at, answer.payload(), cx) {
                return self.fail_send(at, *cause, cx);
            }
            self.sq.fetches = self.sq.fetches.saturating_sub(tag.last().into());
        }
        self.on_accepted(tag, at, answer.count, cx);
    }

    /// The responder has taken this many fragments that are alike, the last of them from `at`.
    #[inline(always)]
    pub fn on_accepted(&mut self, tag: Tag, at: Cursor, fragments: u32, cx: &mut Context) {
        self.sq.in_flight -= fragments;
        self.sq.retries = [0; 2];
        let bytes = fragments * u32::from(tag.length());
        count(&mut cx.counters.requested, tag.kind(), bytes, fragments * u32::from(tag.last()));
        if tag.last() {
            self.finish_before(self.sq.index_after(at.wqe.index()), tag.signalled(), cx);
        }
        if self.sq.draining.is_some() {
            self.check_drained(cx);
        }
    }

    #[inline(never)]
    pub fn land_answer(
        &self,
        at: Cursor,
        fetched: Span<'_>,
        cx: &mut Context,
    ) -> Result<(), Box<Cause>> {
        if self.sq.is_watched {
            cx.common.observe(|observer| observer.landing());
        }
        let wqe = self
            .sq
            .wqe_at(at.wqe.slot())
            .map_err(|fault| Cause::Malformed { slot: at.wqe.slot(), fault })?;
        scatter::copy(Direction::Scatter, wqe.entries(), at.offset, fetched, self.pd, &mut cx.keys)
            .map_err(|fault| Box::new(list_cause(at.wqe.slot(), fault)))
    }
}
