//! One-sided requests that the requester carries out itself, on its peer's memory.
//!
//! - A *direct mapping* maps a peer's shared region. The responder offers it once it has served a
//!   request for that region.
//! - A *cross-memory write* reaches ordinary memory through `/proc/PID/mem`. It is used only for small
//!   WRITEs while the responder sleeps, where it takes under a tenth of the time of a wake-up.
//!
//! Whatever fails the access check here goes through the link, so that the responder sends the NAK.

use super::Requester;
use crate::links::{Links, Outbound};
use crate::memory::{Claim, KeyCache, QpAccess, Region};
use crate::qp::context::count_traffic;
use crate::qp::{Context, Qp};
use crate::transport::shm::{CrossMemoryOffer, MappingHandle, MappingOffer};
use crate::wqe::{RawWqe, Wqe};
use bnxt_re_backend::{Access, Cause, PdId};
use bnxt_re_hw::{AtomicHeader, MAX_MESSAGE, MAX_SGE, Psn, SLOT_BYTES, Sge, WqeFlags, WqeType};
use bnxt_re_os::{Barrier, Fault, Guard, Rseq, SharedMemory, Span};
use std::fs::File;
use std::sync::atomic::{Ordering::SeqCst, fence};

/// After a direct request, how many more may follow others into the link before the requester lets
/// the link drain, which the next direct one needs.
const SLOW_PATH_BUDGET: u8 = 64;
/// The domain of every mapped region. The responder has checked the real one.
const MAPPED: PdId = PdId(0);

/// A peer's shared region, mapped into this process.
pub struct DirectMapping {
    pub handle: MappingHandle,
    region: Region,
    barrier: Barrier,
    rseq: Rseq,
}

/// Lands a WRITE, whose last store happens only under the guard.
#[inline(always)]
fn write(target: Span<'_>, source: Span<'_>, rseq: Rseq, guard: Guard<'_>) -> Option<()> {
    let (body, last) = target.split_last_store();
    let (source_body, source_last) = source.split(body.len());
    let mut value = [0; 8];
    if last.len() == 8 {
        if !body.is_empty() {
            body.try_copy_from(source_body).ok()?;
        }
        Span::from(&mut value[..]).try_copy_from(source_last).ok()?;
    } else if last.is_empty() {
        return Some(());
    } else {
        body.copy_ordered_from(source_body).ok()?;
        Span::from(&mut value[..last.len()]).copy_ordered_from(source_last).ok()?;
    }
    rseq.store(guard, last, value)
}

impl DirectMapping {
    /// Carries out a WQE whose local bytes are `local`. `None` means that it has not taken effect,
    /// and may be sent. So an atomic whose result cannot be stored gives an error instead.
    #[inline(always)]
    fn execute(
        &self,
        wqe: &Wqe<'_>,
        local: Span<'_>,
        link: &Outbound,
        packets: u32,
    ) -> Option<Result<(), Fault>> {
        let claim =
            QpAccess::unrestricted(MAPPED).claim(wqe.kind, wqe.target(), local.len() as u32);
        let claim = claim.ok().filter(|_| local.len() <= MAX_MESSAGE as usize)?;
        let memory = self.region.check(claim).ok()?;
        // The bytes that are copied even if the mapping is revoked meanwhile.
        let copied = match wqe.kind {
            kind if kind.is_atomic() => 0,
            kind if kind.is_write() => memory.split_last_store().0.len(),
            _ => memory.len(),
        };
        let at = claim.address.wrapping_sub(self.region.start);
        let pass = self.handle.enter(link.ring.memory(), self.barrier, at, copied as u64)?;
        let mut stored = Ok(());
        if wqe.kind.is_atomic() {
            let AtomicHeader { operand, compare, .. } = AtomicHeader::from_words(wqe.header.0);
            let operation = crate::qp::responder::atomic(wqe.kind, operand.get(), compare.get());
            stored = local.store_word(self.rseq.apply(pass.guard(), memory, operation)?);
        } else if wqe.kind.is_write() {
            write(memory, local, self.rseq, pass.guard())?;
        } else {
            // As on a card, a READ does not pass an earlier WRITE.
            fence(SeqCst);
            local.try_copy_from(memory).ok().filter(|()| pass.is_still_live())?;
        }
        pass.finish(packets);
        Some(stored)
    }
}

