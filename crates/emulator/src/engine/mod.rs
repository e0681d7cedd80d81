//! An engine: some QPs, their links and the device's side of their CQs, under one lock.
//!
//! This file has the loop that moves requests and responses between the QPs and the links.

mod control_path;
mod delay_line;
mod direct;
mod packets;
mod polling_mode;
mod serving;

use crate::common::Common;
use crate::links::{Links, Outstanding, Waker};
use crate::qp::{BATCH_BYTES, Context, Deferred, Qp};
use crate::timers::{RequesterId, Timer};
use crate::transport::shm::{MAX_FRAGMENT_BYTES, Tag};
use bnxt_re_backend::Result;
use bnxt_re_hw::Doorbell;
use polling_mode::PollingMode;
use slab::Slab;
use std::sync::Arc;
use std::time::Instant;

/// The QP that a response is for, unless the response is stale.
#[inline]
fn requester(qps: &mut Slab<Qp>, id: RequesterId) -> Option<&mut Qp> {
    qps.get_mut(id.qp() as usize).filter(|qp| qp.has_id(id))
}

pub struct Engine {
    pub qps: Slab<Qp>,
    pub links: Links,
    pub cx: Context,
    polling_mode: PollingMode,
    /// The looks at empty rings since a poll last read the clock.
    pub empty_looks: u32,
    /// The first of those reads since the last useful poll or yield.
    pub idle_since: Option<Instant>,
    /// Whether the last turn found no request.
    was_idle: bool,
    /// Whether this turn has already served a batch, whose receive CQEs the program has not polled.
    is_extra_batch: bool,
}

impl Engine {
    pub fn new(index: usize, common: Arc<Common>, waker: Arc<Waker>) -> Result<Self> {
        let (links, cx) = (Links::new(index as u8, waker), Context::new(index, common)?);
        Ok(Self {
            qps: Slab::new(),
            links,
            cx,
            polling_mode: PollingMode::new(),
            empty_looks: 0,
            idle_since: None,
            was_idle: true,
            is_extra_batch: false,
        })
    }

    /// Restarts the time for which polls may find nothing before they yield.
    #[inline]
    pub fn end_idle_time(&mut self) {
        (self.empty_looks, self.idle_since) = (0, None);
    }

    /// Acts on a send queue's doorbell, and says whether the QP is left waiting for room in its link.
    #[inline(always)]
    pub fn ring_send(&mut self, slot: usize, doorbell: Doorbell) -> bool {
        let Some(qp) = self.qps.get_mut(slot).filter(|qp| qp.number().0 == doorbell.id()) else {
            return false;
        };
        if !qp.ring_send_fast(doorbell.index(), &mut self.links, &mut self.cx) {
            return self.ring_send_slow(slot, doorbell);
        }
        self.finish_deferred();
        false
    }

    #[inline(never)]
    fn ring_send_slow(&mut self, slot: usize, doorbell: Doorbell) -> bool {
        // A cross-memory write must not overtake anything in the link.
        if self.qps[slot].may_write_cross_memory(&mut self.links) {
            self.collect_all(true);
        }
        let qp = &mut self.qps[slot];
        qp.ring_send(doorbell, &mut self.links, &mut self.cx);
        // A UD sender always finds completions waiting, so its polls never run the engine.
        if qp.is_datagram() && self.links.is_any_half_full() {
            self.collect_all(true);
        }
        self.finish_deferred();
        self.qps[slot].awaits_link()
    }

    /// Runs for a program's poll, and says whether anything moved.
    #[inline(always)]
    pub fn poll(&mut self) -> bool {
        self.links.send_overdue_wakeups(self.cx.common.barrier);
        let (collected, served) = self.turn(false);
        self.count_useful_poll(collected, served);
        collected | served
    }

    /// Runs for the progress thread, which has been woken while the program was polling. Work that
    /// the program would have polled for counts towards polling mode. On a busy core the progress
    /// thread might otherwise take all the work, and polling mode would never begin.
    pub fn run_ahead_of_program(&mut self) {
        let sends = self.cx.counters.served.sends;
        let (collected, _) = self.turn(true);
        self.count_useful_poll(collected, self.cx.counters.served.sends != sends);
    }

    /// Runs for a waiter that has been woken, and says whether it served any request.
    pub fn run_for_waiter(&mut self, will_poll: bool) -> bool {
        self.links.deferred.is_allowed = will_poll;
        self.turn(true).1
    }

    /// Runs a turn without counting towards polling mode, and says whether anything moved.
    #[inline(never)]
    pub fn run(&mut self) -> bool {
        self.turn(true) != (false, false)
    }

