//! A rule that a NIC has been given, and the counting that decides when it fires.

use super::{FIRED_FOLDER, Injector};
use crate::faults::chaos::seeded_rng;
use crate::faults::rule::{Effect, Frequency, Rule};
use crate::faults::timeline::now;
use crate::faults::values::Trigger;
use bnxt_re_backend::{Call, QpNum, RuleNumber};
use bnxt_re_emulator::hooks::QpView;
use bnxt_re_os::uncancelled;
use std::collections::BTreeMap;
use std::sync::{Mutex, PoisonError};
use std::time::Duration;

/// Matches of `open_device`, by device, initial rule set and rule id. They must outlive each NIC.
static OPEN_COUNTS: Mutex<BTreeMap<String, u64>> = Mutex::new(BTreeMap::new());

pub struct ActiveRule {
    pub rule: Rule,
    /// Unlike `number`, an id is not reused after the rules are cleared.
    pub id: u64,
    pub number: RuleNumber,
    pub seed: u64,
    /// When the rule was set.
    pub time: Duration,
    pub is_shared: bool,
    /// The events that have matched the rule, for each QP. Control calls count under `None`.
    pub matches: BTreeMap<Option<QpNum>, u64>,
    pub fired: u64,
}

impl ActiveRule {
    /// Counts an event if the rule applies to the device and the QP. Returns whether the rule fires.
    pub fn count_event(&mut self, qp: Option<&QpView<'_>>, injector: &Injector) -> bool {
        let (rule, identity) = (&self.rule, injector.identity);
        // The QP's creation order gives each QP an independent, repeatable random sequence.
        let (number, nth_qp) = (qp.map(|qp| qp.number), qp.map_or(0, |qp| qp.nth));
        if !rule.applies_to(injector.host, identity)
            || rule.qp.is_some_and(|wanted| Some(wanted) != number)
            || rule.nth_qp.is_some_and(|wanted| wanted != nth_qp)
            || self.is_dormant()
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

    /// Whether this is a packet rule before its `after`, or past its `for`.
    fn is_dormant(&self) -> bool {
        let (begins, ends) = self.rule.window(self.time);
        matches!(self.rule.effect, Effect::Packet(_))
            && (begins, ends) != (self.time, None)
            && !(begins..ends.unwrap_or(Duration::MAX)).contains(&now())
    }

    /// Counts a firing. The first is reported, if the launcher started the process with this rule.
    pub fn count_firing(&mut self, injector: &Injector) {
        self.fired += 1;
        let (1, Some(reports)) = (self.fired, &injector.reports) else { return };
        for (index, initial) in (0..).zip(&injector.initial.rules) {
            if if self.is_shared { initial.text == self.rule.text } else { index == self.id } {
                let folder = reports.join(FIRED_FOLDER).join((index + 1).to_string());
                // On failure, the launcher merely reports that the rule never fired.
                let _ = uncancelled(|| std::fs::create_dir_all(folder));
            }
        }
    }
}
