//! Serving a lane: finding each fragment's QP, and answering in batches.

use super::context::Context;
use super::datagram::record_drop;
use super::direct::catch_up;
use super::engine::Engine;
use super::express::{BATCH, BATCH_BYTES, weight};
use super::qp::Qp;
use super::responder::refuse;
use crate::control::{QpNum, Refusal};
use crate::link::{Fragment, ServingRing};
use bnxt_re_hw::WqeType;

impl Engine {
    /// Serves each lane about this much more. A turn refills the whole of a lane, so the slower of
    /// two engines would otherwise send 16 fragments for each that it takes.
    #[inline(never)]
    pub fn serve_in_return(&mut self, bytes: u32) {
        // The aids would count a fragment again each time that it is held back.
        if self.cx.is_watched {
            return;
        }
        self.has_served = true;
        for index in 0..self.lanes.inbound_end {
            for _ in 1..bytes / BATCH_BYTES {
                let ring = self.lanes.inbound.get(index).map(|lane| &lane.ring);
                let waiting = ring.filter(|ring| ring.has_work() && !ring.glance().0.is_packet());
                let Some(before) = waiting.map(ServingRing::served) else { break };
                self.serve(index);
                if self.lanes.inbound[index].ring.served() == before {
                    break;
                }
            }
        }
        self.has_served = false;
    }

    /// Serves a batch of a lane's fragments.
    #[inline(never)]
    pub fn serve(&mut self, index: usize) {
        let (lane, cx) = (&mut self.lanes.inbound[index], &mut self.cx);
        // The short ways check the route, so they decline a QP that has been found by mistake.
        let (tag, route) = lane.ring.glance();
        if let Some(qp) = self.qps.get_mut(cx.common.claimed_home(route.to()).slot) {
            let (is_send, next) = (tag.kind().is_send(), qp.sq.next.route);
            let has_sent = is_send && std::mem::replace(&mut qp.rq.route_sent, next) != next;
            if !has_sent {
                lane.lag.let_stream_gain(&lane.ring, tag);
            }
            let served = if is_send {
                // A QP that has sent, and then waited for this, will probably reply. Its slot
                // is claimed meanwhile, and no time is spent on fetching the next to look at.
                let reply_lane = qp.sq.lane.filter(|_| has_sent && self.was_idle);
                let reply_lane = reply_lane.and_then(|lane| self.lanes.outbound.get(lane as usize));
                reply_lane.inspect(|lane| lane.ring.expect_send());
                qp.receive_plain(&mut lane.ring, if reply_lane.is_some() { 1 } else { BATCH }, cx)
            } else {
                tag.kind().is_write() && qp.write_plain(&mut lane.ring, cx)
            };
            if served {
                lane.announce_answers(cx.common.barrier);
                // Requests for many QPs in turn are best acknowledged together.
                if self.was_idle || !lane.ring.has_work() || lane.ring.glance().1.to() == route.to()
                {
                    return;
                }
            }
        }
        self.serve_fully(index);
    }

    #[inline(never)]
    fn serve_fully(&mut self, index: usize) {
        if self.lanes.inbound[index].ring.glance().0.is_packet() {
            return self.serve_packet_lane(index);
        }
        let (lane, cx) = (&mut self.lanes.inbound[index], &mut self.cx);
        let (mut spent, mut quiet, mut since_read) = (0, true, 0);
        let from = cx.is_watched.then(|| lane.channel.peer()).flatten();
        while spent < BATCH
            && let Some((fragment, payload)) = lane.ring.peek()
            && !fragment.tag.is_packet()
        {
            let tag = fragment.tag;
            let home = cx.common.home(fragment.route.to()).filter(|home| home.engine == self.index);
            let mut qp = home.and_then(|home| self.qps.get_mut(home.slot));
            let verdict = match (qp.as_deref_mut(), payload) {
                (Some(qp), Some(payload)) => {
                    if tag.after_direct() {
                        catch_up(&mut lane.issued, &lane.issuer, qp);
                    }
                    qp.offer(&fragment, payload, lane.ring.operands(), from, cx)
                }
                // A fragment whose payload lies outside the lane is addressed to nobody.
                _ => refuse(Refusal::NoSuchQp),
            };
            match (verdict, qp) {
                (Ok(()), Some(qp)) => {
                    if !tag.kind().is_send()
                        && tag.first()
                        && cx
                            .keys
                            .cached(fragment.key)
                            .is_some_and(|region| region.memory.is_shared())
                    {
                        lane.offer_grant(qp, &fragment, cx);
                    }
                    lane.ring.accept();
                }
                // The program may post another receive once it sees those just filled.
                (Err(refusal), _)
                    if matches!(*refusal, Refusal::NotReady { .. })
                        && (self.has_served || cx.has_staged()) =>
                {
                    break;
                }
                (verdict, qp) => {
                    let refusal = verdict.err().map_or(Refusal::NoSuchQp, |refusal| *refusal);
                    refused(qp, fragment, refusal, cx);
                    lane.ring.refuse(&refusal);
                }
            }
            quiet &= tag.quiet();
            spent += weight(tag);
            if cx.is_watched {
                let is_read = tag.kind() == WqeType::RDMA_READ && tag.last();
                let is_passed = since_read != 0 || is_read && cx.lets_pass(|| lane.ring.has_work());
                since_read += u32::from(is_passed);
            }
        }
        if since_read > 1 {
            self.read_again(index, since_read);
        }
        let (lane, cx) = (&mut self.lanes.inbound[index], &mut self.cx);
        lane.ring.acknowledge();
        cx.commit();
        if !quiet {
            lane.announce_answers(cx.common.barrier);
        }
        self.settle();
    }
}

#[cold]
fn refused(qp: Option<&mut Qp>, fragment: Fragment, refusal: Refusal, cx: &mut Context) {
    let (from, to) = (QpNum(fragment.route.from()), QpNum(fragment.route.to()));
    match (qp, fragment.tag.datagram()) {
        (Some(qp), false) => qp.on_refused(fragment, refusal, cx),
        (Some(qp), true) => qp.on_datagram_refused(fragment, refusal, cx),
        (None, true) => record_drop(to, from, to, refusal, cx),
        (None, false) => {}
    }
}
