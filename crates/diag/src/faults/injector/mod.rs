//! A NIC's fault rules, and deciding when they fire.

mod conditions;
mod hooks;
mod rules;

use super::Faults;
use super::chaos::{Chaos, seeded_rng};
use super::port_notice::PortNotice;
use super::rule::{Condition, Effect, Rule, When};
use bnxt_re_backend::{AsyncEvent, Error, EventQueue, Identity, QpNum, Result, RuleNumber};
use bnxt_re_emulator::Nic;
use bnxt_re_emulator::hooks::Timers;
use bnxt_re_os::sync::{Mutex, MutexGuard, lock};
use bnxt_re_os::uncancelled;
use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

const FIRED_FOLDER: &str = "fired";

/// How often each rule has had occasion to fire, for one QP or for a NIC's calls.
type Occasions = BTreeMap<u64, u64>;

/// A rule that a NIC has been given.
struct Armed {
    rule: Rule,
    /// No other rule of this NIC has had it.
    id: u64,
    number: RuleNumber,
    seed: u64,
    fired: u64,
    /// Whether its condition has been put off and has yet to begin.
    is_pending: bool,
    /// The firing that began its condition.
    began: u64,
}

/// A change that a rule has put off: its id and, if it ends the condition, what began that.
type Change = (u64, Option<u64>);

#[derive(Default)]
struct State {
    rules: Vec<Armed>,
    rules_ever: u64,
    chaos: Chaos,
    calls: Occasions,
    /// By QP number: its place among the NIC's QPs, and its occasions.
    qps: BTreeMap<QpNum, (u64, Occasions)>,
    /// The conditions that hold, by the id of their rule.
    holding: BTreeMap<u64, (RuleNumber, Condition)>,
    /// The rule that has killed the NIC, and whether its QPs have been told.
    fatal: Option<RuleNumber>,
    has_died: bool,
    /// When the bytes that have been sent under a cap will have left.
    busy_until: Option<Instant>,
    /// Made with the first rule, to spare other NICs the descriptor.
    timers: Option<Timers<Change>>,
    notice: Option<PortNotice>,
}

/// One NIC's fault rules.
pub struct Injector {
    state: Mutex<State>,
    nic: Weak<Nic>,
    identity: Identity,
    events: Arc<EventQueue<AsyncEvent>>,
    /// The faults that the NIC was opened with. A launcher is told which of their rules fire.
    initial: Faults,
    reports: Option<PathBuf>,
}

impl Injector {
    pub(crate) fn new(nic: &Arc<Nic>, initial: &Faults) -> Self {
        Self {
            state: Mutex::default(),
            nic: Arc::downgrade(nic),
            identity: nic.identity(),
            events: nic.events().clone(),
            initial: initial.clone(),
            reports: nic.outputs().reports.clone(),
        }
    }

    /// The injector of a NIC that [`Diagnostics::open`](crate::Diagnostics::open) has opened.
    pub fn of(nic: &Nic) -> Result<&Self> {
        nic.hooks()?.ok_or(Error::Unsupported("fault injection on a NIC without diagnostics"))
    }

    fn lock(&self) -> MutexGuard<'_, State> {
        lock(&self.state)
    }
}

impl State {
    /// Counts an occasion for each rule that `suits` it, and gives the effects of those that
    /// fire. `nth_qp` keeps one QP's luck apart from another's.
    fn evaluate(
        &mut self,
        suits: impl Fn(&Rule) -> bool,
        occasions: &mut Occasions,
        nth_qp: u64,
        injector: &Injector,
    ) -> Vec<(RuleNumber, Effect)> {
        let mut effects = Vec::new();
        for at in 0..self.rules.len() {
            let Armed { ref rule, id, number, seed, .. } = self.rules[at];
            if !suits(rule) || !rule.parties.iter().all(|it| it.includes(injector.identity)) {
                continue;
            }
            let count = occasions.entry(id).or_default();
            *count += 1;
            let fires = match rule.when {
                When::Nth(nth) => *count == nth,
                When::Every(period) => count.is_multiple_of(period),
                When::Probability(p) => {
                    seeded_rng(injector.identity, [seed, number.0.into(), nth_qp, *count]).f64() < p
                }
            };
            if fires {
                effects.push((number, rule.effect));
                self.fire(at, injector);
            }
        }
        effects
    }

    fn fire(&mut self, at: usize, injector: &Injector) {
        let Armed { ref rule, id, ref mut is_pending, .. } = self.rules[at];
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
        let was_down = self.port_down().is_some();
        let armed = &mut self.rules[at];
        if let Effect::Device(Condition::Partition(sides)) = armed.rule.effect
            && !sides.iter().any(|side| side.includes(injector.identity))
        {
            return;
        }
        (armed.fired, armed.is_pending) = (armed.fired + 1, false);
        let is_from_opening = armed.id < injector.initial.rules.len() as u64;
        if let (1, true, Some(reports)) = (armed.fired, is_from_opening, &injector.reports) {
            let folder = reports.join(FIRED_FOLDER).join(armed.number.0.to_string());
            // If this fails, the launcher only takes the rule for one that never fired.
            let _ = uncancelled(|| std::fs::create_dir_all(folder));
        }
        let (Effect::Device(condition), Some(timers)) = (armed.rule.effect, &mut self.timers)
        else {
            return;
        };
        match condition {
            Condition::PortUp => self.holding.retain(|_, (_, held)| *held != Condition::PortDown),
            // Only the background thread can take every engine's lock.
            Condition::Fatal if self.fatal.is_none() => {
                self.fatal = Some(armed.number);
                timers.start(Duration::ZERO, (armed.id, Some(0)));
            }
            Condition::Fatal => {}
            _ => {
                let is_new = self.holding.insert(armed.id, (armed.number, condition)).is_none();
                if let Some(lasts) = armed.rule.lasts.filter(|_| is_new) {
                    armed.began = armed.fired;
                    timers.start(lasts, (armed.id, Some(armed.began)));
                }
            }
        }
        self.announce_port(was_down, injector);
    }
}

/// The numbers of the rules that have fired in any process that left its reports in a folder.
pub fn fired_rules(reports: &Path) -> BTreeSet<usize> {
    let entries = std::fs::read_dir(reports.join(FIRED_FOLDER)).into_iter().flatten().flatten();
    entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok()).collect()
}
