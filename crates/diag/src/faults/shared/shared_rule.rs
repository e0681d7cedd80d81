//! One shared rule, and the record that its file holds.

use crate::faults::Faults;
use crate::faults::rule::{Condition, Effect, Rule};
use crate::faults::timeline::{Period, now};
use crate::faults::values::Selector;
use bnxt_re_backend::{Identity, RuleNumber};
use bnxt_re_os::secret;
use serde::{Deserialize, Serialize};
use std::path::PathBuf;
use std::time::Duration;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Record {
    pub id: u64,
    text: String,
    pub number: RuleNumber,
    pub seed: u64,
    /// When the rule was set or fired, by the monotonic clock.
    pub time: Duration,
    /// The boot that the clock belongs to, since a fabric in `/tmp` can outlive it.
    boot: Option<String>,
    /// The FIFO of the run in which the rule was set.
    pub run: Option<PathBuf>,
    /// If this records that a rule with a trigger has fired: that rule's id, and the device.
    pub firing: Option<(u64, u8)>,
}

/// The shared rules of a fabric, for a process that cannot read the fabric's folder.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct SharedRules(pub(super) Vec<Record>);

impl SharedRules {
    pub(in crate::faults) fn parse(self) -> Vec<SharedRule> {
        self.0.into_iter().filter_map(SharedRule::parse).collect()
    }
}

#[derive(Clone)]
pub struct SharedRule {
    pub record: Record,
    pub rule: Rule,
}

/// Each host of a cluster shows a boot id of its own, and its fabric ends with the cluster.
fn boot_id() -> Option<String> {
    let read = || std::fs::read_to_string("/proc/sys/kernel/random/boot_id").ok();
    bnxt_re_backend::this_host().is_none().then(read)?
}

impl SharedRule {
    pub fn new(rule: &Rule, number: RuleNumber, seed: u64, run: Option<PathBuf>) -> Self {
        // If this ended with its run, the port would go down again.
        let is_final = rule.effect == Effect::Device(Condition::PortUp)
            && rule.on.is_none()
            && rule.after.is_zero();
        let (id, text, run) = (secret(), rule.text.clone(), run.filter(|_| !is_final));
        let record =
            Record { id, text, number, seed, time: now(), boot: boot_id(), run, firing: None };
        Self::with(record, rule.clone())
    }

    pub(super) fn parse(record: Record) -> Option<Self> {
        let rule = record.text.parse::<Faults>().ok()?.rules.pop()?;
        Some(Self::with(record, rule))
    }

    fn with(record: Record, mut rule: Rule) -> Self {
        // Only the fabrics of the rule's hosts have it.
        rule.host = None;
        if let Some((_, device)) = record.firing {
            (rule.on, rule.devices) = (None, vec![Selector::Device(device)]);
        }
        Self { record, rule }
    }

    /// The record of this rule's firing now on a device.
    pub fn firing(&self, device: u8) -> Self {
        let firing = Some((self.record.id, device));
        let record = Record { id: secret(), time: now(), firing, ..self.record.clone() };
        Self::with(record, self.rule.clone())
    }

    /// When the rule takes effect, and when it ends. `None` if that depends on a trigger.
    pub fn window(&self) -> Option<(Duration, Option<Duration>)> {
        let is_timed = self.rule.on.is_none() || matches!(self.rule.effect, Effect::Packet(_));
        is_timed.then(|| self.rule.window(self.record.time))
    }

    pub fn has_expired(&self, now: Duration) -> bool {
        self.window().and_then(|(_, ends)| ends).is_some_and(|ends| ends <= now)
    }

    pub(super) fn is_from_earlier_boot(&self) -> bool {
        self.record.boot.as_ref().zip(boot_id()).is_some_and(|(then, now)| *then != now)
    }

    /// The period that the rule gives a device, if any.
    pub fn period(&self, device: Identity) -> Option<Period> {
        let Record { id, number, time, firing, .. } = self.record;
        let rule = firing.map_or(id, |(rule, _)| rule);
        let mut period = Period::new(&self.rule, (rule, number), time, device)?;
        period.shared = Some(id);
        (self.rule.on.is_none() && self.rule.applies_to(None, device)).then_some(period)
    }
}
