//! An engine: the loop that moves fragments and answers between its QPs and its lanes.

use super::common::Common;
use super::context::{Context, Deferred};
use super::datagram::record_drop;
use super::direct::catch_up;
use super::express::{BATCH, weight};
use super::lanes::{Lanes, Note};
use super::lease::{Leases, Role, Wake, Watch};
use super::qp::Qp;
use super::responder::refuse;
use super::wire::{Flight, Outbox};
use crate::control::{QpNum, QpState, Refusal, Result, Transport};
use crate::link::{Fragment, Presence, Tag};
use bnxt_re_hw::{Doorbell, WqeType};
use slab::Slab;
use std::sync::Arc;
use std::time::Instant;

pub struct Engine {
    pub qps: Slab<Qp>,
    pub lanes: Lanes,
    pub cx: Context,
    leases: Leases,
    /// Empty polls left before the next idle spell.
    pub until_spell: u32,
    /// Whether the last turn found no request.
    was_idle: bool,
    pub index: usize,
}

impl Engine {
    pub fn new(index: usize, common: Arc<Common>, watch: Arc<Watch>) -> Result<Self> {
        let (lanes, cx) = (Lanes::new(index as u8, watch), Context::new(common)?);
        Ok(Self {
            qps: Slab::new(),
            lanes,
            cx,
            leases: Leases::new(),
            until_spell: 1,
            was_idle: true,
            index,
        })
    }

