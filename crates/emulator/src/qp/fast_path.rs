//! The fast path: whole messages that fit one fragment, with at most one SGE.
//!
//! Each function does exactly what the general path would, or declines having changed nothing. So
//! every rule about failure is in the requester and the responder alone.

use super::context::count_traffic;
use super::responder::{ReceiveSource, receive_cqe};
use super::{Context, Placements, Qp, ReceiveReader};
use crate::common::Common;
use crate::cq::CqWriter;
use crate::hooks::QpView;
use crate::links::{Inbound, Links, Outbound, SendCursor};
use crate::memory::{Claim, KeyCache};
use crate::transport::shm::{
    Fragment, MAX_FRAGMENT_BYTES, ResponderRing, Route, SLOT_PAYLOAD, Tag,
};
use crate::wqe::RawWqe;
use bnxt_re_backend::{Access, CqId, Key, Mtu, SrqId, Traffic, Transport};
use bnxt_re_hw::{
    HEADER_SLOTS, Psn, RdmaHeader, ReceiveFlags, SLOT_BYTES, SendHeader, WqeFlags, WqeType,
};
use bnxt_re_os::{Span, valgrind};
use slab::Slab;

/// The total [`batch_cost`] of the fragments that one ACK may cover.
pub const BATCH: u32 = 64;
const BYTES_PER_FRAGMENT: u32 = 512;
pub const BATCH_BYTES: u32 = BATCH * BYTES_PER_FRAGMENT;
const IMMEDIATE: u16 = ReceiveFlags::new().with_immediate(true).into_bits();

/// One for the fragment, and one more for each 512 bytes of payload.
#[inline]
pub fn batch_cost(tag: Tag) -> u32 {
    1 + u32::from(tag.length()) / BYTES_PER_FRAGMENT
}

/// If a fragment is the expected one and a whole message with this opcode, gives the route of the
/// next. A SEND may have an immediate.
#[inline(always)]
fn whole_message(fragment: &Fragment, kind: WqeType, expected: Route, mtu: Mtu) -> Option<Route> {
    let plain = Tag::new().with_kind(kind).with_first(true).with_last(true).with_mtu(mtu as u8);
    let free_kind = if kind.is_send() { WqeType::SEND_WITH_IMM } else { WqeType(0) };
    let free = Tag::new().with_length(u16::MAX).with_kind(free_kind).with_signalled(true);
    let length = fragment.remaining;
    if fragment.tag.into_bits() & !free.into_bits() != plain.into_bits()
        || fragment.route != expected
        || length != fragment.tag.length().into()
    {
        return None;
    }
    Some(expected.plus(if length <= SLOT_PAYLOAD { 1 } else { Psn::packets(length, mtu.shift()) }))
}

/// The first word of a WQE: its opcode, flags and size in slots.
const fn control(kind: u8, flags: WqeFlags, slots: u32) -> u32 {
    u32::from_le_bytes([kind, flags.bits(), slots as u8, 0])
}

/// A fenced request waits for those before it, which only the general path does.
const FENCES: WqeFlags = WqeFlags::FENCE.union(WqeFlags::READ_FENCE);
/// The opcode bits that tell a SEND from a WRITE, and whether either has an immediate.
const SEND_OR_WRITE: u8 = WqeType::SEND_WITH_IMM.0 | WqeType::RDMA_WRITE.0;
/// The bits of the control word that every request of the fast path is matched on.
const ANY_SIZE: u32 = control(!SEND_OR_WRITE, FENCES, 0);
/// The same, with the inline flag and the size.
const ONE_SIZE: u32 = control(!SEND_OR_WRITE, FENCES.union(WqeFlags::INLINE), 0xff);
const ONE_INLINE_SLOT: u32 = control(0, WqeFlags::INLINE, HEADER_SLOTS + 1);

