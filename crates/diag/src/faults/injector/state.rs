//! Fires a context's rules, and raises the events of the conditions that they cause.

use super::Injector;
use super::active_rule::ActiveRule;
use super::following::Following;
use super::removal::RemovalObserver;
use crate::faults::chaos::{Chaos, Stream};
use crate::faults::device_state::PortView;
use crate::faults::rule::{Condition, Effect, Rule};
use crate::faults::timeline::{Period, Step, Timeline, now};
use bnxt_re_backend::{AsyncEvent, Identity, QpNum, Refusal, RuleNumber};
use bnxt_re_emulator::hooks::{QpView, Timers};
use std::collections::BTreeSet;
use std::time::{Duration, Instant};

/// What has ended a context for good.
#[derive(Clone, Copy)]
pub struct Failure {
    pub rule: RuleNumber,
    /// If the device has been removed, the id of that removal.
    pub removal: Option<u64>,
    is_shared: bool,
}

#[derive(Default)]
pub struct State {
    pub rules: Vec<ActiveRule>,
    /// The id of the next rule that is not shared.
    pub next_id: u64,
    pub chaos: Chaos,
    pub timeline: Timeline,
    pub following: Following,
    /// The port state that the last async event reported.
    was_port_down: bool,
    port_view: Option<PortView>,
    pub failure: Option<Failure>,
    pub has_failed_qps: bool,
    pub removal_observer: Option<std::sync::Arc<dyn RemovalObserver>>,
    /// A cap or a delay has ended, and traffic may still be waiting for it.
    pub must_cancel_delays: bool,
    /// Created with the first rule, so that a NIC without rules needs no descriptors for them.
    pub timers: Option<Timers<Duration>>,
    /// The times for which a timer is running.
    alarms: BTreeSet<Duration>,
}

impl State {
    /// The number for the next rule of this context's own.
    pub fn next_number(&self) -> RuleNumber {
        RuleNumber(self.rules.iter().map(|rule| rule.number.0).max().unwrap_or(0) + 1)
    }

    /// Adds a rule of this context's own. A rule with no trigger fires at once.
    pub fn add(&mut self, rule: &Rule, number: RuleNumber, seed: u64, injector: &Injector) {
        let fires_now = rule.on.is_none() && rule.applies_to(injector.host, injector.identity);
        let (rule, id, (matches, fired, is_shared)) =
            (rule.clone(), self.next_id, Default::default());
        self.rules.push(ActiveRule {
            rule,
            id,
            number,
            seed,
            time: now(),
            is_shared,
            matches,
            fired,
        });
        self.next_id += 1;
        if fires_now {
            self.fire(self.rules.len() - 1, injector);
        }
    }

    /// Removes this context's own rules.
    pub fn clear(&mut self, injector: &Injector) {
        self.chaos.seed = None;
        self.rules.retain(|rule| rule.is_shared);
        self.timeline.0.retain(|period| period.shared.is_some());
        self.advance(injector);
    }

    pub fn remove_qp(&mut self, qp: QpNum) {
        self.rules.iter_mut().for_each(|rule| _ = rule.matches.remove(&Some(qp)));
        self.chaos.decisions.remove(&Stream::Requests(qp));
    }

    /// Counts an event on a QP, or a control call, against each rule that passes `filter`. Returns
    /// the effects of the rules that fire.
    pub fn evaluate(
        &mut self,
        qp: Option<&QpView<'_>>,
        filter: impl Fn(&Rule) -> bool,
        injector: &Injector,
    ) -> Vec<(RuleNumber, Effect)> {
        let mut effects = Vec::new();
        for at in 0..self.rules.len() {
            let active = &mut self.rules[at];
            if filter(&active.rule) && active.count_event(qp, injector) {
                effects.push((active.number, active.rule.effect));
                self.fire(at, injector);
            }
        }
        effects
    }

    fn fire(&mut self, at: usize, injector: &Injector) {
        let active = &mut self.rules[at];
        let ActiveRule { ref rule, id, number, is_shared, .. } = *active;
        let Effect::Device(condition) = rule.effect else { return active.count_firing(injector) };
        let Some(period) = Period::new(rule, (id, number), now(), injector.identity) else {
            return;
        };
        let is_immediate = rule.after.is_zero();
        let is_up_already = condition == Condition::PortUp && !self.was_port_down && is_immediate;
        // Firing again neither restarts `after` nor prolongs `for`.
        if is_up_already || self.timeline.0.iter().any(|period| period.rule == id) {
            if is_immediate {
                active.count_firing(injector);
            }
            return;
        }
        if !(is_shared && self.share_firing(id, injector)) {
            self.timeline.0.push(period);
        }
        self.advance(injector);
        // Only the progress thread can take every engine's lock.
        if self.must_cancel_delays || self.failure.is_some() && !self.has_failed_qps {
            self.set_alarm(Duration::ZERO);
        }
    }

