//! Adding and clearing rules, and making the changes that they have scheduled.

use super::{Armed, Injector};
use crate::faults::plan::{Faults, MOST_RULES};
use crate::faults::port_notice::PortNotice;
use crate::faults::rule::{Condition, Effect};
use bnxt_re_backend::{Cause, OsContext, Result, RuleNumber, within};
use bnxt_re_emulator::Nic;
use bnxt_re_emulator::hooks::Timers;
use std::time::Instant;

impl Injector {
    /// Adds rules to those that it has.
    pub fn inject(&self, faults: &Faults) -> Result<()> {
        let Some(nic) = self.nic.upgrade().filter(|_| !faults.is_empty()) else { return Ok(()) };
        nic.enable_faults(faults.rules.iter().any(|rule| matches!(rule.effect, Effect::Packet(_))));
        let state = &mut *self.lock();
        within(
            "the number of fault rules",
            (state.rules.len() + faults.rules.len()) as u64,
            MOST_RULES as u64,
        )?;
        if state.timers.is_none() {
            let timers = Timers::new(None)?;
            nic.watch(&timers).in_order_to("watch the faults' timer")?;
            state.timers = Some(timers);
            // A file system without locks costs only the port's state in sysfs.
            state.notice = PortNotice::post(nic.outputs(), nic.fabric(), self.identity.device).ok();
        }
        state.chaos.seed = faults.chaos.or(state.chaos.seed);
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
            let is_ours = rule.parties.iter().all(|party| party.includes(self.identity));
            if id >= first && rule.on.is_none() && is_ours {
                state.fire(at, self);
            }
        }
        Ok(())
    }

    /// Forgets its rules and its chaos, and ends their conditions. A fatal error stays.
    pub fn clear(&self) {
        let mut guard = self.lock();
        let state = &mut *guard;
        let was_down = state.port_down().is_some();
        (state.rules, state.chaos.seed, state.holding, state.calls) = Default::default();
        state.busy_until = None;
        state.announce_port(was_down, self);
        drop(guard);
        self.nic.upgrade().inspect(|nic| nic.cancel_delays(true));
    }

    /// How often each of its rules has fired.
    pub fn fired(&self) -> Vec<u64> {
        self.lock().rules.iter().map(|armed| armed.fired).collect()
    }

    /// Makes the changes that are due.
    pub(super) fn run_timers(&self, nic: &Nic) {
        let mut state = self.lock();
        let due = state.timers.as_mut().map(|timers| timers.take_due(Instant::now()));
        let mut is_uncapped = false;
        for (id, ends) in due.unwrap_or_default() {
            let Some(at) = state.rules.iter().position(|armed| armed.id == id) else { continue };
            match ends {
                None => state.take_effect(at, self),
                Some(began) if began == state.rules[at].began => {
                    let was_down = state.port_down().is_some();
                    if let Some((_, Condition::Bandwidth(_))) = state.holding.remove(&id) {
                        (state.busy_until, is_uncapped) = (None, true);
                    }
                    state.announce_port(was_down, self);
                }
                Some(_) => {}
            }
        }
        let fatal = state.fatal.filter(|_| !std::mem::replace(&mut state.has_died, true));
        drop(state);
        if is_uncapped {
            nic.cancel_delays(false);
        }
        if let Some(rule) = fatal {
            nic.fail(Cause::DeviceFailed(rule));
        }
    }
}