impl Qp {
    /// Takes a send doorbell, and says whether every announced WQE has been sent. If not, the
    /// caller goes on to [`Self::ring_send`].
    #[inline(always)]
    pub fn ring_send_fast(&mut self, index: u32, links: &mut Links, cx: &mut Context) -> bool {
        self.sq.announce(index).is_ok()
            && self.sq.sends_at_doorbell
            && !self.may_write_cross_memory(links)
            && (self.send_one_inline_slot(links).is_some()
                || self.sq.next.wqe.slot() != self.sq.tail
                    && self.send_whole_message(links, cx).is_some()
                    && self.sq.next.wqe.slot() == self.sq.tail)
    }

    /// The commonest doorbell announces one WQE, with one slot of inline data. That gets a copy of
    /// the fast path which needs no call.
    #[inline(always)]
    fn send_one_inline_slot(&mut self, links: &mut Links) -> Option<()> {
        let (slot, tail) = (self.sq.next.wqe.slot(), self.sq.tail);
        if tail.wrapping_sub(slot) != self.sq.one_slot_stride {
            return None;
        }
        let raw = RawWqe::copy_contiguous(&self.sq.ring, slot)?;
        let wqe = raw.matching(ONE_SIZE, ONE_INLINE_SLOT)?.parse(false, tail).ok()?;
        if wqe.header.length() > SLOT_BYTES {
            return None;
        }
        let link = self.link_for_whole(wqe.kind, links)?;
        link.ring.reserve(wqe.header.length())?;
        link.ring.set_words(wqe.only_slot()?);
        self.emit_whole(link, wqe.header, tail, 1);
        Some(())
    }

    /// Carries out the WQE at the cursor through a direct mapping, or sends it as one fragment.
    #[inline(always)]
    pub(super) fn send_whole_message(&mut self, links: &mut Links, cx: &mut Context) -> Option<()> {
        if !self.sq.direct_mappings.is_empty() && self.send_direct(links, cx).is_some() {
            return Some(());
        }
        if self.transport == Transport::Rc { self.send_any_size(links, cx) } else { None }
    }

    #[inline(never)]
    fn send_any_size(&mut self, links: &mut Links, cx: &mut Context) -> Option<()> {
        let raw = RawWqe::copy_contiguous(&self.sq.ring, self.sq.next.wqe.slot())?;
        let wqe = raw.matching(ANY_SIZE, 0)?.parse(self.sq.variable, self.sq.tail).ok()?;
        let (link, length) = (self.link_for_whole(wqe.kind, links)?, wqe.header.length());
        let local =
            self.local_bytes(&wqe, &mut cx.keys).filter(|_| length <= MAX_FRAGMENT_BYTES)?;
        link.ring.reserve(length)?.try_copy_from(local).ok()?;
        self.emit_whole(link, wqe.header, wqe.end, Psn::packets(length, self.sq.mtu_shift));
        Some(())
    }

