//! One-sided requests on a peer's shared region, which the requester carries out itself.
//!
//! The responder offers a grant once it has served such a request through the lane. The
//! requester then runs the responder's own key check on what the grant says. Whatever does not
//! pass goes through the lane, so that it is the responder who refuses it.

use crate::context::{Context, count};
use crate::keys::{Claim, Region};
use crate::links::{Inbound, Links, Outbound};
use crate::qp::Qp;
use crate::requester::Requester;
use crate::responder::{atomic, right_for};
use crate::revocation::PeerMapping;
use crate::transport::shm::{Fragment, MappingIssuer, MappingOffer, Message, Ticket};
use bnxt_re_backend::{Access, Cause, Key, PdId};
use bnxt_re_hw::{
    AtomicHeader, MAX_MESSAGE, MAX_SGE, Psn, RdmaHeader, SLOT_BYTES, SendHeader, Sge, WqeControl,
    WqeType,
};
use bnxt_re_os::{Barrier, Fault, Guard, Rseq, SharedMemory, Span};
use std::fs::File;
use std::os::fd::AsFd;
use std::sync::Arc;
use std::sync::atomic::{Ordering::SeqCst, fence};

/// Requests that may follow others into the lane, after one that went directly, before the
/// lane is drained for the next.
const DETOURS: u8 = 64;

/// A grant that a requester holds.
pub struct DirectMapping {
    pub ticket: Ticket,
    region: Region,
    barrier: Barrier,
    rseq: Rseq,
}

/// A grant that a responder has given.
pub struct Issued {
    pub ticket: Ticket,
    /// The responder's slot.
    pub qp: u32,
    /// The count of packets that the responder's PSN includes.
    packets_seen: u32,
    /// None for an inlet.
    mapping: Option<Arc<PeerMapping>>,
}

impl Issued {
    pub fn is_cross_memory(&self) -> bool {
        self.mapping.is_none()
    }
}

/// The key and the address that a one-sided WQE names.
#[inline(always)]
fn target(header: SendHeader) -> (Key, u64) {
    let (rdma, word) = (RdmaHeader::from_words(header.0), AtomicHeader::from_words(header.0));
    let (key, address) = if rdma.control.kind.is_atomic() {
        (word.rkey, word.address)
    } else {
        (rdma.rkey, rdma.address)
    };
    (Key(key.get()), address.get())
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
        body.land_from(source_body).ok()?;
        Span::from(&mut value[..last.len()]).land_from(source_last).ok()?;
    }
    rseq.store(guard, last, value)
}

impl Requester {
    /// The grant that may cover a WQE.
    #[inline(always)]
    pub fn mapping_for(&self, header: SendHeader) -> Option<&DirectMapping> {
        let (kind, (key, _)) = (header.control().kind, target(header));
        let needs_no_responder = kind == WqeType::RDMA_WRITE || kind.fetches();
        self.direct_mappings
            .iter()
            .find(|direct_mapping| needs_no_responder && direct_mapping.ticket.key == key)
    }
}

impl Qp {
    /// Carries out a WQE whose own bytes are `local`, if a grant lets it. None means that it has
    /// not taken effect, and may be sent. So an atomic whose result has nowhere to go fails here.
    #[inline(always)]
    pub fn run_direct(
        &self,
        header: SendHeader,
        local: Span<'_>,
        link: &Outbound,
    ) -> Option<Result<(), Fault>> {
        let direct_mapping = self
            .sq
            .mapping_for(header)
            .filter(|_| self.sq.in_flight == 0 && local.len() <= MAX_MESSAGE as usize)?;
        let (kind, (key, address)) = (header.control().kind, target(header));
        let claim = Claim {
            key,
            pd: direct_mapping.region.pd,
            needed: right_for(kind),
            address,
            length: local.len() as u64,
        };
        let memory = direct_mapping.region.check(claim).ok()?;
        let at = address.wrapping_sub(direct_mapping.region.start);
        // The bytes that are copied whether or not the grant is still live.
        let copied = match kind {
            _ if kind.is_atomic() => 0,
            _ if kind.is_write() => memory.split_last_store().0.len(),
            _ => memory.len(),
        };
        let pass = direct_mapping.ticket.enter(
            link.ring.memory(),
            direct_mapping.barrier,
            at,
            copied as u64,
        )?;
        let mut delivered = Ok(());
        if kind.is_atomic() {
            let AtomicHeader { operand, compare, .. } = AtomicHeader::from_words(header.0);
            let word = Some(memory).filter(|_| address.is_multiple_of(8))?;
            let operation = atomic(kind, operand.get(), compare.get());
            delivered =
                local.store_word(direct_mapping.rseq.apply(pass.guard(), word, operation)?);
        } else if kind.is_write() {
            write(memory, local, direct_mapping.rseq, pass.guard())?;
        } else {
            // As on a card, a READ does not pass an earlier WRITE.
            fence(SeqCst);
            local.try_copy_from(memory).ok().filter(|()| pass.has_read_in_time())?;
        }
        pass.finish(Psn::packets(local.len() as u32, self.sq.mtu_shift));
        Some(delivered)
    }