impl Requester {
    /// The direct mapping that may cover a WQE. One with an immediate needs the responder.
    #[inline]
    pub fn mapping_for(&self, wqe: &Wqe<'_>) -> Option<&DirectMapping> {
        let (is_one_sided, key) =
            (wqe.kind == WqeType::RDMA_WRITE || wqe.kind.fetches(), wqe.target().0);
        self.direct_mappings.iter().find(|mapping| is_one_sided && mapping.handle.key == key)
    }
}

impl Qp {
    /// A WQE's local bytes, if they are in one piece and it may use them.
    #[inline(always)]
    pub(in crate::qp) fn local_bytes<'a>(
        &self,
        wqe: &Wqe<'a>,
        keys: &'a mut KeyCache,
    ) -> Option<Span<'a>> {
        match wqe.only_entry() {
            Some(sge) => keys.local(sge, self.pd, wqe.kind)?.get(0, wqe.header.length() as usize),
            None => wqe.inline().filter(|_| !wqe.kind.fetches()),
        }
    }

    /// Carries out the WQE at the cursor through a direct mapping, or changes nothing.
    #[inline(always)]
    pub(in crate::qp) fn send_direct(&mut self, links: &mut Links, cx: &mut Context) -> Option<()> {
        let link = links
            .get(self.sq.link)
            .filter(|_| (self.sq.in_flight, self.sq.next.offset) == (0, 0))?;
        let done = match RawWqe::peek_kind(&self.sq.ring, self.sq.next.wqe.slot())? {
            WqeType::RDMA_WRITE => self.send_direct_as::<{ WqeType::RDMA_WRITE.0 }>(link, cx),
            WqeType::RDMA_READ => self.send_direct_as::<{ WqeType::RDMA_READ.0 }>(link, cx),
            WqeType::CMP_AND_SWP => self.send_direct_as::<{ WqeType::CMP_AND_SWP.0 }>(link, cx),
            WqeType::FETCH_AND_ADD => self.send_direct_as::<{ WqeType::FETCH_AND_ADD.0 }>(link, cx),
            _ => return None,
        };
        if done.is_none() {
            // Another engine of the peer may have revoked the mapping, which sends no message.
            self.drop_revoked(link);
        }
        done
    }

    /// Each opcode gets a copy of this, with only its own branches.
    #[inline(never)]
    fn send_direct_as<const KIND: u8>(&mut self, link: &Outbound, cx: &mut Context) -> Option<()> {
        let raw =
            RawWqe::copy(&self.sq.ring, self.sq.next.wqe.slot()).matching(0xff, KIND.into())?;
        let wqe = raw.parse(self.sq.variable, self.sq.tail).ok()?;
        let (mapping, length) = (self.sq.mapping_for(&wqe)?, wqe.header.length());
        let mut unwrapped;
        let local = match self.local_bytes(&wqe, &mut cx.keys) {
            Some(local) => local,
            None if wqe.is_inline() && wqe.kind.is_write() => {
                std::hint::cold_path();
                unwrapped = [0; MAX_SGE * SLOT_BYTES as usize];
                let local = Span::from(unwrapped.get_mut(..length as usize)?);
                wqe.copy_inline(0, local).ok().map(|()| local)?
            }
            None => return None,
        };
        let Wqe { kind, flags, end, .. } = wqe;
        match mapping.execute(&wqe, local, link, Psn::packets(length, self.sq.mtu_shift))? {
            Ok(()) => {
                cx.counters.direct += 1;
                self.finish_direct((kind, flags, end), length, cx);
            }
            Err(_) => self.fail_direct(wqe.only_entry()?, cx),
        }
        Some(())
    }

    #[cold]
    fn fail_direct(&mut self, result: Sge, cx: &mut Context) {
        let refusal = Claim::of(result, self.pd, Access::LOCAL_WRITE).unmapped();
        self.fail_send(self.sq.next, Cause::LocalKey(*refusal), cx);
    }

    #[inline(always)]
    fn finish_direct(
        &mut self,
        (kind, flags, end): (WqeType, WqeFlags, u32),
        length: u32,
        cx: &mut Context,
    ) {
        self.sq.next.route = self.sq.next.route.plus(Psn::packets(length, self.sq.mtu_shift));
        self.sq.tag.set_after_direct(true);
        self.sq.slow_path_budget = SLOW_PATH_BUDGET;
        count_traffic(&mut cx.counters.requested, kind, length, 1);
        self.finish_now(flags, end, cx);
    }

    /// Whether it has cross-memory access to a responder that is asleep.
    #[inline]
    pub fn may_write_cross_memory(&self, links: &mut Links) -> bool {
        !self.sq.cross_memory.is_empty() && {
            std::hint::cold_path();
            links.get(self.sq.link).is_some_and(|link| link.ring.memory().responder().is_asleep())
        }
    }

    /// Carries out the only announced WQE as a cross-memory write, or changes nothing.
    #[cold]
    pub(super) fn write_cross_memory(&mut self, links: &mut Links, cx: &mut Context) -> Option<()> {
        let (sq, link) = (&self.sq, links.get(self.sq.link)?);
        let wqe =
            sq.next_wqe().ok().filter(|it| it.kind == WqeType::RDMA_WRITE && sq.has_work())?;
        let (Wqe { kind, flags, end, .. }, (key, address)) = (wqe, wqe.target());
        let access = sq.cross_memory.iter().find(|access| access.handle.key == key)?;
        let (at, length) = (address.wrapping_sub(access.start), wqe.header.length());
        if !link.takes_cross_memory_write()
            || !sq.sends_at_doorbell
            || (sq.in_flight, sq.next.offset, end) != (0, 0, sq.tail)
            || at.checked_add(length.into())? > access.length
        {
            return None;
        }
        let (source, address) =
            (self.local_bytes(&wqe, &mut cx.keys)?, access.address.wrapping_add(at));
        link.cross_memory_writer()?.write(link.ring.memory(), access.handle, address, source)?;
        cx.counters.inlet_writes += 1;
        self.finish_direct((kind, flags, end), length, cx);
        Some(())
    }

    /// Accepts a direct mapping that the peer has offered. It goes unused if it cannot be mapped,
    /// or if the machine has no restartable sequences.
    pub fn accept_mapping(
        &mut self,
        offer: MappingOffer,
        file: &File,
        link: &Outbound,
        barrier: Barrier,
    ) -> Option<()> {
        let MappingOffer { handle, access, start, offset, length, .. } = offer;
        let rseq = Rseq::get()?;
        let memory = SharedMemory::attach(file).ok()?.part(offset as usize, length as usize)?;
        self.sq.direct_mappings.retain(|mapping| mapping.handle.key != handle.key);
        let region = Region { key: handle.key, pd: MAPPED, access, start, memory };
        let barrier = barrier.towards(offer.asymmetric);
        (!self.sq.is_hooked && offer.responder == self.peer() && handle.is_live(link.ring.memory()))
            .then(|| self.sq.direct_mappings.push(DirectMapping { handle, region, barrier, rseq }))
    }

    /// Accepts cross-memory access that the peer has offered.
    pub fn accept_cross_memory(&mut self, offer: CrossMemoryOffer, link: &Outbound) {
        self.sq.cross_memory.retain(|access| access.handle.key != offer.handle.key);
        let is_proven = link.cross_memory_writer().is_some_and(|it| it.accepts(offer.proof));
        self.sq.cross_memory.extend((is_proven && offer.responder == self.peer()).then_some(offer));
    }

    /// Drops the accesses that the peer has revoked, and says whether any other is left.
    #[cold]
    pub fn drop_revoked(&mut self, link: &Outbound) -> bool {
        self.sq.retain_mappings(|handle| handle.is_live(link.ring.memory()));
        !(self.sq.direct_mappings.is_empty() && self.sq.cross_memory.is_empty())
    }
}
