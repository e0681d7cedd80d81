//! What the rules do to a QP's requests and receives.

use super::chaos::Whim;
use super::injector::{Occasions, State};
use super::rule::{Effect, Rule, takes_receive};
use super::words::Trigger;
use crate::context::Context;
use crate::engine::Engine;
use crate::links::{Links, Sender};
use crate::qp::Qp;
use crate::requester::Stop;
use crate::responder::{Verdict, refuse};
use crate::transport::shm::{FRAGMENT_BYTES, Fragment, MAX_FRAGMENT_BYTES, Route, Tag};
use bnxt_re_backend::{Cause, Identity, Refusal, RuleNumber, Transport};
use bnxt_re_hw::{RequesterStatus, WqeType};
use std::time::Duration;

/// How long to wait for a new peer to say who it is, while there is a partition.
const INTRODUCTION: Duration = Duration::from_millis(1);

/// Set in the slot of the alarm that ends a hold, to tell it from its QP's.
const HOLD: u32 = 1 << 30;

/// What is in store for one request, or for one receive.
#[derive(Clone, Copy)]
enum InjectedError {
    Status(RequesterStatus, RuleNumber),
    /// RNR NAKs still to come.
    Rnr(u64),
}

/// One QP's dealings with the rules.
#[derive(Default)]
pub struct FaultState {
    occasions: Occasions,
    pub(super) whim: Whim,
    /// The first WQE that has not been judged. Resending judges none again.
    unjudged: Option<u32>,
    /// These are for the WQE that was judged last. None follows it until they are spent.
    delay: Duration,
    injected: Option<InjectedError>,
    /// Whether the fragment at the cursor has been booked against a bandwidth cap.
    is_booked: bool,
    /// The last message that was judged as it arrived, and what became of it.
    arrival: Option<Route>,
    injected_on_receive: Option<InjectedError>,
}

impl FaultState {
    /// The QP is about to send afresh.
    pub fn restart(&mut self) {
        (self.unjudged, self.delay, self.injected, self.arrival) = Default::default();
    }
}

fn is_remote(status: RequesterStatus) -> bool {
    use RequesterStatus as S;
    matches!(status, S::REMOTE_INVALID_REQUEST | S::REMOTE_ACCESS | S::REMOTE_OPERATION)
}

/// Whether a request can have an effect. Nobody answers a datagram, a bind or an invalidation.
fn can_have(effect: Effect, kind: WqeType, transport: Transport) -> bool {
    use RequesterStatus as S;
    let is_answered =
        transport == Transport::Rc && (kind.is_send() || kind.is_write() || kind.fetches());
    match effect {
        Effect::Rnr(_) | Effect::Status(S::RNR_RETRIES_EXCEEDED) => {
            is_answered && takes_receive(kind)
        }
        Effect::Status(S::RETRIES_EXCEEDED | S::BAD_RESPONSE) => is_answered,
        Effect::Status(status) => is_answered || !is_remote(status),
        Effect::Packet(_) => false,
        _ => true,
    }
}

impl Engine {
    /// Ends the hold that an alarm is for, if it is for one.
    pub fn on_hold_alarm(&mut self, alarm: Sender) {
        let slot = (alarm.qp() ^ HOLD) as usize;
        if let Some(qp) = self.qps.get_mut(slot).filter(|qp| qp.sq.hold == Some(alarm)) {
            qp.end_hold(&mut self.links, &mut self.cx);
        }
    }

    /// Lets go of the QPs that wait for a bandwidth cap, or of all that wait.
    pub(super) fn end_holds(&mut self, all: bool) {
        for (_, qp) in self.qps.iter_mut().filter(|(_, qp)| qp.sq.hold.is_some()) {
            if std::mem::take(&mut qp.fault_state().is_booked) || all {
                qp.end_hold(&mut self.links, &mut self.cx);
            }
        }
        self.settle();
    }
}

impl Qp {
    fn end_hold(&mut self, links: &mut Links, cx: &mut Context) {
        self.sq.hold = None;
        self.sq.configure(&self.attributes, self.state);
        self.transmit(links, cx);
    }

    fn fault_state(&mut self) -> &mut FaultState {
        self.fault_state.get_or_insert_default()
    }

    /// The effects of the rules that fire on this occasion.
    pub(super) fn effects(
        &mut self,
        suits: impl Fn(&Rule) -> bool,
        state: &mut State,
        cx: &Context,
    ) -> Vec<(RuleNumber, Effect)> {
        let (number, nth) = (self.number, self.nth);
        let suits = |rule: &Rule| {
            suits(rule)
                && rule.qp.is_none_or(|qp| qp == number)
                && rule.nth_qp.is_none_or(|wanted| wanted == nth)
        };
        state.judge(suits, &mut self.fault_state().occasions, nth, &cx.common)
    }

