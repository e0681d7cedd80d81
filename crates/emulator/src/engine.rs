//! An engine: the loop that moves fragments and answers between its QPs and its lanes.

use crate::common::Common;
use crate::context::{Context, Deferred};
use crate::fast_path::BATCH_BYTES;
use crate::links::{Links, Note};
use crate::polling_mode::{PollingMode, Role, Wake, Watch};
use crate::qp::Qp;
use crate::transport::shm::{NeedWakeup, Tag};
use crate::wire::{Congestion, Outbox, SendWindow};
use bnxt_re_backend::{QpState, Result, Transport};
use bnxt_re_hw::Doorbell;
use slab::Slab;
use std::sync::Arc;
use std::time::Instant;

pub struct Engine {
    pub qps: Slab<Qp>,
    pub links: Links,
    pub cx: Context,
    polling_mode: PollingMode,
    /// Empty polls left before the next idle spell.
    pub polls_left: u32,
    /// Whether the last turn found no request.
    pub was_idle: bool,
    /// Whether the batch being served follows another, whose receives the program has not seen.
    pub has_served: bool,
    pub index: usize,
}

impl Engine {
    pub fn new(index: usize, common: Arc<Common>, watch: Arc<Watch>) -> Result<Self> {
        let (links, cx) = (Links::new(index as u8, watch), Context::new(common)?);
        Ok(Self {
            qps: Slab::new(),
            links,
            cx,
            polling_mode: PollingMode::new(),
            polls_left: 1,
            was_idle: true,
            has_served: false,
            index,
        })
    }

    /// Acts on a send queue's doorbell.
    #[inline(always)]
    pub fn ring_send(&mut self, slot: usize, doorbell: Doorbell) {
        let Some(qp) = self.qps.get_mut(slot).filter(|qp| qp.number.0 == doorbell.id()) else {
            return;
        };
        if qp.sq.announce(doorbell.index()).is_ok() && !qp.may_write_cross_memory(&self.links) {
            if let Some(link) =
                qp.send_short(&mut self.links, |announced, stride| announced == stride)
            {
                return link.announce();
            }
            if qp.send_plain(&mut self.links, &mut self.cx).is_some()
                && qp.sq.next.wqe.slot() == qp.sq.tail
            {
                return self.settle();
            }
        }
        self.ring_send_fully(slot, doorbell);
    }

    #[inline(never)]
    fn ring_send_fully(&mut self, slot: usize, doorbell: Doorbell) {
        let announced = self.qps[slot].sq.announce(doorbell.index());
        if announced.is_ok() && self.qps[slot].may_write_cross_memory(&self.links) {
            self.write_cross_memory(slot);
        }
        let qp = &mut self.qps[slot];
        if qp.sq.is_watched && self.cx.common.is_observed() {
            qp.show_sends(doorbell, &self.cx.common);
        }
        match announced {
            Err(fault) => qp.fail_fatally(qp.sq.malformed(fault), &mut self.cx),
            Ok(()) if qp.sq.open => qp.transmit(&mut self.links, &mut self.cx),
            // The driver flushes the request, and a waiter must hear of that.
            Ok(()) if qp.state >= QpState::Sqe => {
                if qp.state == QpState::Sqe {
                    qp.sq.skip_flushed();
                }
                self.cx.cqs.with(qp.send_cq.0, |cq| cq.wake());
            }
            Ok(()) => {}
        }
        if qp.transport == Transport::Ud {
            self.reclaim();
        }
        self.settle();
    }

    /// A sender of datagrams always finds completions waiting, so it never runs the engine.
    #[inline(never)]
    fn reclaim(&mut self) {
        if self.links.outbound.iter().any(|(_, link)| link.ring.is_half_full()) {
            self.collect_all(true);
        }
    }

    /// Runs for a program's poll, and says whether anything moved.
    #[inline(always)]
    pub fn poll(&mut self) -> bool {
        let (collected, served) = self.turn(false);
        self.credit(collected, served);
        collected | served
    }