    /// Brings the conditions up to date as a device opens. What came before raises no event.
    pub fn catch_up(&mut self, injector: &Injector) {
        let now = now();
        while self.step(now, injector) {}
        self.was_port_down = self.port_down().is_some();
    }

    /// Begins and ends the conditions that are due, with their events.
    pub fn advance(&mut self, injector: &Injector) {
        let now = now();
        self.publish(injector);
        while self.step(now, injector) {
            self.publish(injector);
        }
        self.timeline.next_change().inspect(|&time| self.set_alarm(time));
    }

    fn step(&mut self, now: Duration, injector: &Injector) -> bool {
        let (caps, delay) = (self.timeline.caps(), self.timeline.delay());
        let step = self.timeline.step(now);
        self.must_cancel_delays |= self.timeline.caps() < caps || self.timeline.delay() < delay;
        if let Some(Step::Began(id)) = step
            && let Some(rule) = self.rules.iter_mut().find(|rule| rule.id == id)
        {
            rule.count_firing(injector);
        }
        step.is_some()
    }

    /// A context fails only once, but a device that has failed can still be removed.
    fn note_failure(&mut self) {
        let removed = self.timeline.find(&[Condition::Removed]);
        let new = match self.failure {
            None => removed.or(self.timeline.find(&[Condition::Fatal])),
            Some(failure) => removed.filter(|_| failure.removal.is_none()),
        };
        let Some(&Period { number, shared, rule, .. }) = new else { return };
        let removal = removed.map(|_| shared.unwrap_or(rule));
        self.failure = Some(Failure { rule: number, removal, is_shared: shared.is_some() });
        self.has_failed_qps = false;
    }

    fn publish(&mut self, injector: &Injector) {
        self.note_failure();
        // Sysfs changes first, since a thread that the event wakes may read it. Without rules of the
        // context's own, sysfs needs only the shared ones.
        let has_failed_alone = self.failure.is_some_and(|failure| !failure.is_shared);
        let has_view = has_failed_alone || self.failure.is_none() && self.has_own_rules(injector);
        let shows_down = has_failed_alone || self.timeline.is_down();
        self.port_view = has_view.then(|| PortView::new(injector.identity, shows_down));
        let is_down = self.port_down().is_some();
        let has_changed = std::mem::replace(&mut self.was_port_down, is_down) != is_down;
        // A port whose interface is down stays down, whatever the rules do.
        let is_interface_up = || injector.nic.upgrade().is_some_and(|nic| nic.is_interface_up());
        if has_changed && self.failure.is_none() && is_interface_up() {
            let event = if is_down { AsyncEvent::PortDown } else { AsyncEvent::PortActive };
            injector.events.push(event);
        }
    }

    fn has_own_rules(&self, injector: &Injector) -> bool {
        !injector.initial.rules.is_empty() || self.rules.iter().any(|rule| !rule.is_shared)
    }

    fn set_alarm(&mut self, time: Duration) {
        if let Some(timers) = self.timers.as_mut().filter(|_| self.alarms.insert(time)) {
            timers.start(time.saturating_sub(now()), time);
        }
    }

    /// Takes the timers that have expired, so that their descriptor is no longer readable.
    pub fn take_alarms(&mut self) {
        let due = self.timers.as_mut().map(|timers| timers.take_due(Instant::now()));
        due.iter().flatten().for_each(|time| _ = self.alarms.remove(time));
    }

    fn port_down(&self) -> Option<RuleNumber> {
        self.timeline.find(&[Condition::PortDown]).map(|period| period.number)
    }

    /// The reason, if any, that no traffic passes between this NIC and a peer.
    pub fn link_fault(&self, own: Identity, peer: Option<Identity>) -> Option<Refusal> {
        match self.failure.map(|failure| failure.rule).or(self.port_down()) {
            Some(rule) => Some(Refusal::PortDown { at: own, rule }),
            None => self.timeline.partition(own, peer?),
        }
    }
}
