//! The fault injector of one open context: adding and clearing rules, and running their timers.

mod active_rule;
mod following;
mod hooks;
mod removal;
mod sharing;
mod state;

pub use removal::RemovalObserver;

use super::rule::Rule;
use super::rule_set::{Faults, MAX_RULES};
use super::shared::{RunRecord, SharedRule, SharedRules, Table};
use super::timeline::now;
use bnxt_re_backend::{
    AsyncEvent, Cause, Error, EventQueue, Identity, OsContext, Result, RuleNumber, this_host,
    within,
};
use bnxt_re_emulator::Nic;
use bnxt_re_emulator::fabric::Fabric;
use bnxt_re_emulator::hooks::Timers;
use bnxt_re_os::sync::{Mutex, MutexGuard, lock};
use state::{Failure, State};
use std::collections::BTreeSet;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Weak};
use std::time::Duration;

/// Holds a subfolder for each rule that has fired, within the launcher's reports folder.
const FIRED_FOLDER: &str = "fired";

/// Applies fault rules to one open context: its own, and those that its fabric shares.
pub struct Injector {
    state: Mutex<State>,
    nic: Weak<Nic>,
    fabric: Fabric,
    identity: Identity,
    host: Option<usize>,
    opened: Duration,
    events: Arc<EventQueue<AsyncEvent>>,
    /// The rules that the NIC was opened with. Only these are reported to a launcher when they fire.
    initial: Faults,
    reports: Option<PathBuf>,
}

impl Injector {
    pub(crate) fn new(nic: &Arc<Nic>, initial: &Faults) -> Self {
        Self {
            state: Mutex::default(),
            nic: Arc::downgrade(nic),
            fabric: nic.fabric().clone(),
            identity: nic.identity(),
            host: this_host(),
            opened: now(),
            events: nic.events().clone(),
            initial: initial.clone(),
            reports: nic.outputs().reports.clone(),
        }
    }

    /// Takes the fabric's shared rules, and those of the initial rules that are not among them.
    pub(crate) fn start(&self, nic: &Nic) -> Result<()> {
        let mut shared = match Table(&self.fabric).read() {
            // A process that has dropped root gets the rules with the next change.
            Err(error) if error.kind() == ErrorKind::PermissionDenied => Vec::new(),
            rules => rules.in_order_to("read the fabric's fault rules")?,
        };
        // A rule that has ended must not keep this context off the fast path.
        shared.retain(|it| !it.has_expired(self.opened));
        if shared.is_empty() && self.initial.is_empty() {
            return Ok(());
        }
        let run = RunRecord::enclosing(&self.fabric);
        let is_own = |rule: &Rule| !run.as_ref().is_some_and(|run| run.has_shared(rule));
        let mut own = self.initial.clone();
        own.rules.retain(is_own);
        own.check_for_context(self.host)?;
        let mut state = self.enable(nic, shared.iter().map(|it| &it.rule).chain(&own.rules))?;
        state.follow(shared, nic, self);
        state.catch_up(self);
        state.chaos.seed = own.chaos;
        for (index, rule) in (0..).zip(&self.initial.rules).filter(|(_, rule)| is_own(rule)) {
            state.next_id = index.into();
            let number = run.as_ref().and_then(|run| run.number_of(index as usize, rule));
            state.add(rule, number.unwrap_or(RuleNumber(index + 1)), own.seed.unwrap_or(0), self);
        }
        state.next_id = self.initial.rules.len() as u64;
        state.advance(self);
        Ok(())
    }

    /// The injector of a NIC opened by [`Diagnostics::open`](crate::Diagnostics::open).
    pub fn of(nic: &Nic) -> Result<&Self> {
        nic.hooks()?.ok_or(Error::Unsupported("fault injection on a NIC without diagnostics"))
    }

