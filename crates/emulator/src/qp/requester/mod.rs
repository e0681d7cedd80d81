//! The requester: the sending half of a QP, and its place in the send queue.

mod direct;
mod responses;
mod retries;
mod sending;

use super::Context;
use super::roce::SendWindow;
use crate::links::SendCursor;
use crate::memory::scatter::ListFault;
use crate::timers::{RequesterId, Timer};
use crate::transport::shm::{CrossMemoryOffer, MappingHandle, Tag};
use crate::wqe::{RawWqe, Wqe, WqePosition};
use bnxt_re_backend::{Cause, Error, QpAttributes, QpState, Refusal, Result, WqeFault};
use bnxt_re_hw::{HEADER_SLOTS, Psn, STATIC_SLOTS, SendGeometry, WqeControl, WqeFlags};
use bnxt_re_os::Words;
use direct::DirectMapping;
use retries::Retries;

/// Why no fragment could be sent.
pub enum Stall {
    /// It must wait for responses.
    Wait,
    /// The cause has been dealt with, and the QP is no longer sending.
    Handled,
    /// The WQE at the cursor fails, once all before it have finished.
    Fail(Box<Cause>),
}

impl From<Cause> for Stall {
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
    /// The slots that a WQE with one data slot takes in the ring.
    pub one_slot_stride: u32,
    pub next: SendCursor,
    /// One past the last WQE that succeeded, for the terminal CQE. An error CQE makes it `None`.
    pub finished: Option<u16>,
    /// Whether it may send: it is in RTS or SQD, and is waiting for no timer.
    pub open: bool,
    pub paused: bool,
    /// The id of the timer that ends an injected delay.
    pub delayed: Option<RequesterId>,
    /// In SQD: the slot at which to stop, and whether SQ_DRAINED is still to be raised.
    draining: Option<(u32, bool)>,
    /// Whether a doorbell can go straight to the fast path: this is an open RC QP that is not
    /// draining and has no hooks.
    pub sends_at_doorbell: bool,
    pub is_hooked: bool,
    /// The first WQE that the hooks have not been shown, and its PSN.
    pub shown: WqePosition,
    pub shown_psn: Psn,
    pub id: RequesterId,
    /// The fragments that await responses.
    pub in_flight: u32,
    /// The READs and atomics among them, and how many there may be.
    pub fetches: u8,
    pub max_rd_atomic: u8,
    pub retries: Retries,
    /// While the ACK timeout runs: why the peer dropped the request.
    pub unanswered: Option<Refusal>,
    /// The bits that every fragment's tag starts with.
    pub tag: Tag,
    pub mtu_shift: u8,
    /// The link to the peer. For UD, the one that it last waited for.
    pub link: Option<u32>,
    /// Replaces `link` if the QP sends RoCE packets.
    pub send_window: Option<Box<SendWindow>>,
    /// Whether it is among that link's waiters.
    pub waiting: bool,
    /// For UD: a full link for which a timer runs, and its count of responses when that began.
    pub full_link: Option<(u32, u32)>,
    pub direct_mappings: Vec<DirectMapping>,
    pub cross_memory: Vec<CrossMemoryOffer>,
    /// How many more requests that a direct mapping covers may follow others into the link.
    pub slow_path_budget: u8,
}