    /// The link, unless the WQE has been begun or is a WRITE that may have to wait for a direct
    /// mapping. The general path decides that.
    #[inline(always)]
    fn link_for_whole<'a>(&self, kind: WqeType, links: &'a mut Links) -> Option<&'a mut Outbound> {
        if self.sq.next.offset != 0 || !kind.is_send() && !self.sq.direct_mappings.is_empty() {
            return None;
        }
        links.get(self.sq.link)
    }

    /// Sends the reserved fragment as the whole of the WQE at the cursor, which ends at slot `end`.
    #[inline(always)]
    fn emit_whole(&mut self, link: &mut Outbound, header: SendHeader, end: u32, packets: u32) {
        let (header, at) = (RdmaHeader::from_words(header.0), self.sq.next);
        let length = header.length.get();
        let fragment = Fragment {
            tag: self.sq.tag_for(header.control, length).with_first(true).with_last(true),
            route: at.route,
            immediate: header.immediate.get(),
            key: Key(header.rkey.get()),
            address: header.address.get(),
            remaining: length,
        };
        self.sq.pass(end);
        self.emit(link, &fragment, SendCursor { offset: 0, ..at }, packets);
        link.notify_responder();
    }

    /// Serves and acknowledges a run of whole SENDs or WRITEs at the head of a link, and says whether
    /// there was one. It checks each route, so it declines fragments that are for another QP.
    #[inline(always)]
    pub fn serve_fast(
        &mut self,
        link: &mut Inbound,
        outbound: &Slab<Outbound>,
        was_idle: bool,
        cx: &mut Context,
    ) -> bool {
        let (tag, next) = (link.ring.hint().0, self.sq.next.route);
        let is_send = tag.kind().is_send();
        let has_sent = is_send && std::mem::replace(&mut self.rq.route_sent, next) != next;
        if !has_sent {
            link.batching.delay(&link.ring, tag);
        }
        // A QP that has sent, and then waited for this message, will probably reply. So the slot
        // for the reply is prefetched, and no time is spent on looking for a second message.
        let reply_link = self.sq.link.filter(|_| has_sent && was_idle);
        let reply_link = reply_link.and_then(|link| outbound.get(link as usize));
        reply_link.inspect(|link| link.ring.prefetch_next_slot());
        let max = if reply_link.is_some() { 1 } else { BATCH };
        match () {
            () if !self.rq.awaits_message() => false,
            () if cx.is_hooked => self.serve_run_hooked(&mut link.ring, is_send, max, cx),
            () if is_send => self.receive_run::<false>(&mut link.ring, max, cx),
            () => tag.kind().is_write() && self.write_run::<false>(&mut link.ring, cx),
        }
    }

    /// Faults end in NAKs, and memcheck must be told of each copy. Both need the general path.
    #[cold]
    fn serve_run_hooked(
        &mut self,
        ring: &mut ResponderRing,
        is_send: bool,
        max: u32,
        cx: &mut Context,
    ) -> bool {
        !(cx.common.is_injecting() || valgrind::is_memcheck())
            && match is_send {
                true => self.receive_run::<true>(ring, max, cx),
                false => self.write_run::<true>(ring, cx),
            }
    }

    /// Takes whole WRITEs to ordinary memory.
    #[inline(never)]
    fn write_run<const HOOKED: bool>(
        &mut self,
        ring: &mut ResponderRing,
        cx: &mut Context,
    ) -> bool {
        const WRITE: WqeType = WqeType::RDMA_WRITE;
        let Self { number, nth, transport, state, ref attributes, ref mut rq, .. } = *self;
        let view = QpView { number, nth, transport, state, attributes };
        let (hook_caller, access) = (HookCaller::<HOOKED>(&cx.common, &view), rq.access);
        let (mut messages, mut bytes) = (0, 0);
        ring.accept_while(
            BATCH,
            #[inline(always)]
            |fragment, payload| {
                let after = whole_message(&fragment, WRITE, rq.expected, rq.mtu)?;
                let Fragment { key, address, remaining, .. } = fragment;
                let claim = access.claim(WRITE, (key, address), remaining).ok()?;
                // The general path offers a direct mapping of a shared region.
                let region = cx.keys.cached(key).filter(|region| !region.memory.is_shared())?;
                let target = region.check(claim).ok().filter(|_| bytes < BATCH_BYTES)?;
                hook_caller.around(
                    &fragment,
                    payload,
                    #[inline(always)]
                    || target.copy_ordered_from(payload).ok(),
                )?;
                (rq.expected, messages, bytes) = (after, messages + 1, bytes + remaining);
                Some(())
            },
        );
        if messages != 0 {
            count_traffic(&mut cx.counters.served, WRITE, bytes, messages);
            ring.acknowledge();
        }
        messages != 0
    }

    /// Takes whole SENDs into receives of one SGE, and completes those.
    #[inline(always)]
    fn receive_run<const HOOKED: bool>(
        &mut self,
        ring: &mut ResponderRing,
        max: u32,
        cx: &mut Context,
    ) -> bool {
        let Self { number, nth, transport, state, ref attributes, handle, recv_cq: cq, .. } = *self;
        let view = QpView { number, nth, transport, state, attributes };
        let (hook_caller, mtu) = (HookCaller::<HOOKED>(&cx.common, &view), self.rq.mtu);
        let (expected, keys, served) = (&mut self.rq.expected, &cx.keys, &mut cx.counters.served);
        let run = SendRun { ring, max, handle, cq, mtu, expected, keys, served, hook_caller };
        let received = match &mut self.rq.source {
            ReceiveSource::Own(reader) => cx.cqs.with(
                cq.0,
                #[inline(always)]
                |writer| run.receive(reader, false, writer),
            ),
            ReceiveSource::Shared(srq) => run.receive_shared(&mut cx.srqs, *srq, &mut cx.cqs),
        };
        received == Some(true)
    }
}

