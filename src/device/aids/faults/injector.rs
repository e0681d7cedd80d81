//! A NIC's rules: deciding when they fire, and the conditions that they leave it in.

use super::Faults;
use super::plan::MOST_RULES;
use super::rule::{Condition, Effect, Rule, When};
use super::words::Trigger;
use crate::control::{
    AsyncEvent, Call, Cause, Error, Identity, OsContext, QpNum, Refusal, Result, RuleNumber, within,
};
use crate::device::Nic;
use crate::device::background::Source;
use crate::device::common::Common;
use crate::device::timers::Timers;
use crate::memory::sync::{Mutex, MutexGuard, lock};
use crate::memory::uncancelled;
use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

/// What a capped device may send at once after a pause, as the time that it takes.
const BURST: Duration = Duration::from_micros(500);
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
            let alike = openings.entry(format!("{}: {}", common.identity, common.aids.faults));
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
        if let (1, true, Some(reports)) =
            (armed.fired, armed.id < common.first_rules(), &common.aids.reports)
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

    fn announce_port(&self, was_down: bool, common: &Common) {
        match (was_down, self.port_down().is_some()) {
            (false, true) => common.events.push(AsyncEvent::PortDown),
            (true, false) => common.events.push(AsyncEvent::PortActive),
            _ => {}
        }
    }

    fn port_down(&self) -> Option<RuleNumber> {
        self.holding.values().find(|(_, held)| *held == Condition::PortDown).map(|(rule, _)| *rule)
    }

    pub(super) fn is_partitioned(&self) -> bool {
        self.holding.values().any(|(_, held)| matches!(held, Condition::Partition(_)))
    }

    /// Why nothing passes between this NIC and another.
    pub fn obstacle(&self, own: Identity, peer: Option<Identity>) -> Option<Refusal> {
        if let Some(rule) = self.fatal.or(self.port_down()) {
            return Some(Refusal::PortDown { at: own, rule });
        }
        self.holding.values().find_map(|&(rule, held)| {
            let (Condition::Partition([one, other]), peer) = (held, peer?) else { return None };
            let divides = |a, b| one.includes(a) && other.includes(b);
            (divides(own, peer) || divides(peer, own)).then_some(Refusal::Partitioned(rule))
        })
    }

    /// Whether a cap may hold a request up in mid-message.
    pub fn is_capped(&self) -> bool {
        self.holding.values().any(|(_, held)| matches!(held, Condition::Bandwidth(_)))
    }

    /// Books bytes against the tightest cap, and says how long they must wait.
    pub(super) fn book(&mut self, bytes: u32) -> Duration {
        let caps = self.holding.values().filter_map(|(_, held)| match held {
            Condition::Bandwidth(rate) => Some(*rate),
            _ => None,
        });
        let Some(rate) = caps.reduce(f64::min) else {
            self.busy_until = None;
            return Duration::ZERO;
        };
        let now = Instant::now();
        let start = self.busy_until.map_or(now, |until| until.max(now - BURST));
        *self.busy_until.insert(start + Duration::from_secs_f64(f64::from(bytes) / rate)) - now
    }
}

impl Common {
    /// How many rules the NIC was opened with.
    fn first_rules(&self) -> u64 {
        self.aids.faults.rules.len() as u64
    }
}

