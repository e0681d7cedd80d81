//! A NIC's rules, and deciding when they fire.

mod conditions;
mod nic;

use super::port_notice::PortNotice;
use super::rule::{Condition, Effect, Rule, When};
use super::words::Trigger;
use crate::common::Common;
use crate::timers::Timers;
use bnxt_re_backend::{Call, Error, Identity, Result, RuleNumber};
use bnxt_re_os::sync::{Mutex, MutexGuard, lock};
use bnxt_re_os::uncancelled;
use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

const FIRED_FOLDER: &str = "fired";

/// How often each rule has had occasion to fire, for one QP or for a NIC's calls.
pub type Occasions = BTreeMap<u64, u64>;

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
pub struct State {
    rules: Vec<Armed>,
    rules_ever: u64,
    pub chaos: Option<u64>,
    calls: Occasions,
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

/// Its lock is taken last of all.
#[derive(Default)]
pub struct Injector {
    state: Mutex<State>,
    is_used: AtomicBool,
    harms_packets: AtomicBool,
}

/// A generator that only these values decide, with a NIC's rank and name.
pub fn dice(of: Identity, values: impl IntoIterator<Item = u64>) -> fastrand::Rng {
    let values = [of.rank.map_or(u64::MAX, u64::from), of.device.into()].into_iter().chain(values);
    let stir = |seed, value| fastrand::Rng::with_seed(seed ^ value).u64(..);
    fastrand::Rng::with_seed(values.fold(0, stir))
}

/// How often this process has opened each device with each set of rules.
static OPENINGS: std::sync::Mutex<BTreeMap<String, Occasions>> =
    std::sync::Mutex::new(BTreeMap::new());

impl Injector {
    pub fn lock(&self) -> MutexGuard<'_, State> {
        lock(&self.state)
    }

    /// Whether it has ever had a rule, or chaos.
    #[inline]
    pub fn is_used(&self) -> bool {
        self.is_used.load(Relaxed)
    }

    /// Whether it has ever had a rule about packets.
    pub fn harms_packets(&self) -> bool {
        self.harms_packets.load(Relaxed)
    }

    pub fn on_call(&self, call: Call, common: &Common) -> Result<()> {
        let mut state = self.lock();
        let mut calls = std::mem::take(&mut state.calls);
        let suits = |rule: &Rule| rule.on == Some(Trigger::Call(call));
        let effects = if call == Call::OpenDevice {
            let mut openings = OPENINGS.lock().unwrap_or_else(std::sync::PoisonError::into_inner);
            let alike =
                openings.entry(format!("{}: {}", common.identity, common.diagnostics.faults));
            state.judge(suits, alike.or_default(), 0, common)
        } else {
            state.judge(suits, &mut calls, 0, common)
        };
        state.calls = calls;
        // A program must still be able to look at a dead device, and to clean up.
        let fatal = state.fatal.filter(|_| !call.is_teardown() && !call.is_query());
        drop(state);
        for (rule, effect) in effects {
            match effect {
                Effect::Delay(delay) => uncancelled(|| std::thread::sleep(delay)),
                Effect::Errno(errno) => return Err(Error::Injected { call, errno, rule }),
                _ => {}
            }
        }
        fatal.map_or(Ok(()), |rule| Err(Error::DeviceFailed(rule)))
    }
}

impl State {
    /// Counts an occasion for each rule that `suits` it, and gives the effects of those that
    /// fire. `nth_qp` keeps one QP's luck apart from another's.
    pub(super) fn judge(
        &mut self,
        suits: impl Fn(&Rule) -> bool,
        occasions: &mut Occasions,
        nth_qp: u64,
        common: &Common,
    ) -> Vec<(RuleNumber, Effect)> {
        let mut effects = Vec::new();
        for at in 0..self.rules.len() {
            let Armed { ref rule, id, number, seed, .. } = self.rules[at];
            if !suits(rule) || !rule.parties.iter().all(|it| it.includes(common.identity)) {
                continue;
            }
            let count = occasions.entry(id).or_default();
            *count += 1;
            let fires = match rule.when {
                When::Nth(nth) => *count == nth,
                When::Every(period) => count.is_multiple_of(period),
                When::Probability(p) => {
                    dice(common.identity, [seed, number.0.into(), nth_qp, *count]).f64() < p
                }
            };
            if fires {
                effects.push((number, rule.effect));
                self.fire(at, common);
            }
        }
        effects
    }

    fn fire(&mut self, at: usize, common: &Common) {
        let Armed { ref rule, id, ref mut is_pending, .. } = self.rules[at];
        match (rule.effect, &mut self.timers) {
            (Effect::Device(_), Some(timers)) if !rule.after.is_zero() => {
                if !std::mem::replace(is_pending, true) {
                    timers.start(rule.after, (id, None));
                }
            }
            _ => self.take_effect(at, common),
        }
    }

    fn take_effect(&mut self, at: usize, common: &Common) {
        let was_down = self.port_down().is_some();
        let armed = &mut self.rules[at];
        if let Effect::Device(Condition::Partition(sides)) = armed.rule.effect
            && !sides.iter().any(|side| side.includes(common.identity))
        {
            return;
        }
        (armed.fired, armed.is_pending) = (armed.fired + 1, false);
        let is_from_opening = armed.id < common.diagnostics.faults.rules.len() as u64;
        if let (1, true, Some(reports)) =
            (armed.fired, is_from_opening, &common.diagnostics.reports)
        {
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
        self.announce_port(was_down, common);
    }
}

/// The numbers of the rules that have fired in any process that left its reports in a folder.
pub fn fired_rules(reports: &Path) -> BTreeSet<usize> {
    let entries = std::fs::read_dir(reports.join(FIRED_FOLDER)).into_iter().flatten().flatten();
    entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok()).collect()
}
