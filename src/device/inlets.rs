//! Small WRITEs to ordinary memory whose owner's device is asleep, with no wake-up.
//!
//! A requester that keeps having to wake a responder for them asks for an [inlet](crate::link).
//! It uses that only while the responder sleeps, and wakes it now and then all the same, since
//! one that can stay awake is quicker. Whatever does not pass goes through the lane.

use super::context::{Context, count};
use super::direct::Issued;
use super::engine::Engine;
use super::lanes::{Inbound, Lanes, Outbound};
use super::qp::Qp;
use super::wqe::PlainWqe;
use crate::control::{Access, QpNum};
use crate::link::{InletKeeper, InletOffer, InletRequest, InletWriter, Message};
use bnxt_re_hw::{RdmaHeader, WqeType};

/// Wake-ups for small WRITEs after which a requester asks for an inlet.
const WAKES_PER_REQUEST: u32 = 32;
/// One WRITE in this many wakes the responder.
const WRITES_PER_WAKE: u32 = 128;
/// The most that a lane has, so that its grants have room.
const MAX_INLETS: usize = 128;

/// An outbound lane's dealings in inlets.
#[derive(Default)]
pub struct Asking {
    wakes: u32,
    writes: u32,
    /// Opened at the first request. It holds none if the kernel has refused.
    writer: Option<Option<InletWriter>>,
}

impl Outbound {
    /// After waking the responder for the last fragment sent.
    pub fn consider_inlet(&mut self) {
        let Some(fragment) = self.ring.last_sent() else { return };
        let (tag, length) = (fragment.tag, fragment.remaining as usize);
        if tag.kind() != WqeType::RDMA_WRITE
            || !tag.first()
            || InletWriter::last_piece(fragment.address, length).is_none()
        {
            return;
        }
        self.asking.wakes = self.asking.wakes.wrapping_add(1);
        if self.asking.wakes.is_multiple_of(WAKES_PER_REQUEST)
            && let Some(writer) =
                self.asking.writer.get_or_insert_with(|| InletWriter::open(&self.channel))
        {
            let (responder, challenge) = (QpNum(fragment.route.to()), writer.challenge());
            let request = InletRequest { responder, key: fragment.key, challenge };
            // If it is lost, another follows.
            let _ = self.channel.send(&Message::WantInlet(request), &[]);
        }
    }

    fn inlet_writer(&self) -> Option<&InletWriter> {
        self.asking.writer.as_ref()?.as_ref()
    }
}

impl Inbound {
    /// Counts the WRITEs that have come through inlets as served.
    pub fn count_inlet_writes(&mut self, cx: &mut Context) {
        if let Some(keeper) = &mut self.keeper {
            let (writes, bytes) = keeper.take_tally(self.ring.lane());
            count(&mut cx.counters.served, WqeType::RDMA_WRITE, bytes, writes);
        }
    }
}

impl Engine {
    /// Offers an inlet, if the QP would take any WRITE to that region from its peer.
    pub fn offer_inlet(&mut self, lane: usize, request: InletRequest) -> Option<()> {
        let (lane, common) = (&mut self.lanes.inbound[lane], &self.cx.common);
        let home = common.home(request.responder.0).filter(|home| home.engine == self.index)?;
        let (qp, region) = (&self.qps[home.slot], common.keys().region(request.key).ok()?.clone());
        let is_known = |issued: &Issued| issued.qp == qp.slot && issued.ticket.key == region.key;
        // A requester forgets its inlets after any silence, and asks again.
        let known = lane.issued.iter().find(|issued| is_known(issued)).map(|issued| issued.ticket);
        if !qp.rq.awaits_message()
            || !(qp.rq.access & region.access).contains(Access::REMOTE_WRITE)
            || region.pd != qp.pd
            || region.memory.is_shared()
            || !region.memory.is_direct()
            || (known.is_none() && lane.issued.len() >= MAX_INLETS)
        {
            return None;
        }
        if lane.keeper.is_none() {
            lane.keeper = InletKeeper::open(&lane.channel, request.challenge);
        }
        let (proof, span) = (lane.keeper.as_ref()?.proof(), region.memory.span());
        let issue = || lane.issuer.issue(region.key).inspect(|&it| lane.record(qp, it, None));
        let offer = InletOffer {
            ticket: known.or_else(issue)?,
            requester: qp.peer(),
            responder: qp.number,
            start: region.start,
            length: span.len() as u64,
            address: span.address() as u64,
            proof,
        };
        lane.channel.send(&Message::Inlet(offer), &[]).ok()
    }

    pub fn take_inlet(&mut self, index: u32, offer: InletOffer) -> Option<()> {
        let lane = &mut self.lanes.outbound[index as usize];
        let home =
            self.cx.common.home(offer.requester.0).filter(|home| home.engine == self.index)?;
        let qp = &mut self.qps[home.slot];
        let is_sound = qp.sq.lane == Some(index)
            && offer.responder == qp.peer()
            && lane.inlet_writer()?.accepts(offer.proof);
        qp.sq.inlets.retain(|held| held.ticket.key != offer.ticket.key);
        lane.holders.insert(home.slot);
        is_sound.then(|| qp.sq.inlets.push(offer))
    }

    /// Carries out the one WQE that has been announced through an inlet, or changes nothing.
    #[cold]
    pub fn write_through_inlet(&mut self, slot: usize) -> Option<()> {
        let index = self.qps[slot].sq.lane? as usize;
        if self.qps[slot].sq.in_flight != 0 && self.lanes.outbound[index].ring.refresh() {
            self.collect(index);
        }
        self.qps[slot].write_through_inlet(self.lanes.outbound.get_mut(index)?, &mut self.cx)
    }
}

impl Qp {
    /// Whether it has an inlet, to a responder that is asleep.
    #[inline(always)]
    pub fn may_use_inlet(&self, lanes: &Lanes) -> bool {
        !self.sq.inlets.is_empty() && {
            std::hint::cold_path();
            let lane = self.sq.lane.and_then(|lane| lanes.outbound.get(lane as usize));
            lane.is_some_and(|lane| lane.ring.lane().responder().is_asleep())
        }
    }

    fn write_through_inlet(&mut self, lane: &mut Outbound, cx: &mut Context) -> Option<()> {
        let sq = &self.sq;
        let wqe = PlainWqe::read(
            &sq.ring,
            WqeType::RDMA_WRITE,
            sq.variable,
            sq.next.wqe.slot(),
            sq.tail,
        )?;
        let (header, end) = (RdmaHeader::from_words(wqe.header.0), wqe.end);
        let inlet = sq.inlets.iter().find(|inlet| inlet.ticket.key.0 == header.rkey.get())?;
        let (at, length) = (header.address.get().wrapping_sub(inlet.start), header.length.get());
        lane.asking.writes = lane.asking.writes.wrapping_add(1);
        if !sq.express
            || (sq.in_flight, sq.next.offset, end) != (0, 0, sq.tail)
            || at.checked_add(length.into())? > inlet.length
            || lane.asking.writes.is_multiple_of(WRITES_PER_WAKE)
        {
            return None;
        }
        let source = match wqe.entry() {
            None => wqe.inline(length)?,
            Some(sge) => {
                cx.keys.local(sge, self.pd, WqeType::RDMA_WRITE)?.get(0, length as usize)?
            }
        };
        let address = inlet.address.wrapping_add(at);
        lane.inlet_writer()?.write(lane.ring.lane(), inlet.ticket, address, source)?;
        cx.counters.inlet_writes += 1;
        self.finish_beside_lane(header.control, end, length, cx);
        Some(())
    }
}
