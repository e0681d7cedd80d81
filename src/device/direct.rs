//! One-sided requests on a peer's shared region, which the requester carries out itself.
//!
//! The responder offers a grant once it has served such a request through the lane. The
//! requester then runs the responder's own key check on what the grant says. Whatever does not
//! pass goes through the lane, so that it is the responder who refuses it.

use super::context::{Context, count};
use super::keys::{Claim, Region};
use super::lanes::{Inbound, Lanes, Outbound};
use super::qp::Qp;
use super::requester::{Stop, list_cause};
use super::responder::{apply_atomic, right_for};
use super::scatter::{self, Direction};
use super::wqe::Wqe;
use crate::control::{Access, Key, PdId};
use crate::link::{Fragment, GrantIssuer, GrantOffer, Message, Ticket};
use crate::memory::{Barrier, SharedMemory, Span};
use bnxt_re_hw::{AtomicHeader, MAX_MESSAGE, Psn, RdmaHeader, WqeFlags, WqeType};
use std::fs::File;
use std::os::fd::AsFd;

/// A grant that a requester holds.
pub struct Grant {
    pub ticket: Ticket,
    region: Region,
    barrier: Barrier,
}

/// A grant that a responder has given.
pub struct Issued {
    pub ticket: Ticket,
    /// The responder's slot.
    pub qp: u32,
    /// The count of packets that the responder's PSN includes.
    packets_seen: u32,
}

impl Qp {
    /// Carries out a WQE directly, and says whether it could.
    #[inline(always)]
    pub fn run_direct(&self, wqe: &Wqe<'_>, lanes: &Lanes, cx: &mut Context) -> Result<bool, Stop> {
        let (kind, length) = (wqe.kind, wqe.header.length());
        let (rdma, atomic) =
            (RdmaHeader::from_words(wqe.header.0), AtomicHeader::from_words(wqe.header.0));
        let (key, address) = if kind.is_atomic() {
            (atomic.rkey, atomic.address)
        } else {
            (rdma.rkey, rdma.address)
        };
        let (key, address) = (Key(key.get()), address.get());
        let lane = self.sq.lane.and_then(|lane| lanes.outbound.get(lane as usize));
        let (Some(lane), Some(grant)) =
            (lane, self.sq.grants.iter().find(|grant| grant.ticket.key == key))
        else {
            return Ok(false);
        };
        let claim = Claim {
            key,
            pd: grant.region.pd,
            needed: right_for(kind),
            address,
            length: length.into(),
        };
        let Ok(memory) = grant.region.check(claim) else { return Ok(false) };
        if kind == WqeType::RDMA_WRITE_WITH_IMM || length > MAX_MESSAGE {
            return Ok(false);
        }
        let Some(pass) = grant.ticket.enter(lane.ring.lane(), grant.barrier) else {
            return Ok(false);
        };

        let mut staging = Staging([0; 16]);
        let staging = Span::from(&mut staging.0[..]);
        if kind.is_write() {
            let (body, tail) = memory.split_tail();
            let staged = staging.split(tail.len()).0;
            self.gather(wqe, body.len() as u32, staged, cx)?;
            if !body.is_empty() {
                self.gather(wqe, 0, body, cx)?;
            }
            tail.land_from(staged);
        } else {
            let mut fetched = memory;
            if kind.is_atomic() {
                let Some(word) = memory.word().filter(|_| address.is_multiple_of(8)) else {
                    return Ok(false);
                };
                fetched = staging.split(8).0;
                let before = apply_atomic(kind, word, atomic.operand.get(), atomic.compare.get());
                fetched.copy_from_slice(&Staging(before.to_ne_bytes()).0);
            }
            scatter::copy(Direction::Scatter, wqe.entries(), 0, fetched, self.pd, &mut cx.keys)
                .map_err(|fault| list_cause(self.sq.next.slot, fault))?;
        }
        Ok(pass.finish(Psn::packets(length, self.sq.mtu_shift)))
    }

