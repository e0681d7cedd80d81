//! A launcher's presence on its fabrics: it bounds the life of the rules that are set in the run.

use super::files::Records;
use super::{RunFifo, SharedRule, Table};
use crate::faults::rule::{Condition, Effect, Rule};
use crate::faults::timeline::now;
use crate::faults::values::Selector;
use crate::faults::{Faults, HostFabric};
use crate::{AdminClient, AdminRequest};
use bnxt_re_backend::{OsContext, Result, RuleNumber};
use bnxt_re_emulator::fabric::Fabric;
use bnxt_re_os::secret;
use serde::{Deserialize, Serialize};
use std::collections::BTreeSet;
use std::io;
use std::path::PathBuf;
use std::time::Duration;

const RUNS: Records = Records { folder: None, prefix: "run-", header: 0 };
/// How long a launcher waits for other runs' NICs to follow a change.
const ANNOUNCE_TIMEOUT: Duration = Duration::from_millis(200);

/// What a fabric knows of a run.
#[derive(Serialize, Deserialize)]
pub struct RunRecord {
    id: u64,
    /// How many NICs its programs see.
    pub devices: u8,
    /// The rules that it was started with and gives its processes, with the user's numbers.
    pub rules: Vec<(RuleNumber, String)>,
}

fn fifo_path(fabric: &Fabric, id: u64) -> PathBuf {
    RUNS.path(fabric, id).with_extension("fifo")
}

fn unregister(fabric: &Fabric, id: u64) {
    // What cannot be removed does no harm, since a FIFO without a writer shows the end too.
    let _ = (std::fs::remove_file(fifo_path(fabric, id)), RUNS.remove(fabric, id));
}

impl RunRecord {
    /// The run that this process is in, if that run is on this fabric.
    pub fn enclosing(fabric: &Fabric) -> Option<Self> {
        let id = u64::from_str_radix(&std::env::var(Run::VARIABLE).ok()?, 16).ok()?;
        RUNS.read(fabric, id).ok()?
    }

    /// The FIFO of the run that this process is in, which may be on another fabric.
    pub fn enclosing_fifo(fabric: &Fabric) -> Option<PathBuf> {
        let find = |fabric: &Fabric| Some(fifo_path(fabric, Self::enclosing(fabric)?.id));
        std::env::var_os(Run::VARIABLE)?;
        let path = find(fabric).or_else(|| find(&Fabric::from_env().ok()?));
        path.filter(|path| !RunFifo::has_ended(path))
    }

    /// The runs on a fabric. The files of killed launchers are removed.
    pub fn all(fabric: &Fabric) -> io::Result<Vec<Self>> {
        let mut runs: Vec<Self> = RUNS.read_all(fabric)?;
        let killed = runs.extract_if(.., |run| RunFifo::has_ended(&fifo_path(fabric, run.id)));
        killed.for_each(|run| unregister(fabric, run.id));
        Ok(runs)
    }

    /// Whether the run was started with this rule.
    pub fn has(&self, rule: &Rule) -> bool {
        self.rules.iter().any(|(_, text)| *text == rule.text)
    }

    /// The user's number for a rule, if the run has given it to its processes at this index.
    pub fn number_of(&self, index: usize, rule: &Rule) -> Option<RuleNumber> {
        self.rules.get(index).filter(|(_, text)| *text == rule.text).map(|(number, _)| *number)
    }

    /// Whether the launcher has given this rule to the fabric, so that a NIC must not add it too.
    pub fn has_shared(&self, rule: &Rule) -> bool {
        rule.is_shared() && self.has(rule)
    }
}

/// A launcher's run. The shared rules that are set in it end when this is dropped, or when the
/// process dies.
pub struct Run {
    id: u64,
    devices: u8,
    fabrics: Vec<(Fabric, RunFifo)>,
    rules: Vec<SharedRule>,
}

impl Run {
    /// The environment variable that gives a run's processes its [`Self::id`].
    pub const VARIABLE: &str = "BNXT_RE_RUN";