    /// Runs for the background thread, which has been woken while the program was polling. What
    /// the program would have polled for counts towards its leases: on a busy core it might
    /// otherwise never come first.
    pub fn run_ahead_of_program(&mut self) {
        let sends = self.cx.counters.served.sends;
        let (collected, _) = self.turn(true);
        self.credit(collected, self.cx.counters.served.sends != sends);
    }

    #[inline(always)]
    pub fn credit(&mut self, collected: bool, served: bool) {
        if collected && !self.polling_mode.holds(Role::Requester) {
            self.earn(Role::Requester);
        }
        if served && !self.polling_mode.holds(Role::Responder) {
            self.earn(Role::Responder);
        }
    }

    /// Runs for anyone else, and says whether anything moved.
    #[inline(never)]
    pub fn run(&mut self) -> bool {
        self.turn(true) != (false, false)
    }

    /// Answers go first, as on the wire: a request is acknowledged before its reply is sent.
    /// Unless `thorough`, answers that nobody is waiting for are left for later.
    #[inline(always)]
    fn turn(&mut self, thorough: bool) -> (bool, bool) {
        let answered_bytes = self.collect_all(thorough);
        let (collected, mut served) = (answered_bytes.is_some(), false);
        for index in 0..self.links.inbound_end {
            if self.links.inbound.get(index).is_some_and(|link| link.ring.has_work()) {
                self.serve(index);
                served = true;
            }
        }
        if served && let Some(bytes) = answered_bytes.filter(|&bytes| bytes >= 2 * BATCH_BYTES) {
            self.serve_in_return(bytes);
        }
        self.was_idle = !served;
        if self.links.wire.is_some() {
            let (answers, requests) = self.poll_wire();
            return (collected | answers, served | requests);
        }
        (collected, served)
    }

    /// Gives the most bytes that were answered on one lane, if anything was.
    #[inline(always)]
    pub fn collect_all(&mut self, thorough: bool) -> Option<u32> {
        let mut most = None;
        for index in 0..self.links.outbound_end {
            if self.links.outbound.get_mut(index).is_some_and(|link| {
                link.ring.is_waiting()
                    && (thorough || link.ring.is_expecting())
                    && link.ring.refresh()
            }) {
                most = most.max(Some(self.collect(index)));
            }
        }
        most
    }

    /// Takes the answers that a lane has found, lets its waiting QPs go on, and gives the bytes.
    #[inline(never)]
    pub fn collect(&mut self, index: usize) -> u32 {
        let (link, mut bytes) = (&mut self.links.outbound[index], 0);
        let is_silent = |tag: Tag| !(tag.signalled() && tag.last() || tag.kind().fetches());
        let same_attempt = |a: &Note, b: &Note| a.sender == b.sender;
        while let Some(answer) = link.ring.take_run(is_silent, same_attempt) {
            bytes += answer.count * u32::from(answer.tag.length());
            if let Some(qp) = answer.note.sender.find(&mut self.qps) {
                qp.on_answer(&answer, &mut self.cx);
            }
        }
        if !link.waiters.is_empty() {
            self.resume_waiters(index);
        }
        self.settle();
        bytes
    }

    #[inline(never)]
    fn resume_waiters(&mut self, index: usize) {
        for _ in 0..self.links.outbound[index].waiters.len() {
            let link = &mut self.links.outbound[index];
            // The rest keep their places until there is room for any fragment.
            if link.ring.reserve(crate::transport::shm::MAX_FRAGMENT_BYTES).is_none() {
                link.ring.expect_answers();
                break;
            }
            if let Some(qp) =
                link.waiters.pop_front().and_then(|slot| self.qps.get_mut(slot as usize))
            {
                qp.sq.waiting = false;
                qp.transmit(&mut self.links, &mut self.cx);
            }
        }
    }

    /// Does what had to wait for answers and completions to be published.
    #[inline(always)]
    pub fn settle(&mut self) {
        if !self.cx.deferred.is_empty() {
            self.run_deferred();
        }
    }

