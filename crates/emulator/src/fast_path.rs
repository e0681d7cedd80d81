//! Short ways through the engine for the commonest requests: whole messages in one piece.
//!
//! Each function does exactly what the requester or the responder would, or declines having
//! changed nothing. So every rule about failure lives with those two.

use crate::context::{self, Context};
use crate::cq::CqWriter;
use crate::key_cache::KeyCache;
use crate::keys::Claim;
use crate::links::{Links, Outbound};
use crate::placed::Placements;
use crate::qp::Qp;
use crate::receives::ReceiveReader;
use crate::requester::Cursor;
use crate::responder::{Source, received};
use crate::transport::shm::{Fragment, MAX_FRAGMENT_BYTES, Route, SLOT_PAYLOAD, ServingRing, Tag};
use crate::wqe::{PlainWqe, ShortWqe};
use bnxt_re_backend::{Access, Key, Mtu, SrqId, Traffic};
use bnxt_re_hw::{Psn, RdmaHeader, ReceiveFlags, WqeType};

/// Fragments served before they are acknowledged, and the bytes that count as one.
pub const BATCH: u32 = 64;
const BYTES_PER_FRAGMENT: u32 = 512;
pub const BATCH_BYTES: u32 = BATCH * BYTES_PER_FRAGMENT;
const IMMEDIATE: u16 = ReceiveFlags::new().with_immediate(true).into_bits();

/// What a fragment counts for in a batch.
#[inline(always)]
pub fn weight(tag: Tag) -> u32 {
    1 + u32::from(tag.length()) / BYTES_PER_FRAGMENT
}

/// If a fragment is the expected one and a whole message of this type, the route of the next.
/// A SEND may have an immediate.
#[inline(always)]
fn whole(fragment: &Fragment, kind: WqeType, expected: Route, mtu: Mtu) -> Option<Route> {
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

impl Qp {
    /// Sends an inline message of one data slot, and gives the lane to announce it on. `fits`
    /// compares the slots that have been announced with those that it occupies.
    #[inline(always)]
    pub fn send_short<'a>(
        &mut self,
        links: &'a mut Links,
        fits: impl Fn(u32, u32) -> bool,
    ) -> Option<&'a mut Outbound> {
        let (at, stride) = (self.sq.next, self.sq.short_stride);
        if !self.sq.fast_path
            || at.offset != 0
            || !fits(self.sq.tail.wrapping_sub(at.wqe.slot()), stride)
        {
            return None;
        }
        let wqe = ShortWqe::read(&self.sq.ring, at.wqe.slot())?;
        if !wqe.header.control.kind.is_send() && !self.sq.direct_mappings.is_empty() {
            return None;
        }
        let link = links.outbound.get_mut(self.sq.link? as usize)?;
        link.ring.reserve(wqe.header.length.get())?;
        link.ring.set_words(wqe.data());
        self.send_whole(link, wqe.header, at.wqe.slot() + stride, 1);
        Some(link)
    }

    /// Carries out a plain WQE on a peer's shared region, or sends it in one fragment.
    #[inline(always)]
    pub fn send_plain(&mut self, links: &mut Links, cx: &mut Context) -> Option<()> {
        if !self.sq.fast_path || self.sq.next.offset != 0 {
            return None;
        }
        macro_rules! by_type {
            ($($kind:ident),*) => {
                match PlainWqe::kind_at(&self.sq.ring, self.sq.next.wqe.slot())? {
                    $(WqeType::$kind => self.send_plain_as::<{ WqeType::$kind.0 }>(links, cx),)*
                    _ => None,
                }
            };
        }
        by_type!(
            SEND,
            SEND_WITH_IMM,
            RDMA_WRITE,
            RDMA_WRITE_WITH_IMM,
            RDMA_READ,
            CMP_AND_SWP,
            FETCH_AND_ADD
        )
    }

    /// Each type of request gets a copy of this, with only its own branches.
    #[inline(never)]
    fn send_plain_as<const KIND: u8>(&mut self, links: &mut Links, cx: &mut Context) -> Option<()> {
        let (kind, slot) = (WqeType(KIND), self.sq.next.wqe.slot());
        let wqe = PlainWqe::read(&self.sq.ring, kind, self.sq.variable, slot, self.sq.tail)?;
        let (header, end, length) =
            (RdmaHeader::from_words(wqe.header.0), wqe.end, wqe.header.length());
        let local = match wqe.entry() {
            None if kind.fetches() => return None,
            None => wqe.inline(length)?,
            Some(sge) => cx.keys.local(sge, self.pd, kind)?.get(0, length as usize)?,
        };
        let link = links.outbound.get_mut(self.sq.link? as usize)?;
        if !kind.is_send() && !self.sq.direct_mappings.is_empty() {
            match self.run_direct(wqe.header, local, link)? {
                Ok(()) => self.finish_direct(header.control, end, length, cx),
                Err(_) => self.fail_direct(wqe.entry()?, cx),
            }
        } else if (kind.is_send() || kind.is_write()) && length <= MAX_FRAGMENT_BYTES {
            link.ring.reserve(length)?.try_copy_from(local).ok()?;
            self.send_whole(link, header, end, Psn::packets(length, self.sq.mtu_shift));
            link.announce();
        } else {
            return None;
        }
        Some(())
    }

    #[inline(always)]
    fn send_whole(&mut self, link: &mut Outbound, header: RdmaHeader, end: u32, packets: u32) {
        let (at, length) = (Cursor { offset: 0, ..self.sq.next }, header.length.get());
        let fragment = Fragment {
            tag: self.sq.tag_for(header.control, length).with_first(true).with_last(true),
            route: at.route,
            immediate: header.immediate.get(),
            key: Key(header.rkey.get()),
            address: header.address.get(),
            remaining: length,
        };
        self.sq.pass(end);
        self.emit(link, &fragment, at, packets);
    }

    /// Takes a run of whole WRITEs to ordinary memory and acknowledges them, if there is one.
    #[inline(never)]
    pub fn write_plain(&mut self, ring: &mut ServingRing, cx: &mut Context) -> bool {
        if !self.rq.awaits_message() || !self.rq.access.contains(Access::REMOTE_WRITE) {
            return false;
        }
        let (mut count, mut bytes) = (0, 0);
        ring.accept_while(
            BATCH,
            #[inline(always)]
            |fragment, payload| {
                let after = whole(&fragment, WqeType::RDMA_WRITE, self.rq.expected, self.rq.mtu)?;
                let Fragment { key, address, remaining, .. } = fragment;
                let claim = Claim {
                    key,
                    pd: self.pd,
                    needed: Access::REMOTE_WRITE,
                    address,
                    length: remaining.into(),
                };
                let region = cx.keys.cached(key).filter(|region| !region.memory.is_shared())?;
                if bytes >= BATCH_BYTES {
                    return None;
                }
                region.check(claim).ok()?.land_from(payload).ok()?;
                (self.rq.expected, count, bytes) = (after, count + 1, bytes + remaining);
                Some(())
            },
        );
        if count != 0 {
            context::count(&mut cx.counters.served, WqeType::RDMA_WRITE, bytes, count);
            ring.acknowledge();
        }
        count != 0
    }

    /// Takes a run of whole SENDs into receives of one entry, acknowledges them and completes
    /// them. It says whether there was any.
    #[inline(always)]
    pub fn receive_plain(&mut self, ring: &mut ServingRing, max: u32, cx: &mut Context) -> bool {
        if !self.rq.awaits_message() {
            return false;
        }
        let (handle, mtu, expected) = (self.handle, self.rq.mtu, &mut self.rq.expected);
        let (keys, served) = (&cx.keys, &mut cx.counters.served);
        let run = SendRun { ring, max, handle, mtu, expected, keys, served };
        let (cq, cqs) = (self.recv_cq.0, &mut cx.cqs);
        let received = match &mut self.rq.source {
            Source::Own(reader) => cqs.with(
                cq,
                #[inline(always)]
                |cq| run.receive(reader, false, cq),
            ),
            Source::Shared(srq) => run.receive_shared(&mut cx.srqs, *srq, cqs, cq),
        };
        received == Some(true)
    }
}