    /// Uses a grant for a WQE that is not plain: fenced, long, or at the end of its ring.
    #[inline(never)]
    pub fn try_direct(&mut self, links: &Links, cx: &mut Context) -> Option<()> {
        let is_open = self.sq.fast_path && (self.sq.in_flight, self.sq.next.offset) == (0, 0);
        let link = links.outbound.get(self.sq.link.filter(|_| is_open)? as usize)?;
        // A grant may have been ended from another engine, which sends no message.
        self.sq.retain_mappings(|ticket| ticket.is_live(link.ring.memory()));
        let wqe = self.sq.wqe_at(self.sq.next.wqe.slot()).ok()?;
        self.sq.mapping_for(wqe.header)?;
        let (header, entry, end, length) = (wqe.header, wqe.entry(), wqe.end, wqe.header.length());
        let mut inline = [0; MAX_SGE * SLOT_BYTES as usize];
        let local = match entry {
            Some(sge) => cx.keys.local(sge, self.pd, wqe.kind)?.get(0, length as usize)?,
            None if wqe.is_inline() && !wqe.kind.fetches() => {
                let local = Span::from(inline.get_mut(..length as usize)?);
                wqe.copy_inline(0, local).ok().map(|()| local)?
            }
            None => return None,
        };
        match self.run_direct(header, local, link)? {
            Ok(()) => self.finish_direct(header.control(), end, length, cx),
            Err(_) => self.fail_direct(entry?, cx),
        }
        Some(())
    }

    #[cold]
    pub fn fail_direct(&mut self, result: Sge, cx: &mut Context) {
        let refusal = Claim::of(result, self.pd, Access::LOCAL_WRITE).unmapped();
        self.fail_send(self.sq.next, Cause::LocalKey(*refusal), cx);
    }

    #[inline(always)]
    pub fn finish_direct(&mut self, control: WqeControl, end: u32, length: u32, cx: &mut Context) {
        cx.counters.direct += 1;
        self.finish_beside_link(control, end, length, cx);
    }

    #[inline(always)]
    pub fn finish_beside_link(
        &mut self,
        control: WqeControl,
        end: u32,
        length: u32,
        cx: &mut Context,
    ) {
        self.sq.next.route = self.sq.next.route.plus(Psn::packets(length, self.sq.mtu_shift));
        self.sq.tag.set_after_direct(true);
        self.sq.detours = DETOURS;
        count(&mut cx.counters.requested, control.kind, length, 1);
        self.finish_now(control.flags, end, cx);
    }

    /// Takes up a grant that came on this QP's lane. One that cannot be mapped is left unused, and
    /// so is any where there are no restartable sequences.
    pub fn accept_mapping(
        &mut self,
        offer: MappingOffer,
        file: &File,
        link: &Outbound,
        barrier: Barrier,
    ) {
        let Some(rseq) = Rseq::get() else { return };
        let mapped = SharedMemory::attach(file).ok();
        let Some(memory) =
            mapped.and_then(|whole| whole.part(offer.offset as usize, offer.length as usize))
        else {
            return;
        };
        let MappingOffer { ticket, access, start, .. } = offer;
        self.sq.direct_mappings.retain(|direct_mapping| direct_mapping.ticket.key != ticket.key);
        if !self.sq.is_watched
            && offer.responder == self.peer()
            && ticket.is_live(link.ring.memory())
        {
            let region = Region { key: ticket.key, pd: PdId::default(), access, start, memory };
            let barrier = barrier.towards(offer.asymmetric);
            self.sq.direct_mappings.push(DirectMapping { ticket, region, barrier, rseq });
        }
    }
}

