//! What exists on some fabrics, and whether a rule matches any of it.

use super::LiveFaults;
use crate::faults::rule::{Condition, Effect, FaultError, Rule};
use crate::faults::shared::RunRecord;
use crate::faults::values::Selector;
use crate::faults::{Faults, HostFabric};
use crate::{AdminClient, AdminOutcome, AdminRequest, AdminResponse};
use bnxt_re_backend::{Identity, OsContext, QpNum, Result, device_name};
use std::collections::BTreeSet;

/// The most items in one list of an error message.
const MAX_LISTED: usize = 16;

/// An open device.
enum Context {
    Known(Identity, Vec<QpNum>),
    /// One that did not describe itself, perhaps because it is stopped. Its PID may be known.
    Silent(Option<u32>),
}

struct Host {
    number: Option<usize>,
    devices: BTreeSet<u8>,
    /// Whether its open devices have been asked. If not, `contexts` is empty.
    is_asked: bool,
    contexts: Vec<Context>,
}

pub struct Inventory {
    hosts: Vec<Host>,
    /// Where they are, for an error message.
    place: String,
}

impl Context {
    fn of(outcome: AdminOutcome) -> Self {
        match outcome.response {
            Some((identity, AdminResponse::Snapshot(snapshot))) => {
                Self::Known(identity, snapshot.qps.into_keys().collect())
            }
            Some((identity, _)) => Self::Known(identity, Vec::new()),
            None => Self::Silent(outcome.process),
        }
    }

    /// A silent device gets the benefit of the doubt.
    fn may_match(&self, selectors: &[Selector], qp: Option<QpNum>) -> bool {
        match self {
            Self::Known(identity, qps) => {
                selectors.iter().all(|it| it.matches(*identity))
                    && qp.is_none_or(|qp| qps.contains(&qp))
            }
            Self::Silent(process) => selectors.iter().all(|selector| match (selector, process) {
                (Selector::Process(wanted), Some(process)) => wanted == process,
                _ => true,
            }),
        }
    }

    fn describe(&self) -> String {
        match self {
            Self::Known(identity, qps) if qps.is_empty() => identity.to_string(),
            Self::Known(identity, qps) => {
                format!("{identity}, with QPs {}", list(qps.iter(), ", "))
            }
            Self::Silent(Some(process)) => format!("process {process}, which does not answer"),
            Self::Silent(None) => "a process that does not answer".into(),
        }
    }
}

fn list(items: impl ExactSizeIterator<Item = impl ToString>, separator: &str) -> String {
    let more = items.len().checked_sub(MAX_LISTED + 1).map(|it| format!("and {} more", it + 1));
    let items = items.take(MAX_LISTED).map(|item| item.to_string());
    items.chain(more).collect::<Vec<_>>().join(separator)
}

impl Host {
    /// Whether one NIC or, with `must_be_open`, one open device fits all the selectors.
    fn has(&self, selectors: &[Selector], qp: Option<QpNum>, must_be_open: bool) -> bool {
        let fits = |device: &u8| {
            selectors.iter().all(|it| !matches!(it, Selector::Device(wanted) if wanted != device))
        };
        let is_open = self.contexts.iter().any(|context| context.may_match(selectors, qp));
        match self.devices.iter().any(fits) {
            true => is_open || !must_be_open,
            false => is_open && self.devices.is_empty(),
        }
    }

    /// Whether a process that has answered is on this side of a partition.
    fn is_known_to_have(&self, side: Selector) -> bool {
        self.contexts.iter().any(|it| matches!(it, Context::Known(it, _) if side.matches(*it)))
    }

    fn matches(&self, rule: &Rule) -> bool {
        let is_for_nic = rule.is_shared() || matches!(rule.effect, Effect::Cluster(_));
        let has_side =
            |side: &Selector| self.has(&[*side], None, !matches!(side, Selector::Device(_)));
        let has_sides = match rule.effect {
            Effect::Device(Condition::Partition(sides)) => sides.iter().all(has_side),
            _ => true,
        };
        rule.is_for_host(self.number) && self.has(&rule.devices, rule.qp, !is_for_nic) && has_sides
    }

