//! Decides when rules fire, and tracks the device-wide conditions that they cause.

use super::{FIRED_FOLDER, Injector};
use crate::faults::chaos::{Chaos, Stream, seeded_rng};
use crate::faults::port_state::PortStateLocks;
use crate::faults::rule::{Condition, Effect, Frequency, Rule};
use crate::faults::values::Trigger;
use bnxt_re_backend::{AsyncEvent, Call, Identity, QpNum, Refusal, RuleNumber};
use bnxt_re_emulator::hooks::{QpView, Timers};
use bnxt_re_os::uncancelled;
use std::collections::BTreeMap;
use std::sync::{Mutex, PoisonError};
use std::time::{Duration, Instant};

/// The burst allowed under a bandwidth cap after an idle period, as transmission time.
const BURST: Duration = Duration::from_micros(500);

/// Matches of `open_device`, by device, initial rule set and rule id. They must outlive each NIC.
static OPEN_COUNTS: Mutex<BTreeMap<String, u64>> = Mutex::new(BTreeMap::new());

/// A rule that has been added to a NIC.
pub struct ActiveRule {
    rule: Rule,
    /// Unlike `number`, an id is not reused after the rules are cleared.
    id: u64,
    number: RuleNumber,
    seed: u64,
    /// The events that have matched the rule, for each QP. Control calls count under `None`.
    matches: BTreeMap<Option<QpNum>, u64>,
    pub fired: u64,
    /// The rule's `after` timer is running.
    is_pending: bool,
    /// The value of `fired` when the rule's condition began.
    began: u64,
}

impl ActiveRule {
    /// Counts an event if the rule applies to the device and the QP. Returns whether the rule fires.
    fn count_event(&mut self, qp: Option<&QpView<'_>>, injector: &Injector) -> bool {
        let (rule, identity) = (&self.rule, injector.identity);
        // The QP's creation order gives each QP an independent, repeatable random sequence.
        let (number, nth_qp) = (qp.map(|qp| qp.number), qp.map_or(0, |qp| qp.nth));
        if !rule.applies_to(injector.host, identity)
            || rule.qp.is_some_and(|wanted| Some(wanted) != number)
            || rule.nth_qp.is_some_and(|wanted| wanted != nth_qp)
        {
            return false;
        }
        let mut open_counts;
        let count = if rule.on == Some(Trigger::Call(Call::OpenDevice)) {
            open_counts = OPEN_COUNTS.lock().unwrap_or_else(PoisonError::into_inner);
            open_counts.entry(format!("{identity}: {}: {}", injector.initial, self.id)).or_default()
        } else {
            self.matches.entry(number).or_default()
        };
        *count += 1;
        match rule.frequency {
            Frequency::Nth(nth) => *count == nth,
            Frequency::Every(period) => count.is_multiple_of(period),
            Frequency::Probability(p) => {
                seeded_rng(identity, [self.seed, self.number.0.into(), nth_qp, *count]).f64() < p
            }
        }
    }
}

/// A rule's id and, if the timer ends a condition, the rule's `began`. `None` begins the condition.
type RuleTimer = (u64, Option<u64>);

#[derive(Default)]
pub struct State {
    pub rules: Vec<ActiveRule>,
    next_id: u64,
    pub chaos: Chaos,
    /// The conditions in force, by rule id.
    conditions: BTreeMap<u64, (RuleNumber, Condition)>,
    /// The port state that the last async event reported.
    was_port_down: bool,
    /// The rule that caused a fatal device error.
    pub fatal: Option<RuleNumber>,
    pub has_failed_qps: bool,
    /// When the bytes already sent under a bandwidth cap will have left.
    busy_until: Option<Instant>,
    /// Created with the first rule, so that a NIC without rules needs no descriptors for them.
    pub timers: Option<Timers<RuleTimer>>,
    pub port_locks: Option<PortStateLocks>,
}

impl State {
    /// Adds a rule. A rule with no trigger fires at once.
    pub fn add(&mut self, rule: &Rule, seed: u64, injector: &Injector) {
        let fires_now = rule.on.is_none() && rule.applies_to(injector.host, injector.identity);
        let (at, rule, id) = (self.rules.len(), rule.clone(), self.next_id);
        let number = RuleNumber(at as u32 + 1);
        let (matches, fired, is_pending, began) = Default::default();
        self.rules.push(ActiveRule { rule, id, number, seed, matches, fired, is_pending, began });
        self.next_id += 1;
        if fires_now {
            self.fire(at, injector);
        }
    }