impl Requester {
    pub fn new(memory: &Words, geometry: SendGeometry) -> Result<Self> {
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
            one_slot_stride: if variable { HEADER_SLOTS + 1 } else { STATIC_SLOTS },
            next: SendCursor::default(),
            finished: Some(0),
            open: false,
            paused: false,
            delayed: None,
            draining: None,
            sends_at_doorbell: false,
            is_hooked: false,
            shown: WqePosition::new(),
            shown_psn: Psn::default(),
            id: RequesterId::new(),
            in_flight: 0,
            fetches: 0,
            max_rd_atomic: 1,
            retries: Retries::default(),
            unanswered: None,
            tag: Tag::new(),
            mtu_shift: 0,
            link: None,
            send_window: None,
            waiting: false,
            full_link: None,
            direct_mappings: Vec::new(),
            cross_memory: Vec::new(),
            slow_path_budget: 0,
        }
    }

    pub fn reset(&mut self) {
        *self = Self {
            id: self.id,
            is_hooked: self.is_hooked,
            ..Self::idle(self.ring.clone(), self.variable, self.indices)
        };
    }

    pub fn configure(&mut self, attributes: &QpAttributes, state: QpState) {
        let mtu = attributes.path_mtu.unwrap_or_default();
        (self.tag, self.mtu_shift) = (self.tag.with_mtu(mtu as u8), mtu.shift());
        self.max_rd_atomic = attributes.max_rd_atomic.unwrap_or(1).max(1);
        self.open =
            matches!(state, QpState::Rts | QpState::Sqd) && !self.paused && self.delayed.is_none();
        if state != QpState::Sqd {
            self.draining = None;
        }
        // Only an RC QP has a peer.
        self.sends_at_doorbell =
            self.open && self.draining.is_none() && attributes.dest_qp.is_some() && !self.is_hooked;
    }

    /// Stops sending, and takes a new id, which makes the responses still to come stale.
    pub fn discard_outstanding(&mut self, cx: &mut Context) {
        (self.open, self.sends_at_doorbell, self.waiting, self.in_flight, self.fetches) =
            Default::default();
        self.id = cx.next_id(self.id.qp());
        self.send_window.iter_mut().for_each(|send_window| send_window.clear(&mut cx.congestion));
    }

    /// Stops sending, for RESET, ERR or SQE, and drops the QP's timers and direct mappings.
    pub fn halt(&mut self, cx: &mut Context) {
        if std::mem::take(&mut self.paused) | self.full_link.take().is_some() {
            cx.timers.cancel(Timer::Retry(self.id));
        }
        self.discard_outstanding(cx);
        self.retain_mappings(|_| false);
    }

    /// Drops the direct mappings and cross-memory accesses for which `keep` is false.
    pub fn retain_mappings(&mut self, keep: impl Fn(MappingHandle) -> bool) {
        self.direct_mappings.retain(|direct_mapping| keep(direct_mapping.handle));
        self.cross_memory.retain(|cross_memory| keep(cross_memory.handle));
    }

    /// Takes a doorbell's index, unless it lies outside the ring.
    #[inline]
    pub fn announce(&mut self, index: u32) -> Result<(), WqeFault> {
        if index >= self.indices {
            return Err(WqeFault::Doorbell { index, size: self.indices });
        }
        self.tail = index * self.slots_per_index;
        Ok(())
    }

    /// Lets only the WQEs that have been begun finish.
    pub fn begin_drain(&mut self, notify: bool) {
        let begun = self.next.wqe.slot() != self.tail && (self.next.offset != 0 || self.paused);
        let resent = self.send_window.as_ref().and_then(|send_window| send_window.last_begun);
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
        RawWqe::copy(&self.ring, slot).parse(self.variable, self.tail)
    }

    /// The WQE at the cursor.
    #[inline(always)]
    pub fn next_wqe(&self) -> Result<Wqe<'_>, Cause> {
        self.wqe_at(self.next.wqe.slot()).map_err(|fault| self.malformed(fault))
    }

    #[inline]
    pub fn index_after(&self, index: u32) -> u32 {
        if index + 1 == self.indices { 0 } else { index + 1 }
    }

    /// Moves the cursor, which is at the start of a WQE, to the next one at slot `end`.
    #[inline]
    pub fn pass(&mut self, end: u32) {
        self.next.wqe =
            WqePosition::new().with_slot(end).with_index(self.index_after(self.next.wqe.index()));
    }

    /// Moves the cursor past bytes that have been sent, of the WQE that ends at slot `end`.
    #[inline]
    fn advance(&mut self, bytes: u32, last: bool, end: u32) {
        if last {
            self.next.offset = 0;
            self.pass(end);
        } else {
            self.next.offset += bytes;
        }
    }

    /// Whether nothing before the WQE at the cursor awaits a response. Its own packets may never
    /// get one, since only a message's last packet is sure to ask for an ACK.
    fn is_oldest(&self) -> bool {
        let oldest = self.send_window.as_ref().and_then(|send_window| send_window.oldest());
        self.in_flight == 0 || oldest.is_some_and(|sent| sent.at.wqe.slot() == self.next.wqe.slot())
    }

    /// Stalls until every fragment that has been sent has had its response.
    pub fn await_responses(&self) -> Result<(), Stall> {
        if self.in_flight == 0 { Ok(()) } else { Err(Stall::Wait) }
    }

    #[inline]
    pub fn has_work(&self) -> bool {
        self.open && self.next.wqe.slot() != self.draining.map_or(self.tail, |(end, _)| end)
    }

    /// The tag of a fragment of `bytes`, without its first and last bits.
    #[inline]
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

/// The cause for a fault in the SGEs of the WQE at `slot`.
#[cold]
pub fn list_cause(slot: u32, fault: ListFault) -> Cause {
    match fault {
        ListFault::Key(refusal) => Cause::LocalKey(*refusal),
        ListFault::Short(missing) => {
            Cause::Malformed { slot, fault: WqeFault::ShortData { missing } }
        }
    }
}
