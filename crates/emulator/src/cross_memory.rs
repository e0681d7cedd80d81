//! Small WRITEs to ordinary memory whose owner's device is asleep, with no wake-up.
//!
//! A requester that keeps having to wake a responder for them asks for an [inlet](crate::link).
//! It uses that only while the responder sleeps, and wakes it now and then all the same, since
//! one that can stay awake is quicker. Whatever does not pass goes through the lane.

use crate::context::{Context, count};
use crate::direct::Issued;
use crate::engine::Engine;
use crate::links::{Inbound, Links, Outbound};
use crate::qp::Qp;
use crate::transport::shm::{
    CrossMemoryOffer, CrossMemoryRequest, CrossMemoryTarget, CrossMemoryWriter, Message,
};
use crate::wqe::PlainWqe;
use bnxt_re_backend::{Access, QpNum};
use bnxt_re_hw::{RdmaHeader, WqeType};

/// Wake-ups for small WRITEs after which a requester asks for an inlet.
const WAKES_PER_REQUEST: u32 = 32;
/// One WRITE in this many wakes the responder.
const WRITES_PER_WAKE: u32 = 128;
/// The most that a lane has, so that its grants have room.
const MAX_CROSS_MEMORY: usize = 128;

/// An outbound lane's dealings in inlets.
#[derive(Default)]
pub struct Asking {
    wakes: u32,
    writes: u32,
    /// Opened at the first request. It holds none if the kernel has refused.
    writer: Option<Option<CrossMemoryWriter>>,
}

impl Outbound {
    /// After waking the responder for the last fragment sent.
    pub fn consider_cross_memory(&mut self) {
        let Some(fragment) = self.ring.last_sent() else { return };
        let (tag, length) = (fragment.tag, fragment.remaining as usize);
        if tag.kind() != WqeType::RDMA_WRITE
            || !tag.first()
            || CrossMemoryWriter::last_piece(fragment.address, length).is_none()
        {
            return;
        }
        self.asking.wakes = self.asking.wakes.wrapping_add(1);
        if self.asking.wakes.is_multiple_of(WAKES_PER_REQUEST)
            && let Some(writer) =
                self.asking.writer.get_or_insert_with(|| CrossMemoryWriter::open(&self.channel))
        {
            let (responder, challenge) = (QpNum(fragment.route.to()), writer.challenge());
            let request = CrossMemoryRequest { responder, key: fragment.key, challenge };
            // If it is lost, another follows.
            let _ = self.channel.send(&Message::WantCrossMemory(request), &[]);
        }
    }

    fn cross_memory_writer(&self) -> Option<&CrossMemoryWriter> {
        self.asking.writer.as_ref()?.as_ref()
    }
}

impl Inbound {
    /// Counts the WRITEs that have come through inlets as served.
    pub fn count_cross_memory_writes(&mut self, cx: &mut Context) {
        if let Some(keeper) = &mut self.keeper {
            let (writes, bytes) = keeper.take_tally(self.ring.memory());
            count(&mut cx.counters.served, WqeType::RDMA_WRITE, bytes, writes);
        }
    }
}

impl Engine {
    /// Offers an inlet, if the QP would take any WRITE to that region from its peer.
    pub fn offer_cross_memory(&mut self, link: usize, request: CrossMemoryRequest) -> Option<()> {
        let (link, common) = (&mut self.links.inbound[link], &self.cx.common);
        let home = common.home(request.responder.0).filter(|home| home.engine == self.index)?;
        let (qp, region) = (&self.qps[home.slot], common.keys().region(request.key).ok()?.clone());
        let is_known = |issued: &Issued| issued.qp == qp.slot && issued.ticket.key == region.key;
        // A requester forgets its inlets after any silence, and asks again.
        let known = link.issued.iter().find(|issued| is_known(issued)).map(|issued| issued.ticket);
        if !qp.rq.awaits_message()
            || !(qp.rq.access & region.access).contains(Access::REMOTE_WRITE)
            || region.pd != qp.pd
            || region.memory.is_shared()
            || !region.memory.is_direct()
            || (known.is_none() && link.issued.len() >= MAX_CROSS_MEMORY)
        {
            return None;
        }
        if link.keeper.is_none() {
            link.keeper = CrossMemoryTarget::open(&link.channel, request.challenge);
        }
        let (proof, span) = (link.keeper.as_ref()?.proof(), region.memory.span());
        let issue = || link.issuer.issue(region.key).inspect(|&it| link.record(qp, it, None));
        let offer = CrossMemoryOffer {
            ticket: known.or_else(issue)?,
            requester: qp.peer(),
            responder: qp.number,
            start: region.start,
            length: span.len() as u64,
            address: span.address() as u64,
            proof,
        };
        link.channel.send(&Message::CrossMemory(offer), &[]).ok()
    }

