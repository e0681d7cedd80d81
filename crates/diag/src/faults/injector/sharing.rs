//! Applies a fabric's shared rules to a context, and publishes those that fire in it.

use super::Injector;
use super::active_rule::ActiveRule;
use super::state::State;
use crate::AdminClient;
use crate::faults::rule::Condition;
use crate::faults::shared::{SharedRule, Table};
use crate::faults::timeline::BusyUntil;
use bnxt_re_emulator::Nic;
use bnxt_re_os::uncancelled;
use std::time::Duration;

impl State {
    /// Replaces the shared rules. Those that stay keep their counts.
    pub fn follow(&mut self, mut rules: Vec<SharedRule>, nic: &Nic, injector: &Injector) {
        self.following.retain_live(&mut rules, nic);
        let has = |rules: &[SharedRule], id| rules.iter().any(|it| it.record.id == id);
        let (caps, delay) = (self.timeline.caps(), self.timeline.delay());
        self.rules.retain(|rule| !rule.is_shared || has(&rules, rule.id));
        self.timeline.0.retain(|period| period.shared.is_none_or(|id| has(&rules, id)));
        self.must_cancel_delays |= self.timeline.caps() < caps || self.timeline.delay() < delay;
        let old = std::mem::take(&mut self.following.rules);
        for shared in rules.iter().filter(|it| !has(&old, it.record.id)) {
            self.add_shared(shared, injector);
        }
        self.following.rules = rules;
    }

    fn add_shared(&mut self, shared: &SharedRule, injector: &Injector) {
        let SharedRule { record, rule } = shared;
        if record.firing.is_none() {
            let (rule, id, number, seed) = (rule.clone(), record.id, record.number, record.seed);
            let (time, is_shared, (matches, fired)) = (record.time, true, Default::default());
            self.rules.push(ActiveRule { rule, id, number, seed, time, is_shared, matches, fired });
        }
        // What was over before the device opened is none of this context's business.
        let period =
            shared.period(injector.identity).filter(|_| !shared.has_expired(injector.opened));
        let Some(mut period) = period else { return };
        if matches!(period.condition, Condition::Bandwidth(_))
            && let Ok(word) = Table(&injector.fabric).map_cap(shared, injector.identity.device)
        {
            period.busy_until = BusyUntil::Shared(word);
        }
        self.timeline.0.push(period);
    }

    /// Gives the NIC's other processes the condition of a shared rule that has fired here, and
    /// says whether it could. It waits for none of them.
    pub fn share_firing(&mut self, id: u64, injector: &Injector) -> bool {
        let rule = self.following.rules.iter().find(|it| it.record.id == id);
        let Some(firing) = rule.map(|it| it.firing(injector.identity.device)) else { return false };
        let table = Table(&injector.fabric);
        uncancelled(|| {
            let is_written = table.add(std::slice::from_ref(&firing)).is_ok();
            if is_written {
                let _ = table.announce(&mut AdminClient::default(), Duration::ZERO);
                self.add_shared(&firing, injector);
                self.following.rules.push(firing);
            }
            is_written
        })
    }
}