    /// Collects responses and then serves requests, and says whether there were any of each. That
    /// is the order on the wire, where a request's ACK precedes the reply to it. Unless `include_unawaited`,
    /// responses that nobody is waiting for are left for later.
    #[inline(always)]
    fn turn(&mut self, include_unawaited: bool) -> (bool, bool) {
        let answered_bytes = self.collect_all(include_unawaited);
        let (collected, mut served) = (answered_bytes.is_some(), false);
        for index in 0..self.links.inbound_end {
            if self.links.inbound.get(index).is_some_and(|link| link.ring.has_work()) {
                self.serve(index);
                served = true;
            }
        }
        if served && let Some(bytes) = answered_bytes.filter(|&bytes| bytes >= 2 * BATCH_BYTES) {
            self.serve_matching_bytes(bytes);
        }
        self.was_idle = !served;
        if self.links.wire.is_some() {
            let (responses, requests) = self.poll_wire();
            return (collected | responses, served | requests);
        }
        (collected, served)
    }

    /// Collects each link's responses. Returns the largest number of bytes acknowledged on one
    /// link, or `None` if no link had a response.
    #[inline]
    pub fn collect_all(&mut self, include_unawaited: bool) -> Option<u32> {
        let mut most = None;
        for index in 0..self.links.outbound_end {
            if self.links.outbound.get_mut(index).is_some_and(|link| {
                link.ring.is_waiting()
                    && (include_unawaited || link.ring.needs_polling())
                    && link.ring.refresh()
            }) {
                most = most.max(Some(self.collect(index)));
            }
        }
        most
    }

    /// Takes a link's new responses, resumes its waiting QPs, and returns the bytes acknowledged.
    #[inline(never)]
    pub fn collect(&mut self, index: usize) -> u32 {
        let (link, mut bytes) = (&mut self.links.outbound[index], 0);
        let needs_no_cqe = |tag: Tag| !(tag.signalled() && tag.last() || tag.kind().fetches());
        let same_requester = |a: &Outstanding, b: &Outstanding| a.id == b.id;
        while let Some(response) = link.ring.take_run(needs_no_cqe, same_requester) {
            bytes += response.count * u32::from(response.tag.length());
            if let Some(qp) = requester(&mut self.qps, response.note.id) {
                qp.on_link_response(&response, &mut self.cx);
            }
        }
        if !link.waiters.is_empty() {
            self.resume_waiters(index);
        }
        self.finish_deferred();
        bytes
    }

    #[inline(never)]
    fn resume_waiters(&mut self, index: usize) {
        for _ in 0..self.links.outbound[index].waiters.len() {
            let link = &mut self.links.outbound[index];
            // The other QPs stay queued until there is room for a fragment of any size.
            if link.ring.reserve(MAX_FRAGMENT_BYTES).is_none() {
                link.ring.poll_for_responses();
                break;
            }
            if let Some(qp) =
                link.waiters.pop_front().and_then(|slot| self.qps.get_mut(slot as usize))
            {
                qp.resume(&mut self.links, &mut self.cx);
            }
        }
    }

    /// Does the work that had to wait for responses and completions to be published.
    #[inline]
    pub fn finish_deferred(&mut self) {
        if !self.cx.deferred.is_empty() {
            self.run_deferred();
        }
    }

    #[cold]
    fn run_deferred(&mut self) {
        while !self.cx.deferred.is_empty() {
            for work in std::mem::take(&mut self.cx.deferred) {
                match work {
                    Deferred::SendPackets => self.flush_packets(),
                    Deferred::Terminate(slot) => {
                        self.revoke_qp(slot);
                        self.qps[slot].terminate(&mut self.cx);
                    }
                    Deferred::Overrun(cq) => {
                        let Some(Some(cause)) = self.cx.cqs.with(cq.0, |cq| cq.failure()) else {
                            continue;
                        };
                        let users = self.qps.iter_mut().filter(|(_, qp)| qp.cqs().contains(&cq));
                        users.for_each(|(_, qp)| qp.fail_fatally(cause.clone(), &mut self.cx));
                    }
                }
            }
        }
    }

    /// Fires the timers that are due at `now`.
    pub fn run_timers(&mut self, now: Instant) {
        // A response that is waiting in the socket has come in time.
        if self.links.wire.is_some() {
            self.run();
            self.receive_backlog();
        }
        self.fire_timers(now);
    }

    fn fire_timers(&mut self, now: Instant) {
        for timer in self.cx.timers.take_due(now) {
            match timer {
                Timer::Retry(id) | Timer::InjectedDelay(id) | Timer::AckTimeout(id) => {
                    if let Some(qp) = self.qps.get_mut(id.qp() as usize) {
                        qp.on_timer(timer, &mut self.links, &mut self.cx);
                    }
                    if matches!(timer, Timer::AckTimeout(_)) {
                        self.serve_congestion_queues();
                    }
                }
                Timer::DelayedAck => self.send_overdue_ack(),
                Timer::Congestion => self.on_congestion_timer(now),
                Timer::HeldPacket => self.cx.send_held_packet(&mut self.links.wire().outbox),
                Timer::DelayedPackets(end) => self.release_packets(end),
                Timer::HeldCompletions => self.cx.write_held_completions(),
            }
        }
        self.finish_deferred();
    }
}
