//! Short ways through the engine for the commonest requests: whole messages in one piece.
//!
//! Each function does exactly what the requester or the responder would, or declines having
//! changed nothing. None can fail a request, so every rule about failure lives with those two.

use super::context::Context;
use super::key_cache::KeyCache;
use super::keys::Claim;
use super::lanes::{Lanes, Outbound};
use super::qp::Qp;
use super::requester::{Cursor, Requester};
use super::responder::Source;
use super::wqe::PlainWqe;
use crate::control::{Access, Key, Transport};
use crate::link::{Fragment, MAX_FRAGMENT_BYTES, SLOT_PAYLOAD, ServingRing, Tag};
use bnxt_re_hw::{Psn, RdmaHeader, ReceiveFlags, WqeType};

/// Fragments served before they are acknowledged. Each 512 bytes counts as one more.
pub const BATCH: u32 = 64;

/// What a fragment counts for in a batch.
#[inline(always)]
pub fn weight(tag: Tag) -> u32 {
    1 + u32::from(tag.length()) / 512
}

impl Requester {
    /// The WQE at the cursor, if it may be sent now, has not been begun and is plain.
    #[inline(always)]
    fn plain_wqe(&self) -> Option<PlainWqe<'_>> {
        if !self.open || self.next.offset != 0 {
            return None;
        }
        PlainWqe::read(&self.ring, self.variable, self.next.slot, self.end)
    }
}

impl Qp {
    /// Sends an inline message that fits a slot.
    #[inline(always)]
    pub fn send_short(&mut self, lanes: &mut Lanes) -> Option<()> {
        let wqe = self.sq.plain_wqe()?;
        let (header, end) = (RdmaHeader::from_words(wqe.header.0), wqe.end);
        let (kind, length) = (header.control.kind, header.length.get());
        let travels = kind.is_send() || kind.is_write() && self.sq.grants.is_empty();
        if !travels || length > SLOT_PAYLOAD || wqe.inline(length).is_none() {
            return None;
        }
        let lane = self.connected_lane(lanes)?;
        lane.ring.reserve(length)?;
        lane.ring.set_words(0, wqe.data_slot(0));
        if length > SLOT_PAYLOAD / 2 {
            lane.ring.set_words(1, wqe.data_slot(1));
        }
        self.send_whole(lane, header, end, 1);
        Some(())
    }

    /// Carries out a plain WQE on a peer's shared region, or sends it in one fragment.
    #[inline(never)]
    pub fn send_plain(&mut self, lanes: &mut Lanes, cx: &mut Context) -> Option<()> {
        let wqe = self.sq.plain_wqe()?;
        let (header, end, length) = (RdmaHeader::from_words(wqe.header.0), wqe.end, wqe.header.length());
        let kind = header.control.kind;
        let local = match wqe.entry() {
            None if kind.fetches() => return None,
            None => wqe.inline(length)?,
            Some(sge) => {
                let needed = if kind.fetches() { Access::LOCAL_WRITE } else { Access::empty() };
                cx.keys.find(Claim::of(sge, self.pd, needed))?.get(0, length as usize)?
            }
        };
        let lane = self.connected_lane(lanes)?;
        if !kind.is_send() && !self.sq.grants.is_empty() {
            self.run_direct(wqe.header, local, lane)?;
            self.finish_direct(header.control, end, length, cx);
        } else if (kind.is_send() || kind.is_write()) && length <= MAX_FRAGMENT_BYTES {
            lane.ring.reserve(length)?.copy_from(local);
            self.send_whole(lane, header, end, Psn::packets(length, self.sq.mtu_shift));
        } else {
            return None;
        }
        Some(())
    }

    #[inline(always)]
    fn connected_lane<'a>(&self, lanes: &'a mut Lanes) -> Option<&'a mut Outbound> {
        lanes.outbound.get_mut(self.sq.lane.filter(|_| self.transport == Transport::Rc)? as usize)
    }

    #[inline(always)]
    fn send_whole(&mut self, lane: &mut Outbound, header: RdmaHeader, end: u32, packets: u32) {
        let (at, length) = (Cursor { offset: 0, ..self.sq.next }, header.length.get());
        let fragment = Fragment {
            tag: self.sq.tag_for(header.control, length).with_first(true).with_last(true),
            route: at.route,
            immediate: header.immediate.get(),
            key: Key(header.rkey.get()),
            address: header.address.get(),
            remaining: length,
        };
        self.emit(lane, &fragment, at, packets);
        self.sq.pass(end);
    }

    /// Takes a run of whole SENDs into receives of one entry, acknowledges them and completes
    /// them. It says whether there was any.
    #[inline(always)]
    pub fn receive_plain(&mut self, ring: &mut ServingRing, cx: &mut Context) -> bool {
        let Source::Own(reader) = &mut self.rq.source else { return false };
        if !self.rq.settled || self.rq.within.is_some() {
            return false;
        }
        let plain = Tag::new().with_first(true).with_last(true).with_mtu(self.rq.mtu as u8);
        let free = Tag::new().with_length(u16::MAX).with_kind(WqeType::SEND_WITH_IMM).with_signalled(true);
        let (keys, served): (&KeyCache, _) = (&cx.keys, &mut cx.counters.served);
        let (handle, pd, mtu_shift, expected) = (self.handle, self.pd, self.rq.mtu.shift(), &mut self.rq.expected);
        let received = cx.cqs.with(self.recv_cq.0, #[inline(always)] |cq| {
            let mut batch = cq.batch();
            let mut budget = batch.room().min(BATCH) as i32;
            while budget > 0
                && let Some((fragment, Some(payload))) = ring.peek()
                && let (tag, length) = (fragment.tag, fragment.remaining)
                && tag.into_bits() & !free.into_bits() == plain.into_bits()
                && (fragment.route, length) == (*expected, tag.length().into())
                && let Some((receive, sge)) = reader.peek_single()
                && let Some(memory) = keys.find(Claim::of(sge, pd, Access::LOCAL_WRITE))
                && let Some(memory) = memory.get(0, payload.len())
            {
                memory.copy_from(payload);
                reader.advance();
                ring.accept();
                let flags = ReceiveFlags::new().with_immediate(tag.kind() == WqeType::SEND_WITH_IMM);
                batch.push(super::responder::received(handle, receive, flags, length, fragment.immediate));
                *expected = fragment.route.plus(Psn::packets(length, mtu_shift));
                served.bytes += u64::from(length);
                budget -= weight(tag) as i32;
            }
            let count = batch.len();
            if count != 0 {
                served.sends += u64::from(count);
                ring.acknowledge();
                batch.reveal();
            }
            count != 0
        });
        received == Some(true)
    }
}