    fn describe(&self) -> String {
        let name = self.number.map_or("The fabric".into(), |number| format!("host{number}"));
        let devices = list(self.devices.iter().map(|&it| device_name(it.into())), ", ");
        let open = list(self.contexts.iter().map(Context::describe), "\n  ");
        match (devices.is_empty(), open.is_empty()) {
            _ if !self.is_asked => format!("{name} has {devices}."),
            (true, _) => format!("{name} has these open:\n  {open}"),
            (false, true) => format!("{name} has {devices}, and no device is open."),
            (false, false) => format!("{name} has {devices}, and these are open:\n  {open}"),
        }
    }
}

impl Inventory {
    /// Asks the open devices that `faults` would reach for as much as the rules could name.
    pub fn take(live: &LiveFaults, faults: &Faults, admin: &mut AdminClient) -> Result<Self> {
        let request = match faults.rules.iter().any(|rule| rule.qp.is_some()) {
            true => AdminRequest::Snapshot,
            false => AdminRequest::Identify,
        };
        let examine = |HostFabric { host, fabric }: &HostFabric| -> Result<Host> {
            let runs = RunRecord::all(fabric).in_order_to("list the fabric's runs")?;
            let count = runs.iter().map(|run| run.devices).fold(live.devices, u8::max);
            let reaches = |rule: &Rule| rule.is_for_host(*host) && rule.is_for_cluster_nics();
            let is_asked =
                host.is_none() || faults.chaos.is_some() || faults.rules.iter().any(reaches);
            let replies = is_asked.then(|| admin.broadcast(fabric, &request, live.timeout));
            let replies = replies.transpose()?.unwrap_or_default();
            let open = replies.iter().filter_map(|it| Some(it.response.as_ref()?.0.device));
            let devices = (0..count).chain(open).collect();
            let contexts = replies.into_iter().map(Context::of).collect();
            Ok(Host { number: *host, devices, is_asked, contexts })
        };
        let place = match &live.hosts[..] {
            [HostFabric { host: None, fabric }] => {
                format!("on the fabric in {}", fabric.path().display())
            }
            _ => "in the cluster".into(),
        };
        Ok(Self { hosts: live.hosts.iter().map(examine).collect::<Result<_>>()?, place })
    }

    /// Fails if a partition's sides have been found, but on no host together.
    fn check_sides(&self, rule: &Rule) -> Result<(), FaultError> {
        let Some(sides) = rule.partitioned_processes() else { return Ok(()) };
        let [one, other] = sides.map(|side| {
            let hosts = self.hosts.iter().filter(|host| host.is_known_to_have(side));
            hosts.filter_map(|host| host.number).collect::<BTreeSet<_>>()
        });
        match one.first().zip(other.first()).filter(|_| one.is_disjoint(&other)) {
            Some((&one, &other)) => Err(rule.spans_hosts([one, other])),
            None => Ok(()),
        }
    }

    pub fn check(&self, faults: &Faults) -> Result<(), FaultError> {
        let is_idle = self.hosts.iter().all(|host| host.contexts.is_empty());
        let is_empty = is_idle && self.hosts.iter().all(|host| host.devices.is_empty());
        if is_empty || is_idle && faults.chaos.is_some() {
            return Err(FaultError::new(None, format!("no device is open {}", self.place)));
        }
        faults.rules.iter().try_for_each(|rule| self.check_sides(rule))?;
        let unmatched =
            faults.rules.iter().find(|it| !self.hosts.iter().any(|host| host.matches(it)));
        let Some(rule) = unmatched else { return Ok(()) };
        let hosts: Vec<_> =
            self.hosts.iter().filter(|host| rule.is_for_host(host.number)).collect();
        let (text, existing) = (&rule.text, list(hosts.into_iter().map(Host::describe), "\n"));
        let reason = format!("`{text}` matches nothing {}, so no rule was set.", self.place);
        Err(FaultError::new(None, format!("{reason}\n{existing}")))
    }
}
