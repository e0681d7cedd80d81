//! The rules that name hosts, and those that a cluster's launcher carries out on its links.

use super::Faults;
use super::rule::{Condition, Effect, FaultError, Rule};
use super::values::Selector;
use bnxt_re_backend::Result;
use bnxt_re_emulator::fabric::Fabric;
use bnxt_re_emulator::outputs::env_path;
use std::path::PathBuf;
use std::time::Duration;

/// The environment variable that names the folder in which `hostN` is that host's fabric.
const CLUSTER_VARIABLE: &str = "BNXT_RE_CLUSTER";

/// A fabric and, in a cluster, the number of its host.
#[derive(Clone, Debug)]
pub struct HostFabric {
    /// The `N` of `hostN`.
    pub host: Option<usize>,
    /// The fabric.
    pub fabric: Fabric,
}

impl HostFabric {
    /// The hosts of this process's cluster, unless it has none or has moved to another fabric.
    pub fn of_cluster() -> Result<Option<Vec<Self>>> {
        let own = env_path(Fabric::VARIABLE);
        let is_within = |it: &PathBuf| own.as_ref().is_none_or(|own| own.parent() == Some(it));
        let Some(cluster) = env_path(CLUSTER_VARIABLE).filter(is_within) else { return Ok(None) };
        let folders = (0..).map(|host| (host, cluster.join(format!("host{host}"))));
        let hosts = folders.take_while(|(_, folder)| folder.is_dir());
        let hosts = hosts.map(|(host, it)| Ok(Self { host: Some(host), fabric: Fabric::at(it)? }));
        Ok(Some(hosts.collect::<Result<Vec<_>>>()?).filter(|hosts| !hosts.is_empty()))
    }
}

/// What a [`ClusterRule`] does.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ClusterAction {
    /// `port=down`.
    PortDown,
    /// `port=up`.
    PortUp,
    /// `partition=hostA,hostB`. The two hosts differ.
    Partition([usize; 2]),
    /// `power=off`.
    PowerOff,
    /// `power=on`.
    PowerOn,
}

/// A rule that must affect TCP too, and so acts on a cluster's links or hosts.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ClusterRule {
    /// The rule in the one-line syntax.
    pub text: String,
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
        let Self { host, after, duration, .. } = *self;
        Some(ClusterRule { text: self.text.clone(), action, host, device, after, duration })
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
    /// Separates the rules for a cluster's launcher from the rest, which are for the NICs.
    pub fn split_cluster_rules(&self) -> (Vec<ClusterRule>, Self) {
        let mut rest = self.clone();
        rest.rules.retain(|rule| rule.for_cluster().is_none());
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

    /// Fails if one open context on this host could not carry out a rule by itself.
    pub(super) fn check_for_context(&self, host: Option<usize>) -> Result<(), FaultError> {
        let removal = self.rules.iter().find(|it| it.effect == Effect::Device(Condition::Removed));
        removal.map_or(self.check_for_nic(host), |Rule { text, .. }| {
            let reason = "only `bnxt-re fault` and `bnxt-re run --fault` can do that";
            Err(FaultError::new(None, format!("`{text}` acts on a whole NIC, and {reason}")))
        })
    }

    /// Fails if a NIC on this host could not carry out a rule.
    pub(super) fn check_for_nic(&self, host: Option<usize>) -> Result<(), FaultError> {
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
