//! Reading and changing the shared rules of one fabric.

use super::files::Records;
use super::{RunFifo, SharedRule, SharedRules};
use crate::faults::rule::{Condition, Effect};
use crate::faults::timeline::now;
use crate::{AdminClient, AdminOutcome, AdminRequest};
use bnxt_re_backend::{OsContext, Result};
use bnxt_re_emulator::fabric::Fabric;
use bnxt_re_os::Words;
use std::fs::File;
use std::io;
use std::time::Duration;

/// The header has a word for each device number, in which a bandwidth cap is accounted. rdma_cm
/// lists the rules often, so they are kept apart from the fabric's many sockets.
const RULES: Records = Records { folder: Some("faults"), prefix: "fault-", header: 8 << u8::BITS };

#[derive(Clone, Copy)]
pub struct Table<'a>(pub &'a Fabric);

fn is_orphan(shared: &SharedRule) -> bool {
    shared.is_from_earlier_boot() || shared.record.run.as_deref().is_some_and(RunFifo::has_ended)
}

/// The order in which a rule sets the port to this state, if it does so without a trigger.
fn sets_port(shared: &SharedRule, state: Condition) -> Option<(Duration, u32)> {
    let (begins, _) = shared.window().filter(|_| shared.rule.effect == Effect::Device(state))?;
    Some((begins, shared.record.number.0))
}

/// Whether `up` has already followed `down`.
fn has_followed(up: &SharedRule, down: &SharedRule, now: Duration) -> bool {
    let orders = sets_port(up, Condition::PortUp).zip(sets_port(down, Condition::PortDown));
    orders.is_some_and(|(up, down)| down < up && up.0 <= now)
}

/// Removes the rules that can have no more effect, and returns them in a safe order for deletion.
fn take_spent(rules: &mut Vec<SharedRule>) -> Vec<SharedRule> {
    let now = now();
    let mut spent: Vec<_> =
        rules.extract_if(.., |it| it.has_expired(now) || is_orphan(it)).collect();
    let others = rules.clone();
    spent.extend(rules.extract_if(.., |down| {
        let covers =
            |up: &SharedRule| up.rule.devices.iter().all(|it| down.rule.devices.contains(it));
        others.iter().any(|up| has_followed(up, down, now) && covers(up))
    }));
    let others = rules.clone();
    spent.extend(rules.extract_if(.., |up| {
        sets_port(up, Condition::PortUp).is_some_and(|(begins, _)| begins <= now)
            && !others.iter().any(|down| has_followed(up, down, now))
    }));
    spent
}

impl Table<'_> {
    fn read_all(self) -> io::Result<Vec<SharedRule>> {
        let mut rules = SharedRules(RULES.read_all(self.0)?).parse();
        rules.sort_by_key(|it| (it.record.time, it.record.number.0));
        Ok(rules)
    }

    /// The rules in the order of their setting, except those of runs that have ended.
    pub fn read(self) -> io::Result<Vec<SharedRule>> {
        self.read_all().map(|rules| rules.into_iter().filter(|it| !is_orphan(it)).collect())
    }

    /// The rules that have an effect, or may yet have one.
    pub fn read_unspent(self) -> io::Result<Vec<SharedRule>> {
        let mut rules = self.read_all()?;
        take_spent(&mut rules);
        Ok(rules)
    }

    /// Deletes the rules that can have no more effect, and says whether there were any.
    pub fn prune(self) -> io::Result<bool> {
        let spent = take_spent(&mut self.read_all()?);
        self.remove(&spent).map(|()| !spent.is_empty())
    }

    /// Adds all of the rules, or none.
    pub fn add(self, rules: &[SharedRule]) -> io::Result<()> {
        self.prune()?;
        let added = rules.iter().try_for_each(|it| RULES.write(self.0, it.record.id, &it.record));
        added.inspect_err(|_| _ = self.remove(rules))
    }

    pub fn remove(self, rules: &[SharedRule]) -> io::Result<()> {
        rules.iter().try_for_each(|it| RULES.remove(self.0, it.record.id))
    }

    pub fn clear(self) -> io::Result<()> {
        // Oldest first, or a NIC could see a `port=down` without the `port=up` that followed it.
        self.remove(&self.read_all()?)?;
        RULES.ids(self.0)?.into_iter().try_for_each(|id| RULES.remove(self.0, id))
    }

    /// Tells the open NICs that the rules have changed, and waits up to `timeout` for them.
    pub fn announce(self, admin: &mut AdminClient, timeout: Duration) -> Result<Vec<AdminOutcome>> {
        let rules = self.read().in_order_to("read the fabric's fault rules")?;
        let rules = SharedRules(rules.into_iter().map(|it| it.record).collect());
        admin.deliver(self.0, &AdminRequest::FollowShared(rules), timeout)
    }

    /// Maps the word in which a device's processes account a bandwidth cap.
    pub fn map_cap(self, cap: &SharedRule, device: u8) -> io::Result<Words> {
        let file =
            File::options().read(true).write(true).open(RULES.path(self.0, cap.record.id))?;
        Words::in_file(&file, 8 * u64::from(device), 1)
    }
}