    #[cold]
    fn run_deferred(&mut self) {
        while !self.cx.deferred.is_empty() {
            for work in std::mem::take(&mut self.cx.deferred) {
                match work {
                    Deferred::Flush => self.flush_packets(),
                    Deferred::Terminate(slot) => {
                        self.revoke_mappings_of(slot);
                        self.qps[slot].terminate(&mut self.cx);
                    }
                    Deferred::Overrun(cq) => {
                        let Some(Some(cause)) = self.cx.cqs.with(cq.0, |cq| cq.failure()) else {
                            continue;
                        };
                        let users = self
                            .qps
                            .iter_mut()
                            .filter(|(_, qp)| qp.send_cq == cq || qp.recv_cq == cq);
                        users.for_each(|(_, qp)| qp.fail_fatally(cause.clone(), &mut self.cx));
                    }
                }
            }
        }
    }

    /// Resends for the QPs whose waits are over at `now`.
    pub fn run_timers(&mut self, now: Instant) {
        // An answer that is waiting has come in time.
        if self.links.wire.is_some() {
            self.run();
            self.receive_backlog();
        }
        self.sound_alarms(now);
    }

    pub fn sound_alarms(&mut self, now: Instant) {
        for alarm in self.cx.timers.take_due(now) {
            match alarm.find(&mut self.qps) {
                Some(qp) => qp.on_alarm(&mut self.links, &mut self.cx),
                None if alarm == Context::RELEASE => self.cx.release_held(),
                None if alarm == Outbox::ALARM => self.links.release_overtaken(&mut self.cx),
                None if alarm == Congestion::ALARM => self.on_congestion_alarm(now),
                None if alarm.qp() & SendWindow::ALARM != 0 => self.on_send_window_timer(alarm),
                None => self.on_hold_alarm(alarm),
            }
        }
        self.settle();
    }

    /// Takes the leases that it may now, for a caller that will give them up before it sleeps.
    pub fn enter_polling_mode(&mut self) {
        self.polling_mode.cheapen();
        self.credit(true, true);
    }

    #[cold]
    fn earn(&mut self, role: Role) {
        if self.polling_mode.earn(role, &self.links.watch) {
            self.attend(role);
        }
    }

    /// Tells peers that they need not wake anyone for this role.
    pub fn attend(&self, role: Role) {
        self.links
            .need_wakeup_flags(role)
            .for_each(|need_wakeup| need_wakeup.attend(self.cx.common.barrier));
    }

    /// Ends the leases, and says whether any was held. If so, [`Self::park`] must follow.
    pub fn leave_polling_mode(&mut self, price: u8) -> bool {
        self.polling_mode.end(price, &self.links.watch)
    }

    /// Asks peers to wake the background thread for each role that is not leased, then looks
    /// once more. If that finds work there may be more, and the caller must come back.
    pub fn park(&mut self) -> bool {
        let roles = Role::BOTH.into_iter().filter(|&role| !self.polling_mode.holds(role));
        let heavy = roles
            .flat_map(|role| self.links.need_wakeup_flags(role))
            .fold(false, |heavy, word| heavy | word.retire());
        NeedWakeup::settle(self.cx.common.barrier, heavy);
        if !self.links.watch.holds_any() {
            self.await_packets();
        }
        self.count_cross_memory_writes();
        self.run()
    }

    /// Counts what has happened unseen: answers that nobody awaits, and WRITEs through inlets.
    pub fn update_counters(&mut self) {
        self.collect_all(true);
        self.count_cross_memory_writes();
    }

    pub fn count_cross_memory_writes(&mut self) {
        self.links
            .inbound
            .iter_mut()
            .for_each(|(_, link)| link.count_cross_memory_writes(&mut self.cx));
    }

    /// Hands the engine to the background thread, since the program may be about to sleep.
    pub fn surrender(&mut self) {
        if self.leave_polling_mode(PollingMode::AFTER_ARMING) && self.park() && self.run() {
            self.links.watch.wake(Wake::TAKE_OVER);
        }
    }
}