    /// The first doom, and all the delay, among those.
    fn judge(
        &mut self,
        suits: impl Fn(&Rule) -> bool,
        state: &mut State,
        cx: &Context,
    ) -> (Option<InjectedError>, Duration) {
        let (mut injected, mut delay) = (None, Duration::ZERO);
        for (rule, effect) in self.effects(suits, state, cx) {
            match effect {
                Effect::Status(status) => {
                    _ = injected.get_or_insert(InjectedError::Status(status, rule))
                }
                Effect::Rnr(times) => _ = injected.get_or_insert(InjectedError::Rnr(times)),
                Effect::Delay(more) => delay += more,
                Effect::Errno(_) | Effect::Device(_) | Effect::Packet(_) => {}
            }
        }
        (injected, delay)
    }

    /// Comes before each fragment that a watched QP sends.
    #[inline(never)]
    pub fn apply_faults(&mut self, links: &mut Links, cx: &mut Context) -> Result<(), Stop> {
        let at = self.sq.next;
        let (true, Ok(wqe)) = (cx.common.injector.is_used(), self.sq.wqe_at(at.wqe.slot())) else {
            return Ok(());
        };
        let (kind, length, transport) = (wqe.kind, wqe.header.length(), self.transport);
        let (index, after) = (at.wqe.index(), self.sq.index_after(at.wqe.index()));
        let common = cx.common.clone();
        let mut state = common.injector.lock();
        if at.offset == 0 && self.fault_state().unjudged.is_none_or(|first| first == index) {
            let suits = |rule: &Rule| {
                matches!(rule.on, Some(Trigger::Request(of)) if of.is_empty() || of.contains(&kind))
                    && can_have(rule.effect, kind, transport)
            };
            let (injected, delay) = self.judge(suits, &mut state, cx);
            let dawdle = state.chaos.map(|seed| self.dawdle(seed, kind, cx)).unwrap_or_default();
            let fault_state = self.fault_state();
            (fault_state.unjudged, fault_state.injected, fault_state.delay) =
                (Some(after), injected, delay + dawdle);
        }
        let is_newest = self.fault_state().unjudged == Some(after);
        if is_newest && !self.fault_state().delay.is_zero() {
            let delay = std::mem::take(&mut self.fault_state().delay);
            return self.hold(delay, cx);
        }
        let is_between = transport == Transport::Rc && at.offset == 0 && self.sq.link.is_some();
        if is_between && common.wants_packets() {
            self.await_answers()?;
            self.sq.link = None;
        }
        let leaves = kind.is_send() || kind.is_write() || kind.fetches();
        let link = self.sq.link.and_then(|link| links.outbound.get_mut(link as usize));
        if let Some(link) = link.filter(|_| leaves && transport == Transport::Rc) {
            let peer = link.channel.peer();
            if let Some(refusal) = state.obstacle(common.identity, peer) {
                drop(state);
                self.await_answers()?;
                self.on_refusal(at, refusal, cx);
                return Err(Stop::Handled);
            }
            if peer.is_none() && state.is_partitioned() {
                return self.hold(INTRODUCTION, cx);
            }
        }
        if let Some(injected) = self.fault_state().injected.filter(|_| is_newest) {
            drop(state);
            return self.meet(injected, kind, links, cx);
        }
        if leaves && !std::mem::replace(&mut self.fault_state().is_booked, true) {
            let left = length.saturating_sub(at.offset);
            let wait = state.book(match self.sq.send_window {
                Some(_) => left.min(self.packet_span(kind)),
                None if left <= MAX_FRAGMENT_BYTES => left,
                None => FRAGMENT_BYTES,
            });
            if !wait.is_zero() {
                return self.hold(wait, cx);
            }
        }
        Ok(())
    }

    /// Follows each fragment that a watched QP has sent.
    pub fn on_fragment_sent(&mut self) {
        self.fault_state.iter_mut().for_each(|fault_state| fault_state.is_booked = false);
    }

    fn await_answers(&self) -> Result<(), Stop> {
        if self.sq.in_flight == 0 { Ok(()) } else { Err(Stop::Wait) }
    }

    /// Sends nothing for a while.
    fn hold(&mut self, delay: Duration, cx: &mut Context) -> Result<(), Stop> {
        let alarm = Sender::new().with_qp(self.slot | HOLD).with_attempt(cx.next_attempt());
        (self.sq.hold, self.sq.open) = (Some(alarm), false);
        cx.timers.start(delay, alarm);
        Err(Stop::Handled)
    }

