//! Giving a NIC rules, taking them away, and making the changes that they have put off.

use super::Armed;
use crate::Nic;
use crate::diagnostics::faults::plan::{Faults, MOST_RULES};
use crate::diagnostics::faults::port_notice::PortNotice;
use crate::diagnostics::faults::rule::{Condition, Effect};
use crate::source::Source;
use crate::timers::Timers;
use bnxt_re_backend::{AsyncEvent, Cause, OsContext, QpNum, Result, RuleNumber, within};
use std::sync::atomic::Ordering::Relaxed;
use std::time::Instant;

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
            // A file system without locks costs only the port's state in sysfs.
            state.notice = PortNotice::post(
                &common.diagnostics,
                common.member.fabric(),
                common.identity.device,
            )
            .ok();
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
    pub(crate) fn run_fault_timers(&self) {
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