/// A QP's next SENDs, and all that taking them needs but the two queues.
struct SendRun<'a> {
    ring: &'a mut ServingRing,
    max: u32,
    handle: u64,
    mtu: Mtu,
    expected: &'a mut Route,
    keys: &'a KeyCache,
    served: &'a mut Traffic,
}

impl SendRun<'_> {
    /// Declines while the SRQ has a limit, whose event comes between two receives.
    #[inline(never)]
    fn receive_shared(
        self,
        srqs: &mut Placements<ReceiveReader>,
        srq: SrqId,
        cqs: &mut Placements<CqWriter>,
        cq: u32,
    ) -> Option<bool> {
        srqs.with(srq.0, |reader| match reader.limit {
            0 => cqs.with(cq, |cq| self.receive(reader, true, cq)),
            _ => None,
        })?
    }

    #[inline(always)]
    fn receive(self, reader: &mut ReceiveReader, is_shared: bool, cq: &mut CqWriter) -> bool {
        let Self { ring, max, handle, mtu, expected, keys, served } = self;
        let (pd, flags) = (reader.pd, ReceiveFlags::new().with_shared(is_shared).into_bits());
        let (mut receives, mut cqes, mut bytes) = (reader.run(), cq.batch(max), 0);
        ring.accept_while(
            cqes.room(),
            #[inline(always)]
            |fragment, payload| {
                let (tag, length) = (fragment.tag, payload.len() as u32);
                let after = whole(&fragment, WqeType::SEND, *expected, mtu)?;
                if bytes >= BATCH_BYTES {
                    return None;
                }
                let (receive, sge) = receives.peek_single()?;
                keys.find(Claim::of(sge, pd, Access::LOCAL_WRITE))?
                    .get(0, payload.len())?
                    .try_copy_from(payload)
                    .ok()?;
                receives.advance();
                let flags =
                    ReceiveFlags::from_bits(flags | (IMMEDIATE * u16::from(tag.kind().0 & 1)));
                cqes.push(received(handle, receive, flags, length, fragment.immediate));
                *expected = after;
                bytes += length;
                Some(())
            },
        );
        let count = cqes.len();
        if count != 0 {
            context::count(served, WqeType::SEND, bytes, count);
            ring.acknowledge();
            cqes.reveal();
            reader.skip(count);
        }
        count != 0
    }
}
