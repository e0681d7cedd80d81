//! The fault injector of one NIC: adding and clearing rules, and running their timers.

mod hooks;
mod state;

use super::cluster::this_host;
use super::port_state::PortStateLocks;
use super::rule::{Condition, Effect};
use super::rule_set::{Faults, MAX_RULES};
use bnxt_re_backend::{AsyncEvent, Cause, Error, EventQueue, Identity, OsContext, Result, within};
use bnxt_re_emulator::Nic;
use bnxt_re_emulator::hooks::Timers;
use bnxt_re_os::sync::{Mutex, MutexGuard, lock};
use state::State;
use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Weak};
use std::time::Instant;

/// Holds a subfolder for each rule that has fired, within the launcher's reports folder.
const FIRED_FOLDER: &str = "fired";

/// Applies fault rules to one NIC.
pub struct Injector {
    state: Mutex<State>,
    nic: Weak<Nic>,
    identity: Identity,
    host: Option<usize>,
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
            identity: nic.identity(),
            host: this_host(),
            events: nic.events().clone(),
            initial: initial.clone(),
            reports: nic.outputs().reports.clone(),
        }
    }

    /// The injector of a NIC opened by [`Diagnostics::open`](crate::Diagnostics::open).
    pub fn of(nic: &Nic) -> Result<&Self> {
        nic.hooks()?.ok_or(Error::Unsupported("fault injection on a NIC without diagnostics"))
    }

    fn lock(&self) -> MutexGuard<'_, State> {
        lock(&self.state)
    }

    /// Adds rules after the existing ones.
    pub fn inject(&self, faults: &Faults) -> Result<()> {
        let Some(nic) = self.nic.upgrade().filter(|_| !faults.is_empty()) else { return Ok(()) };
        faults.check_for_nic(self.host).map_err(|error| Error::Invalid(error.to_string()))?;
        nic.enable_faults(faults.rules.iter().any(|rule| matches!(rule.effect, Effect::Packet(_))));
        let mut state = self.lock();
        let total = state.rules.len() + faults.rules.len();
        within("the number of fault rules", total as u64, MAX_RULES as u64)?;
        if state.timers.is_none() {
            let timers = Timers::new(None)?;
            nic.watch(&timers).in_order_to("watch the faults' timer")?;
            state.timers = Some(timers);
            // On a file system without locks, only the port state in sysfs is lost.
            state.port_locks = PortStateLocks::new(&nic).ok();
        }
        state.chaos.seed = faults.chaos.or(state.chaos.seed);
        faults.rules.iter().for_each(|rule| state.add(rule, faults.seed.unwrap_or(0), self));
        Ok(())
    }

    /// Removes all rules, turns chaos off and ends all conditions. A fatal error is permanent.
    pub fn clear(&self) {
        self.lock().clear(self);
        self.nic.upgrade().inspect(|nic| nic.cancel_delays(true));
    }

    /// The number of times that each rule has fired.
    pub fn fired(&self) -> Vec<u64> {
        self.lock().rules.iter().map(|rule| rule.fired).collect()
    }

    /// Begins and ends the conditions whose timers have expired.
    fn run_timers(&self, nic: &Nic) {
        let mut state = self.lock();
        let due = state.timers.as_mut().map(|timers| timers.take_due(Instant::now()));
        let mut is_uncapped = false;
        for timer in due.unwrap_or_default() {
            is_uncapped |= matches!(state.expire(timer, self), Some(Condition::Bandwidth(_)));
        }
        let fatal = state.fatal.filter(|_| !std::mem::replace(&mut state.has_failed_qps, true));
        drop(state);
        if is_uncapped {
            nic.cancel_delays(false);
        }
        if let Some(rule) = fatal {
            nic.fail(Cause::DeviceFailed(rule));
        }
    }
}

/// The numbers of the rules that have fired in any process that reports to the folder `reports`.
pub fn fired_rules(reports: &Path) -> BTreeSet<usize> {
    let entries = std::fs::read_dir(reports.join(FIRED_FOLDER)).into_iter().flatten().flatten();
    entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok()).collect()
}