/// Calls the hooks in the copy of the fast path that has them, and is nothing in the other.
#[derive(Clone, Copy)]
struct HookCaller<'a, const HOOKED: bool>(&'a Common, &'a QpView<'a>);

impl<const HOOKED: bool> HookCaller<'_, HOOKED> {
    #[inline(always)]
    fn around(
        self,
        fragment: &Fragment,
        payload: Span<'_>,
        copy: impl FnOnce() -> Option<()>,
    ) -> Option<()> {
        if HOOKED {
            self.0.observe(|hooks| hooks.arriving(self.1, fragment));
        }
        copy().inspect(|()| {
            if HOOKED {
                self.0.observe(|hooks| hooks.answered(self.1, fragment, payload, None));
            }
        })
    }
}

/// The state for receiving a run of SENDs, apart from the receive queue and the CQ.
struct SendRun<'a, const HOOKED: bool> {
    ring: &'a mut ResponderRing,
    max: u32,
    handle: u64,
    cq: CqId,
    mtu: Mtu,
    expected: &'a mut Route,
    keys: &'a KeyCache,
    served: &'a mut Traffic,
    hook_caller: HookCaller<'a, HOOKED>,
}

impl<const HOOKED: bool> SendRun<'_, HOOKED> {
    /// Declines while the SRQ has a limit, whose event comes between two receives.
    #[inline(never)]
    fn receive_shared(
        self,
        srqs: &mut Placements<ReceiveReader>,
        srq: SrqId,
        cqs: &mut Placements<CqWriter>,
    ) -> Option<bool> {
        srqs.with(srq.0, |reader| match reader.limit {
            0 => cqs.with(self.cq.0, |writer| self.receive(reader, true, writer)),
            _ => None,
        })?
    }

    #[inline(always)]
    fn receive(self, reader: &mut ReceiveReader, is_shared: bool, writer: &mut CqWriter) -> bool {
        let Self { ring, max, handle, cq, mtu, expected, keys, served, hook_caller } = self;
        let (pd, flags) = (reader.pd, ReceiveFlags::new().with_shared(is_shared).into_bits());
        let (mut receives, mut cqes, mut bytes) = (reader.run(), writer.batch(max), 0);
        ring.accept_while(
            cqes.room(),
            #[inline(always)]
            |fragment, payload| {
                let (tag, length) = (fragment.tag, payload.len() as u32);
                let after = whole_message(&fragment, WqeType::SEND, *expected, mtu)?;
                if bytes >= BATCH_BYTES {
                    return None;
                }
                let (receive, sge) = receives.peek_single()?;
                let buffer = keys.find(Claim::of(sge, pd, Access::LOCAL_WRITE))?;
                let target = buffer.get(0, payload.len())?;
                hook_caller.around(
                    &fragment,
                    payload,
                    #[inline(always)]
                    || target.try_copy_from(payload).ok(),
                )?;
                receives.advance();
                let flags =
                    ReceiveFlags::from_bits(flags | (IMMEDIATE * u16::from(tag.kind().0 & 1)));
                let cqe = receive_cqe(handle, receive, flags, length, fragment.immediate);
                if HOOKED {
                    hook_caller.0.observe(|hooks| hooks.completion(cq, cqe));
                }
                cqes.push(cqe);
                (*expected, bytes) = (after, bytes + length);
                Some(())
            },
        );
        let messages = cqes.len();
        if messages != 0 {
            count_traffic(served, WqeType::SEND, bytes, messages);
            ring.acknowledge();
            cqes.publish();
            reader.skip(messages);
        }
        messages != 0
    }
}