    /// Acts on a send queue's doorbell.
    #[inline(always)]
    pub fn ring_send(&mut self, slot: usize, doorbell: Doorbell) {
        let Some(qp) = self.qps.get_mut(slot).filter(|qp| qp.number.0 == doorbell.id()) else {
            return;
        };
        if qp.sq.announce(doorbell.index()).is_ok() && !qp.may_use_inlet(&self.lanes) {
            if let Some(lane) =
                qp.send_short(&mut self.lanes, |announced, stride| announced == stride)
            {
                return lane.announce();
            }
            if qp.send_plain(&mut self.lanes, &mut self.cx).is_some()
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
        if announced.is_ok() && self.qps[slot].may_use_inlet(&self.lanes) {
            self.write_through_inlet(slot);
        }
        let qp = &mut self.qps[slot];
        if qp.sq.is_watched && self.cx.common.is_observed() {
            qp.show_sends(doorbell, &self.cx.common);
        }
        match announced {
            Err(fault) => qp.fail_fatally(qp.sq.malformed(fault), &mut self.cx),
            Ok(()) if qp.sq.open => qp.transmit(&mut self.lanes, &mut self.cx),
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
        if self.lanes.outbound.iter().any(|(_, lane)| lane.ring.is_half_full()) {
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
        if collected && !self.leases.holds(Role::Requester) {
            self.earn(Role::Requester);
        }
        if served && !self.leases.holds(Role::Responder) {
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
        let collected = self.collect_all(thorough);
        let mut served = false;
        for index in 0..self.lanes.inbound_end {
            if self.lanes.inbound.get(index).is_some_and(|lane| lane.ring.has_work()) {
                self.serve(index);
                served = true;
            }
        }
        self.was_idle = !served;
        if self.lanes.wire.is_some() {
            let (answers, requests) = self.poll_wire();
            return (collected | answers, served | requests);
        }
        (collected, served)
    }

    #[inline(always)]
    pub fn collect_all(&mut self, thorough: bool) -> bool {
        let mut collected = false;
        for index in 0..self.lanes.outbound_end {
            if self.lanes.outbound.get_mut(index).is_some_and(|lane| {
                lane.ring.is_waiting()
                    && (thorough || lane.ring.is_expecting())
                    && lane.ring.refresh()
            }) {
                self.collect(index);
                collected = true;
            }
        }
        collected
    }

    /// Takes the answers that a lane has found, and lets its waiting QPs go on.
    #[inline(never)]
    pub fn collect(&mut self, index: usize) {
        let lane = &mut self.lanes.outbound[index];
        let is_silent = |tag: Tag| !(tag.signalled() && tag.last() || tag.kind().fetches());
        let same_attempt = |a: &Note, b: &Note| a.sender == b.sender;
        while let Some(answer) = lane.ring.take_run(is_silent, same_attempt) {
            if let Some(qp) = answer.note.sender.find(&mut self.qps) {
                qp.on_answer(&answer, &mut self.cx);
            }
        }
        if !lane.waiters.is_empty() {
            self.resume_waiters(index);
        }
        self.settle();
    }

    #[inline(never)]
    fn resume_waiters(&mut self, index: usize) {
        for _ in 0..self.lanes.outbound[index].waiters.len() {
            let lane = &mut self.lanes.outbound[index];
            // The rest keep their places until there is room for any fragment.
            if lane.ring.reserve(crate::link::MAX_FRAGMENT_BYTES).is_none() {
                lane.ring.expect_answers();
                break;
            }
            if let Some(qp) =
                lane.waiters.pop_front().and_then(|slot| self.qps.get_mut(slot as usize))
            {
                qp.sq.waiting = false;
                qp.transmit(&mut self.lanes, &mut self.cx);
            }
        }
    }

    /// Serves a batch of a lane's fragments.
    #[inline(never)]
    pub fn serve(&mut self, index: usize) {
        let (lane, cx) = (&mut self.lanes.inbound[index], &mut self.cx);
        // The short ways check the route, so they decline a QP that has been found by mistake.
        let (tag, route) = lane.ring.glance();
        if let Some(qp) = self.qps.get_mut(cx.common.claimed_home(route.to()).slot) {
            let served = if tag.kind().is_send() {
                // A QP that has sent, and then waited for this, will probably reply. Its slot
                // is claimed meanwhile, and no time is spent on fetching the next to look at.
                let has_sent =
                    std::mem::replace(&mut qp.rq.route_sent, qp.sq.next.route) != qp.sq.next.route;
                let reply_lane = qp.sq.lane.filter(|_| has_sent && self.was_idle);
                let reply_lane = reply_lane.and_then(|lane| self.lanes.outbound.get(lane as usize));
                reply_lane.inspect(|lane| lane.ring.expect_send());
                if !has_sent {
                    lane.lag.let_stream_gain(&lane.ring, tag);
                }
                qp.receive_plain(&mut lane.ring, if reply_lane.is_some() { 1 } else { BATCH }, cx)
            } else {
                lane.lag.let_stream_gain(&lane.ring, tag);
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
                    if matches!(*refusal, Refusal::NotReady { .. }) && cx.has_staged() =>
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
                        self.revoke_grants_of(slot);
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
        if self.lanes.wire.is_some() {
            self.run();
        }
        self.sound_alarms(now);
    }

    pub fn sound_alarms(&mut self, now: Instant) {
        for alarm in self.cx.timers.take_due(now) {
            match alarm.find(&mut self.qps) {
                Some(qp) => qp.on_alarm(&mut self.lanes, &mut self.cx),
                None if alarm == Context::RELEASE => self.cx.release_held(),
                None if alarm == Outbox::ALARM => self.lanes.release_overtaken(&mut self.cx),
                None if alarm.qp() & Flight::ALARM != 0 => self.on_flight_alarm(alarm),
                None => self.on_hold_alarm(alarm),
            }
        }
        self.settle();
    }

    #[cold]
    fn earn(&mut self, role: Role) {
        if self.leases.earn(role, &self.lanes.watch) {
            self.attend(role);
        }
    }

    /// Tells peers that they need not wake anyone for this role.
    pub fn attend(&self, role: Role) {
        self.lanes.presences(role).for_each(|presence| presence.attend(self.cx.common.barrier));
    }

    /// Ends the leases, and says whether any was held. If so, [`Self::park`] must follow.
    pub fn end_leases(&mut self, price: u8) -> bool {
        self.leases.end(price, &self.lanes.watch)
    }

    /// Asks peers to wake the background thread for each role that is not leased, then looks
    /// once more. If that finds work there may be more, and the caller must come back.
    pub fn park(&mut self) -> bool {
        let roles = Role::BOTH.into_iter().filter(|&role| !self.leases.holds(role));
        let heavy = roles
            .flat_map(|role| self.lanes.presences(role))
            .fold(false, |heavy, word| heavy | word.retire());
        Presence::settle(self.cx.common.barrier, heavy);
        if !self.lanes.watch.holds_any() {
            self.await_packets();
        }
        self.count_inlet_writes();
        self.run()
    }

    pub fn count_inlet_writes(&mut self) {
        self.lanes.inbound.iter_mut().for_each(|(_, lane)| lane.count_inlet_writes(&mut self.cx));
    }

    /// Hands the engine to the background thread, since the program may be about to sleep.
    pub fn surrender(&mut self) {
        if self.end_leases(Leases::AFTER_ARMING) && self.park() && self.run() {
            self.lanes.watch.wake(Wake::TAKE_OVER);
        }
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
