//! What fault rules have done to a device, for those that have no context to ask: sysfs, netlink
//! and the device list.

use super::Faults;
use super::rule::{Condition, Effect};
use super::shared::{RunRecord, SharedRule, Table};
use super::timeline::{Period, Timeline, now};
use bnxt_re_backend::{Identity, RuleNumber, this_host};
use bnxt_re_emulator::fabric::Fabric;
use std::collections::BTreeSet;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{AcqRel, Acquire};

/// For each device, how many of this process's contexts with rules of their own see its port up, and
/// how many down. The PID is in each word's upper half, so that a `fork` child starts from zero.
static CONTEXTS: [[AtomicU64; 2]; 1 << u8::BITS] = [const { [const { AtomicU64::new(0) }; 2] }; _];

fn count_in(word: u64, process: u32) -> u32 {
    if word >> 32 == u64::from(process) { word as u32 } else { 0 }
}

/// Shows one context's port state to [`is_port_down`] in its process, until this is dropped.
pub(super) struct PortView {
    identity: Identity,
    is_down: bool,
}

impl PortView {
    pub fn new(identity: Identity, is_down: bool) -> Self {
        let view = Self { identity, is_down };
        view.add(1);
        view
    }

    fn add(&self, change: i32) {
        let Identity { process, device, .. } = self.identity;
        let add = |word| {
            let count = count_in(word, process).saturating_add_signed(change);
            (process == std::process::id()).then_some(u64::from(process) << 32 | u64::from(count))
        };
        let word = &CONTEXTS[usize::from(device)][usize::from(self.is_down)];
        let _ = word.try_update(AcqRel, Acquire, add);
    }
}

impl Drop for PortView {
    fn drop(&mut self) {
        self.add(-1);
    }
}

/// The timeline that these periods have given by now.
fn replay(periods: impl Iterator<Item = Period>) -> Timeline {
    let (mut timeline, now) = (Timeline(periods.collect()), now());
    while timeline.step(now).is_some() {}
    timeline
}

/// Whether a port is down for this process, which would open the device with `faults`.
pub fn is_port_down(faults: &Faults, fabric: &Fabric, identity: Identity) -> bool {
    let contexts = CONTEXTS[usize::from(identity.device)].each_ref();
    let [up, down] = contexts.map(|word| count_in(word.load(Acquire), identity.process));
    if up != 0 || down != 0 {
        return down != 0;
    }
    let shared = Table(fabric).read().unwrap_or_default();
    let run = if faults.rules.is_empty() { None } else { RunRecord::enclosing(fabric) };
    let own = (1..).zip(&faults.rules).filter(|(_, rule)| {
        rule.on.is_none()
            && rule.applies_to(this_host(), identity)
            && !run.as_ref().is_some_and(|run| run.has_shared(rule))
    });
    let own = own.filter_map(|(it, rule)| Period::new(rule, (0, RuleNumber(it)), now(), identity));
    replay(shared.iter().filter_map(|it| it.period(identity)).chain(own)).is_down()
}

/// Which of a fabric's first `count` devices a rule has removed.
pub fn removed_devices(fabric: &Fabric, count: u8) -> BTreeSet<u8> {
    let mut rules: Vec<SharedRule> = Table(fabric).read().unwrap_or_default();
    rules.retain(|shared| shared.rule.effect == Effect::Device(Condition::Removed));
    let is_removed = |&device: &u8| {
        let identity = Identity { device, ..Identity::default() };
        let timeline = replay(rules.iter().filter_map(|it| it.period(identity)));
        timeline.find(&[Condition::Removed]).is_some()
    };
    (0..count).filter(is_removed).collect()
}
