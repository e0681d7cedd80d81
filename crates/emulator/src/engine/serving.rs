//! Serving a link: finding each fragment's QP, and responding in batches.

use super::Engine;
use super::direct::offer_mapping;
use crate::qp::{BATCH, BATCH_BYTES, batch_cost, record_drop};
use crate::transport::shm::ResponderRing;
use bnxt_re_backend::{QpNum, Refusal};
use bnxt_re_hw::WqeType;

impl Engine {
    /// Serves about this many more bytes on each link. A turn refills a whole outbound link, so the
    /// slower of two engines would otherwise send 16 fragments for each that it receives.
    #[inline(never)]
    pub fn serve_matching_bytes(&mut self, bytes: u32) {
        // The hooks would see a fragment again each time that it waits for a receive.
        if self.cx.is_hooked {
            return;
        }
        self.is_extra_batch = true;
        for index in 0..self.links.inbound_end {
            for _ in 1..bytes / BATCH_BYTES {
                let ring = self.links.inbound.get(index).map(|link| &link.ring);
                let waiting = ring.filter(|ring| ring.has_work() && !ring.hint().0.is_packet());
                let Some(before) = waiting.map(ResponderRing::served) else { break };
                self.serve(index);
                if self.links.inbound[index].ring.served() == before {
                    break;
                }
            }
        }
        self.is_extra_batch = false;
    }

    /// Serves a batch of a link's fragments, on the fast path if possible.
    #[inline(never)]
    pub fn serve(&mut self, index: usize) {
        let (link, cx) = (&mut self.links.inbound[index], &mut self.cx);
        let (tag, to) = (link.ring.hint().0, link.ring.hint().1.to());
        let (slot, before) = (cx.common.claimed_location(to).slot, link.ring.served());
        if let Some(qp) = self.qps.get_mut(slot)
            && qp.serve_fast(link, &self.links.outbound, self.was_idle, cx)
        {
            // Requests for many QPs in turn are best acknowledged together.
            let is_run = link.ring.served().wrapping_sub(before) > 1;
            let is_done =
                self.was_idle || is_run || !link.ring.has_work() || link.ring.hint().1.to() == to;
            if !link.ring.memory().requester().is_polling(cx.common.barrier) {
                self.notify_requester(index, tag.kind().is_send().then_some(slot));
            }
            if is_done {
                return;
            }
        }
        self.serve_slow(index);
    }

    /// Wakes a link's requester, if it is asleep. If the last fragment has completed a receive of the
    /// QP in slot `receiver`, a reply may do that instead.
    #[inline(never)]
    fn notify_requester(&mut self, index: usize, receiver: Option<usize>) {
        let link = &mut self.links.inbound[index];
        if self.links.deferred.is_allowed
            && link.ring.memory().requester().is_asleep()
            && !link.ring.has_work()
            && let Some(qp) = receiver.map(|slot| &mut self.qps[slot])
            && let Some(outbound) = qp.link().filter(|_| qp.take_has_sent())
        {
            return self.links.defer_wakeup(index, outbound as usize);
        }
        link.notify_requester(self.cx.common.barrier);
    }

    #[inline(never)]
    fn serve_slow(&mut self, index: usize) {
        if self.links.inbound[index].ring.hint().0.is_packet() {
            return self.serve_packet_link(index);
        }
        let (link, cx) = (&mut self.links.inbound[index], &mut self.cx);
        let (mut spent, mut quiet, mut since_read) = (0, true, 0);
        let mut last_slot = None;
        let from = link.channel.peer;
        while spent < BATCH
            && let Some((fragment, payload)) = link.ring.peek()
            && !fragment.tag.is_packet()
        {
            let tag = fragment.tag;
            let slot = cx.slot_of(fragment.route.to());
            let outcome = match slot.zip(payload) {
                Some((slot, payload)) => {
                    let qp = &mut self.qps[slot];
                    if tag.after_direct() {
                        link.accesses
                            .take_packets(|it| it.qp as usize == slot, |_, n| qp.skip_packets(n));
                    }
                    let outcome =
                        qp.on_fragment(&fragment, payload, link.ring.operands(), from, cx);
                    let is_shared =
                        |key| cx.keys.cached(key).is_some_and(|it| it.memory.is_shared());
                    if !tag.kind().is_send()
                        && outcome.is_ok()
                        && tag.first()
                        && is_shared(fragment.key)
                    {
                        offer_mapping(link, (slot, qp), &fragment, cx);
                    }
                    outcome.map_err(|refusal| *refusal)
                }
                // A fragment whose payload lies outside the ring is addressed to nobody.
                None => Err(Refusal::NoSuchQp),
            };
            match outcome {
                Ok(()) => link.ring.accept(),
                // No RNR NAK yet: the program may post a receive once it polls those just filled.
                Err(Refusal::NotReady { .. }) if self.is_extra_batch || cx.has_staged() => break,
                Err(refusal) => {
                    let (from, to) = (QpNum(fragment.route.from()), QpNum(fragment.route.to()));
                    match slot {
                        Some(slot) => self.qps[slot].on_refused(fragment, refusal, cx),
                        None if tag.datagram() => record_drop(to, from, to, refusal, cx),
                        None => {}
                    }
                    link.ring.refuse(&refusal);
                }
            }
            (quiet, last_slot) = (quiet && tag.quiet(), slot);
            spent += batch_cost(tag);
            if cx.is_hooked {
                let is_read = tag.kind() == WqeType::RDMA_READ && tag.last();
                let is_reordered =
                    since_read != 0 || is_read && cx.reorders_read(|| link.ring.has_work());
                since_read += u32::from(is_reordered);
            }
        }
        if since_read > 1 {
            self.read_again(index, since_read);
        }
        let (link, cx) = (&mut self.links.inbound[index], &mut self.cx);
        link.ring.acknowledge();
        let receiver = last_slot.filter(|_| cx.has_staged());
        cx.commit();
        if !quiet {
            self.notify_requester(index, receiver);
        }
        self.finish_deferred();
    }

    /// Reorders READs for fault injection: executes those among a link's last unacknowledged
    /// fragments again, so that they see the later WRITEs.
    #[cold]
    fn read_again(&mut self, link: usize, fragments: u32) {
        // The oldest goes first, since READs keep their order among themselves.
        for back in (1..=fragments).rev() {
            if let Some((read, Some(payload))) = self.links.inbound[link].ring.peek_back(back)
                && let Some(slot) = self.cx.slot_of(read.route.to())
            {
                self.qps[slot].read_again(&read, payload, &mut self.cx);
            }
        }
    }
}
