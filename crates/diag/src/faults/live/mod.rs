//! Changing the fault rules of running programs, as `bnxt-re fault` does.

mod inventory;

use super::rule_set::MAX_RULES;
use super::shared::{RunRecord, SharedRule, Table};
use super::{Faults, HostFabric};
use crate::{AdminClient, AdminOutcome, AdminRequest};
use bnxt_re_backend::{Error, OsContext, Result, RuleNumber, within};
use inventory::Inventory;
use std::time::Duration;

/// The fabrics whose rules are to change: one, or those of a cluster's hosts.
pub struct LiveFaults {
    /// The fabrics.
    pub hosts: Vec<HostFabric>,
    /// How many NICs each is known to have, besides those of its runs and open devices.
    pub devices: u8,
    /// How long to wait for each fabric's open devices.
    pub timeout: Duration,
}

/// The outcome at each open device, with its host.
type Outcomes = Vec<(Option<usize>, AdminOutcome)>;

impl LiveFaults {
    /// Fails, with a list of what exists, if a rule matches nothing.
    pub fn check(&self, faults: &Faults, admin: &mut AdminClient) -> Result<()> {
        let count = self.hosts.iter().filter_map(|it| Some(it.host? + 1)).max();
        faults.check_hosts(count)?;
        Ok(Inventory::take(self, faults, admin)?.check(faults)?)
    }

    /// Sets rules that have passed [`Self::check`]. Those that are not shared reach only the
    /// devices that are open now.
    ///
    /// Pass the check's `admin`, which knows the devices that do not answer. Waiting for them now
    /// would use up the rules' `for`.
    pub fn inject(&self, faults: &Faults, admin: &mut AdminClient) -> Result<Outcomes> {
        faults.check_for_nic(self.hosts.first().and_then(|it| it.host))?;
        let new = self.hosts.iter().map(|host| shared_rules(host, faults));
        let new = new.collect::<Result<Vec<_>>>()?;
        let tables = || self.hosts.iter().map(|it| Table(&it.fabric)).zip(&new);
        let added = tables().try_for_each(|(table, rules)| table.add(rules));
        added
            .inspect_err(|_| tables().for_each(|(table, rules)| _ = table.remove(rules)))
            .in_order_to("write the fault rules")?;
        let mut outcomes = Vec::new();
        for (HostFabric { host, fabric }, shared) in self.hosts.iter().zip(&new) {
            let mut own = faults.clone();
            own.rules.retain(|rule| !rule.is_shared() && rule.is_for_host(*host));
            let mut replies = Vec::new();
            if !shared.is_empty() {
                replies = Table(fabric).announce(admin, self.timeout)?;
            }
            if !own.is_empty() {
                let request = AdminRequest::Inject(own.to_string());
                // A device that took the shared rules is reported once.
                replies.retain(AdminOutcome::has_failed);
                replies.extend(admin.deliver(fabric, &request, self.timeout)?);
            }
            outcomes.extend(replies.into_iter().map(|reply| (*host, reply)));
        }
        Ok(outcomes)
    }

    /// Whether any of `faults` would stay until it is cleared, for want of a `for` or a run.
    pub fn would_stand(&self, faults: &Faults) -> bool {
        let has_run = |it: &HostFabric| RunRecord::enclosing_fifo(&it.fabric).is_some();
        faults.rules.iter().any(super::rule::Rule::is_open_ended) && !self.hosts.iter().any(has_run)
    }

    /// Removes every rule, shared or not.
    pub fn clear(&self) -> Result<Outcomes> {
        let mut outcomes = Vec::new();
        for HostFabric { host, fabric } in &self.hosts {
            Table(fabric).clear().in_order_to("remove the fault rules")?;
            let request = AdminRequest::ClearFaults;
            let replies = AdminClient::default().broadcast(fabric, &request, self.timeout)?;
            outcomes.extend(replies.into_iter().map(|reply| (*host, reply)));
        }
        Ok(outcomes)
    }
}

/// Those of `faults` that a host's fabric is to share, numbered after the rules that it has.
fn shared_rules(
    HostFabric { host, fabric }: &HostFabric,
    faults: &Faults,
) -> Result<Vec<SharedRule>> {
    let action = "read the fabric's fault rules";
    let old = Table(fabric).read_unspent().in_order_to(action)?;
    let runs = RunRecord::all(fabric).in_order_to(action)?;
    let numbers = old.iter().map(|it| it.record.number.0);
    let initial = runs.iter().flat_map(|run| &run.rules).map(|(number, _)| number.0);
    let last = numbers.chain(initial).max().unwrap_or(0);
    let (seed, run) = (faults.seed.unwrap_or(0), RunRecord::enclosing_fifo(fabric));
    let rules = faults.rules.iter().filter(|rule| rule.is_shared() && rule.is_for_host(*host));
    let new: Vec<_> = (last + 1..)
        .zip(rules)
        .map(|(number, rule)| SharedRule::new(rule, RuleNumber(number), seed, run.clone()))
        .collect();
    let total = new.len() + old.iter().filter(|it| it.record.firing.is_none()).count();
    within("the number of fault rules", total as u64, MAX_RULES as u64)?;
    Ok(new)
}

impl From<super::FaultError> for Error {
    fn from(error: super::FaultError) -> Self {
        Self::Invalid(error.to_string())
    }
}
