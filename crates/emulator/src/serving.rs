//! Serving a lane: finding each fragment's QP, and answering in batches.

use crate::context::Context;
use crate::datagram::record_drop;
use crate::direct::catch_up;
use crate::engine::Engine;
use crate::fast_path::{BATCH, BATCH_BYTES, weight};
use crate::qp::Qp;
use crate::responder::refuse;
use crate::transport::shm::{Fragment, ServingRing};
use bnxt_re_backend::{QpNum, Refusal};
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
        for index in 0..self.links.inbound_end {
            for _ in 1..bytes / BATCH_BYTES {
                let ring = self.links.inbound.get(index).map(|link| &link.ring);
                let waiting = ring.filter(|ring| ring.has_work() && !ring.glance().0.is_packet());
                let Some(before) = waiting.map(ServingRing::served) else { break };
                self.serve(index);
                if self.links.inbound[index].ring.served() == before {
                    break;
                }
            }
        }
        self.has_served = false;
    }

    /// Serves a batch of a lane's fragments.
    #[inline(never)]
    pub fn serve(&mut self, index: usize) {
        let (link, cx) = (&mut self.links.inbound[index], &mut self.cx);
        // The short ways check the route, so they decline a QP that has been found by mistake.
        let (tag, route) = link.ring.glance();
        if let Some(qp) = self.qps.get_mut(cx.common.claimed_home(route.to()).slot) {
            let (is_send, next) = (tag.kind().is_send(), qp.sq.next.route);
            let has_sent = is_send && std::mem::replace(&mut qp.rq.route_sent, next) != next;
            if !has_sent {
                link.lag.let_stream_gain(&link.ring, tag);
            }
            let served = if is_send {
                // A QP that has sent, and then waited for this, will probably reply. Its slot
                // is claimed meanwhile, and no time is spent on fetching the next to look at.
                let reply_link = qp.sq.link.filter(|_| has_sent && self.was_idle);
                let reply_link = reply_link.and_then(|link| self.links.outbound.get(link as usize));
                reply_link.inspect(|link| link.ring.expect_send());
                qp.receive_plain(&mut link.ring, if reply_link.is_some() { 1 } else { BATCH }, cx)
            } else {
                tag.kind().is_write() && qp.write_plain(&mut link.ring, cx)
            };
            if served {
                link.announce_answers(cx.common.barrier);
                // Requests for many QPs in turn are best acknowledged together.
                if self.was_idle || !link.ring.has_work() || link.ring.glance().1.to() == route.to()
                {
                    return;
                }
            }
        }
        self.serve_fully(index);
    }

    #[inline(never)]
    fn serve_fully(&mut self, index: usize) {
        if self.links.inbound[index].ring.glance().0.is_packet() {
            return self.serve_packet_link(index);
        }
        let (link, cx) = (&mut self.links.inbound[index], &mut self.cx);
        let (mut spent, mut quiet, mut since_read) = (0, true, 0);
        let from = cx.is_watched.then(|| link.channel.peer()).flatten();
        while spent < BATCH
            && let Some((fragment, payload)) = link.ring.peek()
            && !fragment.tag.is_packet()
        {
            let tag = fragment.tag;
            let home = cx.common.home(fragment.route.to()).filter(|home| home.engine == self.index);
            let mut qp = home.and_then(|home| self.qps.get_mut(home.slot));
            let verdict = match (qp.as_deref_mut(), payload) {
                (Some(qp), Some(payload)) => {
                    if tag.after_direct() {
                        catch_up(&mut link.issued, &link.issuer, qp);
                    }
                    qp.offer(&fragment, payload, link.ring.operands(), from, cx)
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
                        link.offer_mapping(qp, &fragment, cx);
                    }
                    link.ring.accept();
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
                    link.ring.refuse(&refusal);
                }
            }
            quiet &= tag.quiet();
            spent += weight(tag);
            if cx.is_watched {
                let is_read = tag.kind() == WqeType::RDMA_READ && tag.last();
                let is_passed = since_read != 0 || is_read && cx.lets_pass(|| link.ring.has_work());
                since_read += u32::from(is_passed);
            }
        }
        if since_read > 1 {
            self.read_again(index, since_read);
        }
        let (link, cx) = (&mut self.links.inbound[index], &mut self.cx);
        link.ring.acknowledge();
        cx.commit();
        if !quiet {
            link.announce_answers(cx.common.barrier);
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