    /// Registers a run whose hosts each have `devices` NICs, and sets those of `faults` that are
    /// shared. The run's processes should still get all of `faults`.
    pub fn begin(hosts: &[HostFabric], devices: u8, faults: &Faults) -> Result<Self> {
        let mut run = Self { id: secret(), devices, fabrics: Vec::new(), rules: Vec::new() };
        let new_rules = |HostFabric { host, fabric }: &HostFabric| {
            // A nested run inherits the outer run's rules, and must not start their timers again.
            let mut rules = faults.not_inherited(fabric).rules;
            rules.retain(|rule| rule.is_shared() && rule.is_for_host(*host));
            rules
        };
        let new: Vec<_> = hosts.iter().map(|it| (&it.fabric, new_rules(it))).collect();
        // Stopped processes are found first, so that waiting for them uses up no rule's `for`.
        let mut admin = AdminClient::default();
        for (fabric, _) in new.iter().filter(|(_, rules)| !rules.is_empty()) {
            admin.broadcast(fabric, &AdminRequest::Identify, ANNOUNCE_TIMEOUT)?;
        }
        for (fabric, rules) in new {
            let (seed, fifo) = (faults.seed.unwrap_or(0), fifo_path(fabric, run.id));
            let share = |rule: &Rule| SharedRule::new(rule, rule.number, seed, Some(fifo.clone()));
            let rules: Vec<_> = rules.iter().map(share).collect();
            let registered = run.register(fabric, faults);
            // A program that has no use for the files must run even if they cannot be written.
            if !rules.is_empty() {
                let action = format!("set fault rules in {}", fabric.path().display());
                registered.and_then(|()| Table(fabric).add(&rules)).in_order_to(action)?;
                Table(fabric).announce(&mut admin, ANNOUNCE_TIMEOUT)?;
                run.rules.extend(rules);
            }
        }
        Ok(run)
    }

    /// Registers the run on another fabric, and sets no rules there. Its processes that move there
    /// then do not take the shared rules among `faults` for their own.
    pub fn register(&mut self, fabric: &Fabric, faults: &Faults) -> io::Result<()> {
        RunRecord::all(fabric)?;
        // The FIFO comes first, or another launcher could take this run for a killed one.
        self.fabrics.push((fabric.clone(), RunFifo::create(&fifo_path(fabric, self.id))?));
        let rules = faults.numbered_rules().map(|(number, text)| (number, text.into())).collect();
        RUNS.write(fabric, self.id, &RunRecord { id: self.id, devices: self.devices, rules })
    }

    /// The value for [`Self::VARIABLE`].
    pub fn id(&self) -> String {
        format!("{:016x}", self.id)
    }

    /// The rules on the run's fabrics that were set outside any run, and so may have been forgotten.
    pub fn standing_rules(&self) -> BTreeSet<String> {
        let rules = self.fabrics.iter().flat_map(|(it, _)| Table(it).read_unspent()).flatten();
        let is_standing = |it: &SharedRule| {
            it.record.run.is_none() && it.rule.effect != Effect::Device(Condition::PortUp)
        };
        rules.filter(is_standing).map(|it| it.rule.text).collect()
    }

    /// Whether the rule of this number has removed a device. No NIC may have been open to say so.
    pub fn has_removed_device(&self, number: RuleNumber) -> bool {
        let exists = |it: &Selector| matches!(*it, Selector::Device(it) if it < self.devices);
        self.rules.iter().any(|shared| {
            shared.record.number == number
                && shared.rule.effect == Effect::Device(Condition::Removed)
                && shared.rule.devices.iter().all(exists)
                && shared.window().is_some_and(|(begins, _)| begins <= now())
        })
    }
}

impl Drop for Run {
    fn drop(&mut self) {
        self.fabrics.iter().for_each(|(fabric, _)| unregister(fabric, self.id));
        for (fabric, _) in &self.fabrics {
            // The hang-up would tell most NICs, but only after the launcher's caller has gone on.
            if Table(fabric).prune().is_ok_and(|has_changed| has_changed) {
                let _ = Table(fabric).announce(&mut AdminClient::default(), ANNOUNCE_TIMEOUT);
            }
        }
    }
}