    /// Fails the request at the cursor in its turn, or has the peer refuse it.
    fn meet(
        &mut self,
        injected: InjectedError,
        kind: WqeType,
        links: &mut Links,
        cx: &mut Context,
    ) -> Result<(), Stop> {
        self.await_answers()?;
        let (status, rule) = match injected {
            InjectedError::Status(RequesterStatus::FLUSHED, rule) => {
                let cause = Cause::Injected { status: RequesterStatus::FLUSHED, rule };
                self.fail_fatally(cause, cx);
                return Err(Stop::Handled);
            }
            InjectedError::Status(status, rule) if !is_remote(status) => {
                return Err(Cause::Injected { status, rule }.into());
            }
            InjectedError::Status(status, rule) => (status, rule),
            InjectedError::Rnr(_) => (RequesterStatus::RNR_RETRIES_EXCEEDED, RuleNumber(0)),
        };
        if self.sq.link.is_none() && self.sq.send_window.is_none() {
            // Whatever comes of this, the request must come this way again.
            return self.connect(links, cx).and_then(|()| self.apply_faults(links, cx));
        }
        let link = self.sq.link.and_then(|link| links.outbound.get_mut(link as usize));
        link.as_ref().map(|link| link.ring.reserve(0).ok_or(Stop::Wait)).transpose()?;
        if let InjectedError::Rnr(times) = injected {
            self.fault_state().injected = (times > 1).then(|| InjectedError::Rnr(times - 1));
        }
        let tag = Tag::new().with_kind(kind).with_mtu(self.sq.tag.mtu()).with_first(true);
        let fragment = Fragment {
            tag: tag.with_injected(true).with_after_direct(self.sq.tag.after_direct()),
            route: self.sq.next.route,
            immediate: status.0.into(),
            address: rule.0.into(),
            ..Fragment::default()
        };
        let Some(link) = link else {
            // No packet asks to be refused.
            self.on_refusal(self.sq.next, self.refusal_of(&fragment), cx);
            return Err(Stop::Handled);
        };
        self.emit(link, &fragment, self.sq.next, 0);
        link.announce();
        // Its refusal opens the queue again, or stops it.
        (self.sq.paused, self.sq.open) = (true, false);
        link.ring.expect_answers();
        Err(Stop::Handled)
    }

    /// What to answer to a fragment that is out of sequence, as a doomed one is.
    #[cold]
    pub fn refusal_of(&self, fragment: &Fragment) -> Refusal {
        let rule = RuleNumber(fragment.address as u32);
        match RequesterStatus(fragment.immediate as u8) {
            _ if !fragment.tag.injected() => Refusal::Malformed,
            RequesterStatus::RNR_RETRIES_EXCEEDED => self.not_ready(),
            status => Refusal::Injected { status, rule },
        }
    }

    /// Comes before each fragment that a watched QP is offered.
    #[inline(never)]
    pub fn obstruct(
        &mut self,
        Fragment { tag, route, .. }: Fragment,
        from: Option<Identity>,
        cx: &mut Context,
    ) -> Verdict {
        if !cx.common.injector.is_used() {
            return Ok(());
        }
        let common = cx.common.clone();
        let mut state = common.injector.lock();
        let transport = if tag.datagram() { Transport::Ud } else { Transport::Rc };
        let takes_one = takes_receive(tag.kind())
            && (tag.datagram() || if tag.kind().is_send() { tag.first() } else { tag.last() })
            && (tag.datagram() || route == self.rq.expected && !tag.injected())
            && self.check_open(transport).is_ok();
        // The engine completes those and then offers this again, which must count only once.
        if takes_one && cx.has_staged() {
            return refuse(self.not_ready());
        }
        if takes_one
            && state.obstacle(common.identity, from).is_none()
            && (self.fault_state().arrival.replace(route) != Some(route) || tag.datagram())
        {
            let (injected, _) =
                self.judge(|rule| rule.on == Some(Trigger::Receive), &mut state, cx);
            self.fault_state().injected_on_receive = injected;
        }
        state.obstacle(common.identity, from).map_or(Ok(()), refuse)?;
        drop(state);
        match self.fault_state().injected_on_receive.filter(|_| takes_one) {
            None => Ok(()),
            Some(InjectedError::Rnr(times)) => {
                self.fault_state().injected_on_receive =
                    (times > 1).then(|| InjectedError::Rnr(times - 1));
                refuse(self.not_ready())
            }
            Some(InjectedError::Status(status, rule)) => {
                self.take_receive(cx)?;
                let status = match status {
                    RequesterStatus::LOCAL_LENGTH => RequesterStatus::REMOTE_INVALID_REQUEST,
                    _ => RequesterStatus::REMOTE_OPERATION,
                };
                refuse(Refusal::Injected { status, rule })
            }
        }
    }
}
