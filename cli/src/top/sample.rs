//! Asking a fabric's devices for their snapshots.

use crate::cluster::{Cluster, host_at, host_name};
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
    /// Its host, in a cluster.
    pub host: Option<usize>,
    pub command: Command,
    pub is_stopped: bool,
    /// `None` if the device did not respond.
    pub snapshot: Option<Snapshot>,
}

impl Device {
    /// "server (process 311)", with the rank and the host if it has them.
    pub fn name(&self) -> String {
        let rank = self.snapshot.as_ref().and_then(|snapshot| snapshot.identity.rank);
        let rank = rank.map(|rank| format!(", rank {rank}")).unwrap_or_default();
        let host = self.host.map(|host| format!(" on {}", host_name(host))).unwrap_or_default();
        format!("{} (process {}{rank}){host}", self.command.name, self.pid)
    }
}

/// The devices of a fabric or a cluster, by member id.
pub type Sample = BTreeMap<u64, Device>;

pub struct Sampler {
    pub fabric: Fabric,
    /// The fabric itself, or each of a cluster's with its host.
    parts: Vec<(Option<usize>, Fabric)>,
    admin: AdminClient,
    commands: HashMap<u64, Command>,
}

impl Sampler {
    pub fn new(fabric: Fabric) -> Result<Self> {
        let parts = match Cluster::of(&fabric) {
            Some(cluster) => cluster.hosts()?.into_iter().map(|it| (it.host, it.fabric)).collect(),
            None => vec![(None, fabric.clone())],
        };
        Ok(Self { fabric, parts, admin: AdminClient::default(), commands: HashMap::new() })
    }

    pub fn take(&mut self) -> Result<Sample> {
        let (mut known, mut sample) = (std::mem::take(&mut self.commands), Sample::new());
        for &(host, ref fabric) in &self.parts {
            let replies = match self.admin.broadcast(fabric, &AdminRequest::Snapshot, TIMEOUT) {
                // A private fabric goes when its run ends.
                Err(_) if !fabric.path().exists() => Vec::new(),
                replies => replies?,
            };
            for AdminOutcome { member, process, response, .. } in replies {
                let pid = process.unwrap_or(0);
                let command = known.remove(&member).unwrap_or_else(|| Command::of(pid));
                self.commands.insert(member, command.clone());
                let snapshot = match response {
                    Some((_, AdminResponse::Snapshot(snapshot))) => Some(*snapshot),
                    _ => None,
                };
                let is_stopped = snapshot.is_none() && process::is_stopped(pid);
                sample.insert(member, Device { pid, host, command, is_stopped, snapshot });
            }
        }
        find_remote_peers(&mut sample);
        Ok(sample)
    }
}

/// A device knows only the address of a peer on another host. In a cluster, the sample has the rest.
fn find_remote_peers(sample: &mut Sample) {
    let mut owners = HashMap::new();
    for (&member, device) in sample.iter() {
        let (Some(host), Some(snapshot)) = (device.host, &device.snapshot) else { continue };
        owners.extend(snapshot.qps.keys().map(|&qp| ((host, qp), (member, device.pid))));
    }
    let snapshots = sample.values_mut().filter_map(|device| device.snapshot.as_mut());
    for qp in snapshots.flat_map(|snapshot| snapshot.qps.values_mut()) {
        let host = qp.peer_host.and_then(|gid| host_at(gid.to_ipv4_mapped()?));
        if let Some(&(member, pid)) = host.zip(qp.peer).and_then(|peer| owners.get(&peer)) {
            (qp.peer_member, qp.peer_process) = (Some(member), Some(pid));
        }
    }
}