    fn lock(&self) -> MutexGuard<'_, State> {
        lock(&self.state)
    }

    /// Makes the NIC ready for these rules, and then takes the lock.
    fn enable<'a>(
        &self,
        nic: &Nic,
        mut rules: impl Iterator<Item = &'a Rule>,
    ) -> Result<MutexGuard<'_, State>> {
        nic.enable_faults(rules.any(Rule::needs_packets));
        let mut state = self.lock();
        if state.timers.is_none() {
            let timers = Timers::new(None)?;
            nic.watch(&timers).in_order_to("watch the faults' timer")?;
            state.timers = Some(timers);
        }
        Ok(state)
    }

    /// Adds rules for this context alone, after the existing ones.
    pub fn inject(&self, faults: &Faults) -> Result<()> {
        let Some(nic) = self.nic.upgrade().filter(|_| !faults.is_empty()) else { return Ok(()) };
        faults.check_for_context(self.host)?;
        let mut state = self.enable(&nic, faults.rules.iter())?;
        let total = state.rules.iter().filter(|it| !it.is_shared).count() + faults.rules.len();
        within("the number of fault rules", total as u64, MAX_RULES as u64)?;
        state.chaos.seed = faults.chaos.or(state.chaos.seed);
        for rule in &faults.rules {
            let number = state.next_number();
            state.add(rule, number, faults.seed.unwrap_or(0), self);
        }
        Ok(())
    }

    /// Removes this context's own rules, turns chaos off and ends their conditions. A fatal error
    /// is permanent.
    pub fn clear(&self) {
        self.lock().clear(self);
        self.nic.upgrade().inspect(|nic| nic.cancel_delays(true));
    }

    /// The number of times that each rule has fired, in the order of their numbers.
    pub fn fired(&self) -> Vec<u64> {
        let mut rules: Vec<_> = self.lock().rules.iter().map(|it| (it.number, it.fired)).collect();
        rules.sort_by_key(|(number, _)| number.0);
        rules.into_iter().map(|(_, fired)| fired).collect()
    }

    /// Reads the fabric's shared rules again. `sent` stands in for them if they cannot be read.
    pub(crate) fn follow_shared(&self, nic: &Nic, sent: Option<SharedRules>) -> Result<()> {
        let sent = sent.map(SharedRules::parse).unwrap_or_default();
        let read = || Table(&self.fabric).read().unwrap_or_else(|_| sent.clone());
        let needs = |rules: &[SharedRule]| rules.iter().map(|it| it.rule.needs_packets()).max();
        // The files are read under the lock, or a rule that fires meanwhile would be undone. But
        // the NIC must be made ready without the lock.
        let (mut state, mut met) = (self.lock(), None);
        let rules = loop {
            let rules = read();
            if needs(&rules) <= met {
                break rules;
            }
            drop(state);
            (state, met) = (self.enable(nic, rules.iter().map(|it| &it.rule))?, needs(&rules));
        };
        state.follow(rules, nic, self);
        self.advance(state, nic);
        Ok(())
    }

    /// Handles a timer that has expired, or the end of a run.
    fn on_wakeup(&self, nic: &Nic) {
        let mut state = self.lock();
        state.take_alarms();
        if state.following.has_run_ended() {
            let rules = state.following.rules.clone();
            state.follow(rules, nic, self);
        }
        self.advance(state, nic);
    }

    /// Begins and ends the conditions that are due, and has the NIC act on them.
    fn advance(&self, mut state: MutexGuard<'_, State>, nic: &Nic) {
        state.advance(self);
        let must_cancel_delays = std::mem::take(&mut state.must_cancel_delays);
        let failure = state.failure.filter(|_| !std::mem::replace(&mut state.has_failed_qps, true));
        let observer = failure.and_then(|_| state.removal_observer.clone());
        drop(state);
        if must_cancel_delays {
            nic.cancel_delays(false);
        }
        match failure {
            Some(Failure { rule, removal: Some(removal), .. }) => {
                observer.as_ref().inspect(|observer| observer.before_stop(nic, removal));
                nic.fail(Cause::DeviceRemoved(rule));
                observer.inspect(|observer| observer.after_stop(nic));
            }
            Some(Failure { rule, .. }) => nic.fail(Cause::DeviceFailed(rule)),
            None => {}
        }
    }
}

/// The places, from 1, of the initial rules that have fired in any process that reports to the
/// folder `reports`.
pub fn fired_rules(reports: &Path) -> BTreeSet<usize> {
    let entries = std::fs::read_dir(reports.join(FIRED_FOLDER)).into_iter().flatten().flatten();
    entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok()).collect()
}