    pub fn clear(&mut self, injector: &Injector) {
        (self.rules, self.chaos.seed, self.conditions) = Default::default();
        self.busy_until = None;
        self.publish_port_state(injector);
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
        let ActiveRule { ref rule, id, ref mut is_pending, .. } = self.rules[at];
        match (rule.effect, &mut self.timers) {
            (Effect::Device(_), Some(timers)) if !rule.after.is_zero() => {
                if !std::mem::replace(is_pending, true) {
                    timers.start(rule.after, (id, None));
                }
            }
            _ => self.take_effect(at, injector),
        }
    }

    fn take_effect(&mut self, at: usize, injector: &Injector) {
        let active = &mut self.rules[at];
        let ActiveRule { rule: Rule { effect, duration, .. }, id, number, .. } = *active;
        if let Effect::Device(Condition::Partition(sides)) = effect
            && !sides.iter().any(|side| side.matches(injector.identity))
        {
            return;
        }
        (active.fired, active.is_pending) = (active.fired + 1, false);
        let is_initial = id < injector.initial.rules.len() as u64;
        if let (1, true, Some(reports)) = (active.fired, is_initial, &injector.reports) {
            let folder = reports.join(FIRED_FOLDER).join(number.0.to_string());
            // On failure, the launcher merely reports that the rule never fired.
            let _ = uncancelled(|| std::fs::create_dir_all(folder));
        }
        let (Effect::Device(condition), Some(timers)) = (effect, &mut self.timers) else { return };
        match condition {
            Condition::PortUp => self.conditions.retain(|_, (_, it)| *it != Condition::PortDown),
            // A timer fails the QPs, since only the progress thread can take every engine's lock.
            Condition::Fatal if self.fatal.is_none() => {
                self.fatal = Some(number);
                timers.start(Duration::ZERO, (id, Some(0)));
            }
            Condition::Fatal => {}
            _ => {
                let is_new = self.conditions.insert(id, (number, condition)).is_none();
                if let Some(duration) = duration.filter(|_| is_new) {
                    active.began = active.fired;
                    timers.start(duration, (id, Some(active.began)));
                }
            }
        }
        self.publish_port_state(injector);
    }

    /// Handles an expired timer, and returns the condition that has ended, if any.
    pub fn expire(&mut self, (id, began): RuleTimer, injector: &Injector) -> Option<Condition> {
        let at = self.rules.iter().position(|rule| rule.id == id)?;
        if began.is_none() {
            self.take_effect(at, injector);
        }
        if began != Some(self.rules[at].began) {
            return None;
        }
        let (_, ended) = self.conditions.remove(&id)?;
        self.busy_until.take_if(|_| matches!(ended, Condition::Bandwidth(_)));
        self.publish_port_state(injector);
        Some(ended)
    }

    fn publish_port_state(&mut self, injector: &Injector) {
        let is_down = self.port_down().is_some();
        // Sysfs changes first, since a thread that the event wakes may read it.
        self.port_locks.iter().for_each(|locks| locks.set_down(is_down || self.fatal.is_some()));
        if std::mem::replace(&mut self.was_port_down, is_down) != is_down {
            let event = if is_down { AsyncEvent::PortDown } else { AsyncEvent::PortActive };
            injector.events.push(event);
        }
    }

    fn port_down(&self) -> Option<RuleNumber> {
        self.conditions.values().find(|(_, it)| *it == Condition::PortDown).map(|&(rule, _)| rule)
    }

    /// The reason, if any, that no traffic passes between this NIC and a peer.
    pub fn link_fault(&self, own: Identity, peer: Option<Identity>) -> Option<Refusal> {
        if let Some(rule) = self.fatal.or(self.port_down()) {
            return Some(Refusal::PortDown { at: own, rule });
        }
        self.conditions.values().find_map(|&(rule, it)| {
            let (Condition::Partition([one, other]), peer) = (it, peer?) else { return None };
            let separates = |a, b| one.matches(a) && other.matches(b);
            (separates(own, peer) || separates(peer, own)).then_some(Refusal::Partitioned(rule))
        })
    }

    /// The lowest bandwidth cap in force, in bytes per second.
    pub fn bandwidth(&self) -> Option<f64> {
        let caps = self.conditions.values().filter_map(|(_, condition)| match condition {
            Condition::Bandwidth(rate) => Some(*rate),
            _ => None,
        });
        caps.reduce(f64::min)
    }

    /// Charges bytes to the bandwidth cap, if any, and returns how long the sender must wait.
    pub fn rate_limit(&mut self, bytes: u32) -> Option<Duration> {
        let busy_until = self.busy_until.take();
        let transmission = Duration::from_secs_f64(f64::from(bytes) / self.bandwidth()?);
        let now = Instant::now();
        let start = busy_until.map_or(now, |until| until.max(now - BURST));
        Some(*self.busy_until.insert(start + transmission) - now)
    }
}
