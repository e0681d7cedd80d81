//! Which cables, paths and hosts the fault rules have cut, and until when.

use super::topology::{Nic, Topology, range};
use anyhow::{Result, ensure};
use bnxt_re::Faults;
use bnxt_re_backend::device_name;
use bnxt_re_diag::{ClusterAction, ClusterRule};
use std::collections::BTreeMap;
use std::time::Instant;

/// Something that can be down.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Outage {
    Cable(Nic),
    /// The path to a NIC from another host.
    Path(Nic, usize),
    Power(usize),
}

/// When an outage ends. The order is that of time.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum End {
    At(Instant),
    Never,
}

pub struct Schedule {
    topology: Topology,
    /// The rules that have yet to act, in the order in which they will.
    pending: Vec<(Instant, ClusterRule)>,
    outages: BTreeMap<Outage, End>,
}

impl Schedule {
    pub fn new(topology: Topology) -> Self {
        Self { topology, pending: Vec::new(), outages: BTreeMap::new() }
    }

    /// Adds all of the rules, or none if one names a host or a device that does not exist.
    pub fn add(&mut self, faults: &Faults, now: Instant) -> Result<()> {
        let Topology { hosts, devices } = self.topology;
        faults.check_hosts(Some(hosts))?;
        let (rules, _) = faults.split_cluster_rules();
        for ClusterRule { text, device, .. } in &rules {
            ensure!(
                device.is_none_or(|device| device < devices),
                "`{text}` matches no device; each host has {}",
                range(devices.into(), device_name)
            );
        }
        self.pending.extend(rules.into_iter().map(|rule| (now + rule.after, rule)));
        self.pending.sort_by_key(|&(start, _)| start);
        Ok(())
    }

    pub fn clear(&mut self) {
        *self = Self::new(self.topology);
    }

    fn outages_of(&self, rule: &ClusterRule) -> Vec<Outage> {
        let nics = self.topology.nics().filter(|nic| {
            rule.host.is_none_or(|host| host == nic.host)
                && rule.device.is_none_or(|device| device == nic.device)
        });
        match rule.action {
            ClusterAction::PortDown | ClusterAction::PortUp => nics.map(Outage::Cable).collect(),
            ClusterAction::PowerOff | ClusterAction::PowerOn => {
                rule.host.map(Outage::Power).into_iter().collect()
            }
            ClusterAction::Partition([a, b]) => {
                let ends = nics.filter(|nic| [a, b].contains(&nic.host));
                ends.map(|nic| Outage::Path(nic, if nic.host == a { b } else { a })).collect()
            }
        }
    }

    /// When [`Self::step`] next has something to do.
    pub fn next_change(&self) -> Option<Instant> {
        let start = self.pending.first().map(|&(start, _)| End::At(start));
        match self.outages.values().copied().chain(start).min()? {
            End::At(time) => Some(time),
            End::Never => None,
        }
    }

    /// Makes the earliest change that is due, and returns whether there was one. Changes come singly,
    /// so that even the shortest outage happens.
    pub fn step(&mut self, now: Instant) -> bool {
        let Some(due) = self.next_change().filter(|&time| time <= now) else { return false };
        if self.pending.first().is_none_or(|&(start, _)| start != due) {
            self.outages.retain(|_, end| *end != End::At(due));
            return true;
        }
        let (_, rule) = self.pending.remove(0);
        let end = rule.duration.map_or(End::Never, |duration| End::At(due + duration));
        for outage in self.outages_of(&rule) {
            if matches!(rule.action, ClusterAction::PortUp | ClusterAction::PowerOn) {
                self.outages.remove(&outage);
            } else {
                self.outages.entry(outage).and_modify(|old| *old = end.max(*old)).or_insert(end);
            }
        }
        true
    }

    pub fn has(&self, outage: Outage) -> bool {
        self.outages.contains_key(&outage)
    }

    pub fn outages(&self) -> impl Iterator<Item = Outage> {
        self.outages.keys().copied()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::time::Duration;

    /// Whether host1's first cable is down, at each of the first seconds.
    fn timeline(rules: &str) -> String {
        let (mut schedule, start) =
            (Schedule::new(Topology { hosts: 2, devices: 2 }), Instant::now());
        schedule.add(&rules.parse().unwrap(), start).unwrap();
        let state = |second| {
            while schedule.step(start + Duration::from_secs(second)) {}
            if schedule.has(Outage::Cable(Nic { host: 1, device: 0 })) { 'x' } else { '-' }
        };
        (0..6).map(state).collect()
    }

    #[test]
    fn an_outage_lasts_until_its_longest_rule_ends_or_another_rule_undoes_it() {
        assert_eq!(timeline("port=down after=1s for=2s"), "-xx---");
        assert_eq!(timeline("port=down for=4s; port=down after=1s for=1s"), "xxxx--");
        assert_eq!(timeline("port=down for=1s; port=down host=host1"), "xxxxxx");
        assert_eq!(timeline("port=up after=2s; port=down for=5s"), "xx----");
        assert_eq!(timeline("port=down host=host0; port=down device=bnxt_re1"), "------");
    }
}