impl Inbound {
    /// After serving a one-sided fragment: offers a grant, if the region is shared.
    #[inline(never)]
    pub fn offer_mapping(&mut self, qp: &Qp, fragment: &Fragment, cx: &Context) {
        let Some(region) = cx.keys.cached(fragment.key) else { return };
        let Some(shared) = region.memory.shared() else { return };
        let known = |issued: &Issued| issued.qp == qp.slot && issued.ticket.key == region.key;
        if region.pd != qp.pd
            || cx.is_watched
            || fragment.tag.mtu() != qp.rq.mtu as u8
            || !self.issuer.has_room()
            || self.issued.iter().any(known)
        {
            return;
        }
        let mut file = None;
        let mapping = self.mappings.add(|| {
            file = Some(shared.file()?);
            let (link, process) = (self.ring.memory().clone(), self.channel.process());
            let ticket = self.issuer.issue(region.key)?;
            Some(PeerMapping { link, ticket, region: region.memory.clone(), process })
        });
        let (Some(mapping), Some(file)) = (mapping, file) else { return };
        let ticket = mapping.ticket;
        self.record(qp, ticket, Some(mapping));
        let fetching = Access::REMOTE_READ | Access::REMOTE_ATOMIC;
        let span = region.memory.span();
        let offer = MappingOffer {
            ticket,
            requester: qp.peer(),
            responder: qp.number,
            access: (region.access & qp.rq.access)
                - if qp.rq.takes_fetches { Access::empty() } else { fetching },
            start: region.start,
            length: span.len() as u64,
            offset: (span.address() - shared.address()) as u64,
            asymmetric: cx.common.barrier.is_asymmetric(),
        };
        // If the offer is lost, the requester goes on using the lane.
        let _ = self.channel.send(&Message::DirectMapping(offer), &[file.as_fd()]);
    }

    /// Notes a grant that has been issued, or an inlet if it has no mapping.
    pub fn record(&mut self, qp: &Qp, ticket: Ticket, mapping: Option<Arc<PeerMapping>>) {
        let packets_seen = self.issuer.packets(ticket);
        self.issued.push(Issued { ticket, qp: qp.slot, packets_seen, mapping });
    }

    /// Ends the grants that `ended` picks. On return, nothing touches memory through them.
    pub fn revoke(&mut self, ended: impl Fn(&Issued) -> bool) {
        let (before, mut mappings) = (self.issued.len(), Vec::new());
        for issued in self.issued.extract_if(.., |issued| ended(issued)) {
            self.issuer.revoke(issued.ticket);
            match (issued.mapping, &self.keeper) {
                (Some(mapping), _) => mappings.push(mapping),
                (None, Some(keeper)) => {
                    keeper.bar(self.ring.memory(), &self.channel, issued.ticket)
                }
                (None, None) => {}
            }
        }
        if !mappings.is_empty() {
            self.mappings.remove(&mappings, &self.channel);
        }
        if self.issued.len() != before {
            // If this is lost, the requester only keeps a mapping for longer.
            let _ = self.channel.send(&Message::Revoked, &[]);
        }
    }
}

/// Moves a QP's expected PSN past the requests that were done without it.
#[cold]
pub fn catch_up(issued: &mut [Issued], issuer: &MappingIssuer, qp: &mut Qp) {
    for issued in issued.iter_mut().filter(|issued| issued.qp == qp.slot) {
        let packets = issuer.packets(issued.ticket);
        let skipped = packets.wrapping_sub(std::mem::replace(&mut issued.packets_seen, packets));
        qp.rq.expected = qp.rq.expected.plus(skipped);
    }
}
