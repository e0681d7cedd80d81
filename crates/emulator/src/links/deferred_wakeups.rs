//! Wake-ups for ACKs that wait for a reply, which will wake the same peer.
//!
//! The ACK itself is in the link already. If this process ends, the hang-up wakes the requester.

use super::Links;
use bnxt_re_os::Barrier;
use bnxt_re_os::sync::tuning::TICK;
use std::time::Instant;

struct Deferred {
    inbound: usize,
    /// The link that the reply would take, and its count of fragments sent.
    outbound: (usize, u32),
}

#[derive(Default)]
pub struct DeferredWakeups {
    /// Whether a waiter runs the engine in polling mode. Either it or the watchdog then comes back.
    pub is_allowed: bool,
    all: Vec<Deferred>,
    since: Option<Instant>,
}

impl Links {
    /// Wakes the requester of a link, if it is asleep, unless a reply on `outbound` does so soon.
    #[cold]
    pub fn defer_wakeup(&mut self, inbound: usize, outbound: usize) {
        let outbound = (outbound, self.outbound[outbound].ring.sent());
        self.deferred.all.push(Deferred { inbound, outbound });
        self.deferred.since.get_or_insert_with(Instant::now);
    }

    /// Calls [`Self::send_deferred_wakeups`] if the oldest has waited long enough.
    #[inline]
    pub fn send_overdue_wakeups(&mut self, barrier: Barrier) {
        if self.deferred.since.is_some_and(|since| since.elapsed() > TICK) {
            self.send_deferred_wakeups(barrier);
        }
    }

    /// Wakes the requesters that have had no reply.
    #[inline(never)]
    pub fn send_deferred_wakeups(&mut self, barrier: Barrier) {
        self.deferred.since = None;
        for Deferred { inbound, outbound: (outbound, sent) } in self.deferred.all.drain(..) {
            if let Some(link) = self.inbound.get_mut(inbound)
                && self.outbound.get(outbound).is_none_or(|reply| reply.ring.sent() == sent)
            {
                link.notify_requester(barrier);
            }
        }
    }
}