impl Nic {
    /// Adds rules to those that it has.
    pub fn inject(&self, faults: &Faults) -> Result<()> {
        self.check_owner()?;
        if faults.is_empty() {
            return Ok(());
        }
        let common = &*self.common;
        common.injector.is_used.store(true, Relaxed);
        let harms = faults.rules.iter().any(|rule| matches!(rule.effect, Effect::Packet(_)));
        common.injector.harms_packets.fetch_or(harms, Relaxed);
        self.cells.iter().for_each(|cell| cell.engine.lock().watch());
        let state = &mut *common.injector.lock();
        within(
            "the number of fault rules",
            (state.rules.len() + faults.rules.len()) as u64,
            MOST_RULES as u64,
        )?;
        if state.timers.is_none() {
            let timers = Timers::new(None)?;
            Source::Faults.register(&timers, common).in_order_to("watch the faults' timer")?;
            state.timers = Some(timers);
        }
        state.chaos = faults.chaos.or(state.chaos);
        let (first, seed) = (state.rules_ever, faults.seed.unwrap_or(0));
        for rule in &faults.rules {
            let (id, number) = (state.rules_ever, RuleNumber(state.rules.len() as u32 + 1));
            state.rules.push(Armed {
                rule: rule.clone(),
                id,
                number,
                seed,
                fired: 0,
                is_pending: false,
                began: 0,
            });
            state.rules_ever += 1;
        }
        for at in 0..state.rules.len() {
            let Armed { ref rule, id, .. } = state.rules[at];
            let is_ours = rule.parties.iter().all(|party| party.includes(common.identity));
            if id >= first && rule.on.is_none() && is_ours {
                state.fire(at, common);
            }
        }
        Ok(())
    }

    /// Forgets its rules and its chaos, and ends their conditions. A fatal error stays.
    pub fn clear_faults(&self) -> Result<()> {
        self.check_owner()?;
        let mut guard = self.common.injector.lock();
        let state = &mut *guard;
        let was_down = state.port_down().is_some();
        (state.rules, state.chaos, state.holding, state.calls) = Default::default();
        state.busy_until = None;
        state.announce_port(was_down, &self.common);
        drop(guard);
        self.cells.iter().for_each(|cell| cell.engine.lock().end_holds(true));
        Ok(())
    }

    /// How often each of its rules has fired.
    pub fn faults_fired(&self) -> Result<Vec<u64>> {
        self.check_owner()?;
        Ok(self.common.injector.lock().rules.iter().map(|armed| armed.fired).collect())
    }

    /// Whether its port is active, as it is unless a fault has taken it down.
    pub fn is_port_up(&self) -> bool {
        self.check_owner().is_err()
            || self.common.injector.lock().obstacle(self.common.identity, None).is_none()
    }

    /// Makes the changes that are due.
    pub(in crate::device) fn run_fault_timers(&self) {
        let (common, mut state) = (&*self.common, self.common.injector.lock());
        let due = state.timers.as_mut().map(|timers| timers.take_due(Instant::now()));
        let mut is_uncapped = false;
        for (id, ends) in due.unwrap_or_default() {
            let Some(at) = state.rules.iter().position(|armed| armed.id == id) else { continue };
            match ends {
                None => state.take_effect(at, common),
                Some(began) if began == state.rules[at].began => {
                    let was_down = state.port_down().is_some();
                    if let Some((_, Condition::Bandwidth(_))) = state.holding.remove(&id) {
                        (state.busy_until, is_uncapped) = (None, true);
                    }
                    state.announce_port(was_down, common);
                }
                Some(_) => {}
            }
        }
        let fatal = state.fatal.filter(|_| !std::mem::replace(&mut state.has_died, true));
        drop(state);
        if is_uncapped {
            self.cells.iter().for_each(|cell| cell.engine.lock().end_holds(false));
        }
        if let Some(rule) = fatal {
            self.die(rule);
        }
    }

    fn die(&self, rule: RuleNumber) {
        let cause = self.common.record(QpNum(0), Cause::DeviceFailed(rule));
        for cell in &self.cells {
            let engine = &mut *cell.engine.lock();
            engine.qps.iter_mut().for_each(|(_, qp)| qp.stop(cause.clone(), &mut engine.cx));
            engine.settle();
        }
        self.common.events.push(AsyncEvent::DeviceFatal);
    }
}

/// The numbers of the rules that have fired in any process that left its reports in a folder.
pub fn fired_rules(reports: &Path) -> BTreeSet<usize> {
    let entries = std::fs::read_dir(reports.join(FIRED_FOLDER)).into_iter().flatten().flatten();
    entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok()).collect()
}
