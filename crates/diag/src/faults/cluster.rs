//! The rules that name hosts, and those that a cluster's launcher carries out on its links.

use super::Faults;
use super::rule::{Condition, Effect, FaultError, Rule};
use super::values::{self, Selector};
use std::time::Duration;

/// The environment variable that names this process's host in a cluster, as `hostN`.
const HOST_VARIABLE: &str = "BNXT_RE_HOST";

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

/// The number of this process's host, if it is in a cluster.
pub fn this_host() -> Option<usize> {
    values::host(&std::env::var(HOST_VARIABLE).ok()?).ok()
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
