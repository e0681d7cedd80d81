//! Asking a fabric's devices for their snapshots.

use crate::process::{self, Command};
use anyhow::Result;
use bnxt_re::Fabric;
use bnxt_re_diag::{AdminClient, AdminOutcome, AdminRequest, AdminResponse};
use bnxt_re_emulator::Snapshot;
use std::collections::{BTreeMap, HashMap};
use std::time::Duration;

/// A device that takes longer is shown as silent, and is not waited for again.
const TIMEOUT: Duration = Duration::from_secs(1);

/// An open device.
pub struct Device {
    /// Zero if the process cannot be seen from here.
    pub pid: u32,
    pub command: Command,
    pub is_stopped: bool,
    /// `None` if the device did not respond.
    pub snapshot: Option<Snapshot>,
}

impl Device {
    /// "server (process 311)", with the rank if it has one.
    pub fn name(&self) -> String {
        let rank = self.snapshot.as_ref().and_then(|snapshot| snapshot.identity.rank);
        let rank = rank.map(|rank| format!(", rank {rank}")).unwrap_or_default();
        format!("{} (process {}{rank})", self.command.name, self.pid)
    }
}

/// A fabric's devices, by member id.
pub type Sample = BTreeMap<u64, Device>;

pub struct Sampler {
    pub fabric: Fabric,
    admin: AdminClient,
    commands: HashMap<u64, Command>,
}

impl Sampler {
    pub fn new(fabric: Fabric) -> Self {
        Self { fabric, admin: AdminClient::default(), commands: HashMap::new() }
    }

    pub fn take(&mut self) -> Result<Sample> {
        let replies = match self.admin.broadcast(&self.fabric, &AdminRequest::Snapshot, TIMEOUT) {
            // A private fabric goes when its run ends.
            Err(_) if !self.fabric.path().exists() => Vec::new(),
            replies => replies?,
        };
        let mut known = std::mem::take(&mut self.commands);
        let device = |AdminOutcome { member, process, response, .. }| {
            let pid = process.unwrap_or(0);
            let command = known.remove(&member).unwrap_or_else(|| Command::of(pid));
            self.commands.insert(member, command.clone());
            let snapshot = match response {
                Some((_, AdminResponse::Snapshot(snapshot))) => Some(*snapshot),
                _ => None,
            };
            let is_stopped = snapshot.is_none() && process::is_stopped(pid);
            (member, Device { pid, command, is_stopped, snapshot })
        };
        Ok(replies.into_iter().map(device).collect())
    }
}
