//! The rules that name hosts, and those that a cluster's launcher carries out on its links.

use super::Faults;
use super::rule::{ClusterAction, Condition, Effect, FaultError, Rule};
use super::shared::RunRecord;
use super::values::Selector;
use bnxt_re_backend::{CLUSTER_VARIABLE, Result, RuleNumber, host_name};
use bnxt_re_emulator::fabric::Fabric;
use bnxt_re_emulator::outputs::env_path;
use std::path::{Path, PathBuf};
use std::time::Duration;

/// A fabric and, in a cluster, the number of its host.
#[derive(Clone, Debug)]
pub struct HostFabric {
    /// The `N` of `hostN`.
    pub host: Option<usize>,
    /// The fabric.
    pub fabric: Fabric,
}

impl HostFabric {
    /// The folder of this process's cluster, unless the process has been given an unrelated fabric.
    pub fn cluster_folder() -> Option<PathBuf> {
        let own = env_path(Fabric::VARIABLE);
        env_path(CLUSTER_VARIABLE).filter(|folder| own.is_none_or(|own| own.starts_with(folder)))
    }

    /// The hosts of the cluster that has this folder, in order.
    pub fn all_in(cluster: &Path) -> Result<Vec<Self>> {
        let folders = (0..).map(|host| (host, cluster.join(host_name(host))));
        let hosts = folders.take_while(|(_, folder)| folder.is_dir());
        hosts.map(|(host, it)| Ok(Self { host: Some(host), fabric: Fabric::at(it)? })).collect()
    }
}

/// A rule that must affect TCP too, and so acts on a cluster's links or hosts.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ClusterRule {
    /// The rule in the one-line syntax.
    pub text: String,
    /// Its place among the user's rules.
    pub number: RuleNumber,
    /// What it does.
    pub action: ClusterAction,
    /// The `N` of `host=hostN`, or `None` for every host. Power has one, and a partition has none.
    pub host: Option<usize>,
    /// The `N` of `device=bnxt_reN`, or `None` for every NIC. Power has none.
    pub device: Option<u8>,
    /// The delay before the action.
    pub after: Duration,
    /// How long until the action is undone, if ever.
    pub duration: Option<Duration>,
}

impl Rule {
    fn for_cluster(&self) -> Option<ClusterRule> {
        let action = match self.effect {
            _ if self.on.is_some() || self.is_narrowed() => return None,
            Effect::Cluster(action) => action,
            Effect::Device(Condition::PortDown) => ClusterAction::PortDown,
            Effect::Device(Condition::PortUp) => ClusterAction::PortUp,
            _ => return None,
        };
        let device = self.devices.iter().find_map(|selector| match selector {
            Selector::Device(index) => Some(*index),
            _ => None,
        });
        let Self { number, host, after, duration, .. } = *self;
        Some(ClusterRule { text: self.text.clone(), number, action, host, device, after, duration })
    }

    /// Whether a cluster's NICs need the rule. A `port=up` also undoes a `port=down` inside a NIC.
    pub(super) fn is_for_cluster_nics(&self) -> bool {
        self.for_cluster().is_none_or(|rule| rule.action == ClusterAction::PortUp)
    }

    /// The sides of a partition between two processes. A device is on every host.
    pub(super) fn partitioned_processes(&self) -> Option<[Selector; 2]> {
        let Effect::Device(Condition::Partition(sides)) = self.effect else { return None };
        sides.iter().all(|side| !matches!(side, Selector::Device(_))).then_some(sides)
    }

    /// The error for a partition whose sides are on these two hosts. A packet from another host does
    /// not say which process sent it.
    pub(super) fn spans_hosts(&self, hosts: [usize; 2]) -> FaultError {
        let (text, [one, other]) = (&self.text, hosts.map(host_name));
        let reason = format!(
            "the sides of `{text}` are on different hosts, which only `partition={one},{other}` \
             can separate"
        );
        FaultError::new(None, reason)
    }