    pub fn take_cross_memory(&mut self, index: u32, offer: CrossMemoryOffer) -> Option<()> {
        let link = &mut self.links.outbound[index as usize];
        let home =
            self.cx.common.home(offer.requester.0).filter(|home| home.engine == self.index)?;
        let qp = &mut self.qps[home.slot];
        let is_sound = qp.sq.link == Some(index)
            && offer.responder == qp.peer()
            && link.cross_memory_writer()?.accepts(offer.proof);
        qp.sq.cross_memory.retain(|held| held.ticket.key != offer.ticket.key);
        link.holders.insert(home.slot);
        is_sound.then(|| qp.sq.cross_memory.push(offer))
    }

    /// Carries out the one WQE that has been announced through an inlet, or changes nothing.
    #[cold]
    pub fn write_cross_memory(&mut self, slot: usize) -> Option<()> {
        let index = self.qps[slot].sq.link? as usize;
        if self.qps[slot].sq.in_flight != 0 && self.links.outbound[index].ring.refresh() {
            self.collect(index);
        }
        self.qps[slot].write_cross_memory(self.links.outbound.get_mut(index)?, &mut self.cx)
    }
}

impl Qp {
    /// Whether it has an inlet, to a responder that is asleep.
    #[inline(always)]
    pub fn may_write_cross_memory(&self, links: &Links) -> bool {
        !self.sq.cross_memory.is_empty() && {
            std::hint::cold_path();
            let link = self.sq.link.and_then(|link| links.outbound.get(link as usize));
            link.is_some_and(|link| link.ring.memory().responder().is_asleep())
        }
    }

    fn write_cross_memory(&mut self, link: &mut Outbound, cx: &mut Context) -> Option<()> {
        let sq = &self.sq;
        let wqe = PlainWqe::read(
            &sq.ring,
            WqeType::RDMA_WRITE,
            sq.variable,
            sq.next.wqe.slot(),
            sq.tail,
        )?;
        let (header, end) = (RdmaHeader::from_words(wqe.header.0), wqe.end);
        let cross_memory = sq
            .cross_memory
            .iter()
            .find(|cross_memory| cross_memory.ticket.key.0 == header.rkey.get())?;
        let (at, length) =
            (header.address.get().wrapping_sub(cross_memory.start), header.length.get());
        link.asking.writes = link.asking.writes.wrapping_add(1);
        if !sq.fast_path
            || (sq.in_flight, sq.next.offset, end) != (0, 0, sq.tail)
            || at.checked_add(length.into())? > cross_memory.length
            || link.asking.writes.is_multiple_of(WRITES_PER_WAKE)
        {
            return None;
        }
        let source = match wqe.entry() {
            None => wqe.inline(length)?,
            Some(sge) => {
                cx.keys.local(sge, self.pd, WqeType::RDMA_WRITE)?.get(0, length as usize)?
            }
        };
        let address = cross_memory.address.wrapping_add(at);
        link.cross_memory_writer()?.write(
            link.ring.memory(),
            cross_memory.ticket,
            address,
            source,
        )?;
        cx.counters.inlet_writes += 1;
        self.finish_beside_link(header.control, end, length, cx);
        Some(())
    }
}