    #[inline(always)]
    pub fn finish_direct(
        &mut self,
        kind: WqeType,
        flags: WqeFlags,
        end: u32,
        length: u32,
        cx: &mut Context,
    ) {
        self.sq.next.route = self.sq.next.route.plus(Psn::packets(length, self.sq.mtu_shift));
        self.sq.tag.set_after_direct(true);
        cx.counters.direct += 1;
        count(&mut cx.counters.requested, kind, length, true);
        self.finish_now(flags, end, cx);
    }

    /// Takes up a grant that came on this QP's lane. One that cannot be mapped is left unused.
    pub fn accept_grant(
        &mut self,
        offer: GrantOffer,
        file: &File,
        lane: &Outbound,
        barrier: Barrier,
    ) {
        let mapped = SharedMemory::attach(file).ok();
        let Some(memory) =
            mapped.and_then(|whole| whole.part(offer.offset as usize, offer.length as usize))
        else {
            return;
        };
        let GrantOffer { ticket, access, start, .. } = offer;
        self.sq.grants.retain(|grant| grant.ticket.key != ticket.key);
        if offer.responder == self.peer() && ticket.is_live(lane.ring.lane()) {
            let region = Region { key: ticket.key, pd: PdId::default(), access, start, memory };
            self.sq.grants.push(Grant { ticket, region, barrier: barrier.towards(offer.lopsided) });
        }
    }
}

/// Bytes on the stack, aligned so that a word of them is copied in one move.
#[repr(align(8))]
struct Staging<const N: usize>([u8; N]);

impl Inbound {
    /// After serving a one-sided fragment: offers a grant, if the region is shared.
    #[inline(never)]
    pub fn offer_grant(&mut self, qp: &Qp, fragment: &Fragment, cx: &Context) {
        let Some(region) = cx.keys.cached(fragment.key) else { return };
        let Some(shared) = region.memory.shared() else { return };
        let known = |issued: &Issued| issued.qp == qp.slot && issued.ticket.key == region.key;
        if region.pd != qp.pd
            || fragment.tag.mtu() != qp.rq.mtu as u8
            || !self.issuer.has_room()
            || self.issued.iter().any(known)
        {
            return;
        }
        let Some(ticket) = self.issuer.issue(region.key) else { return };
        let fetching = Access::REMOTE_READ | Access::REMOTE_ATOMIC;
        let span = region.memory.span();
        let offer = GrantOffer {
            ticket,
            requester: qp.peer(),
            responder: qp.number,
            access: (region.access & qp.rq.access)
                - if qp.rq.takes_fetches { Access::empty() } else { fetching },
            start: region.start,
            length: span.len() as u64,
            offset: (span.address() - shared.address()) as u64,
            lopsided: cx.common.barrier.is_lopsided(),
        };
        // If the offer is lost, the requester goes on using the lane.
        let _ = self.channel.send(&Message::Grant(offer), &[shared.file().as_fd()]);
        self.issued.push(Issued { ticket, qp: qp.slot, packets_seen: self.issuer.packets(ticket) });
    }

    /// Ends the grants that `ended` picks.
    pub fn revoke(&mut self, ended: impl Fn(&Issued) -> bool) {
        let before = self.issued.len();
        for issued in self.issued.extract_if(.., |issued| ended(issued)) {
            self.issuer.revoke(issued.ticket);
        }
        if self.issued.len() != before {
            // If this is lost, the requester only keeps a mapping for longer.
            let _ = self.channel.send(&Message::Revoked, &[]);
        }
    }
}

/// Moves a QP's expected PSN past the requests that were done without it.
#[cold]
pub fn catch_up(issued: &mut [Issued], issuer: &GrantIssuer, qp: &mut Qp) {
    for issued in issued.iter_mut().filter(|issued| issued.qp == qp.slot) {
        let packets = issuer.packets(issued.ticket);
        let skipped = packets.wrapping_sub(std::mem::replace(&mut issued.packets_seen, packets));
        qp.rq.expected = qp.rq.expected.plus(skipped);
    }
}