    /// Every host that the rule names.
    fn hosts(&self) -> impl Iterator<Item = usize> {
        let sides = match self.effect {
            Effect::Cluster(ClusterAction::Partition(sides)) => Some(sides),
            _ => None,
        };
        self.host.into_iter().chain(sides.into_iter().flatten())
    }
}

impl Faults {
    /// Separates the rules for a cluster's launcher from those for the NICs. `port=up` is for both.
    pub fn split_cluster_rules(&self) -> (Vec<ClusterRule>, Self) {
        let mut rest = self.clone();
        rest.rules.retain(Rule::is_for_cluster_nics);
        (self.rules.iter().filter_map(Rule::for_cluster).collect(), rest)
    }

    /// Fails if a rule names a host that does not exist. `hosts` is `None` outside a cluster.
    pub fn check_hosts(&self, hosts: Option<usize>) -> Result<(), FaultError> {
        let is_missing = |host| host >= hosts.unwrap_or(0);
        let missing = self
            .rules
            .iter()
            .find_map(|rule| Some((rule, rule.hosts().find(|&it| is_missing(it))?)));
        let Some((Rule { text, .. }, host)) = missing else { return Ok(()) };
        let existing = match hosts {
            None | Some(0) => "this is not a cluster; `bnxt-re run --hosts N` starts one".into(),
            Some(1) => "the cluster has only host0".into(),
            Some(count) => format!("the cluster has host0 to host{}", count - 1),
        };
        Err(FaultError::new(None, format!("`{text}` names host{host}, but {existing}")))
    }

    /// Fails unless the processes on the sides of each partition are sure to share a host, in a
    /// cluster of several. `host_of` gives a rank's host, if the launcher chooses it.
    pub fn check_sides(&self, host_of: impl Fn(u32) -> Option<usize>) -> Result<(), FaultError> {
        for rule in &self.rules {
            let Some(sides) = rule.partitioned_processes() else { continue };
            let host = |side| if let Selector::Rank(rank) = side { host_of(rank) } else { None };
            match sides.map(|side| host(side).or(rule.host)) {
                [Some(one), Some(other)] if one == other => {}
                [Some(one), Some(other)] => return Err(rule.spans_hosts([one, other])),
                _ => {
                    let reason = format!(
                        "the sides of `{}` may be on different hosts, which only \
                         `partition=hostA,hostB` can separate; if they share one, name it with `host`",
                        rule.text
                    );
                    return Err(FaultError::new(None, reason));
                }
            }
        }
        Ok(())
    }

    /// The rules that do not come from the enclosing run on this fabric.
    pub fn not_inherited(&self, fabric: &Fabric) -> Self {
        let (mut new, outer) = (self.clone(), RunRecord::enclosing(fabric));
        new.rules.retain(|rule| !outer.as_ref().is_some_and(|outer| outer.has(rule)));
        new
    }

    /// Fails if one open context on this host could not carry out a rule by itself.
    pub(super) fn check_for_context(&self, host: Option<usize>) -> Result<(), FaultError> {
        let removal = self.rules.iter().find(|it| it.effect == Effect::Device(Condition::Removed));
        removal.map_or(self.check_for_nic(host), |Rule { text, .. }| {
            let reason = "only `bnxt-re fault` and `bnxt-re run --fault` can do that";
            Err(FaultError::new(None, format!("`{text}` acts on a whole NIC, and {reason}")))
        })
    }

    /// Fails if a NIC on this host could not carry out a rule.
    pub fn check_for_nic(&self, host: Option<usize>) -> Result<(), FaultError> {
        if host.is_none() {
            return self.check_hosts(None);
        }
        let rule = self.rules.iter().find(|rule| matches!(rule.effect, Effect::Cluster(_)));
        rule.map_or(Ok(()), |Rule { text, .. }| {
            let reason = "only `bnxt-re fault` and `bnxt-re run --hosts N --fault` can do that";
            Err(FaultError::new(None, format!("`{text}` acts on whole hosts, and {reason}")))
        })
    }
}
