//! The identity of a NIC, for messages and reports.

use serde::{Deserialize, Serialize};
use std::fmt;

/// Identifies a NIC by its process and its device number.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Identity {
    /// The process that opened the NIC.
    pub process: u32,
    /// That process's rank, if it is part of a job.
    pub rank: Option<u32>,
    /// The `N` in `bnxt_reN`.
    pub device: u8,
}

impl Identity {
    /// The variables in which launchers put the rank, innermost launcher first.
    const RANK_VARIABLES: [&str; 4] = ["PMIX_RANK", "BNXT_RE_RANK", "PMI_RANK", "SLURM_PROCID"];

    /// This process's device of that number.
    pub fn here(device: u8) -> Self {
        let rank = |name| std::env::var(name).ok()?.trim().parse().ok();
        let rank = Self::RANK_VARIABLES.into_iter().find_map(rank);
        Self { process: std::process::id(), rank, device }
    }

    /// The name that verbs gives the device.
    pub fn name(self) -> String {
        device_name(self.device.into())
    }
}

/// `bnxt_re0`, `bnxt_re1` and so on.
pub fn device_name(number: usize) -> String {
    format!("bnxt_re{number}")
}

/// The variable that names the folder of a process's cluster.
pub const CLUSTER_VARIABLE: &str = "BNXT_RE_CLUSTER";
/// The variable that names a process's host in a cluster, as [`host_name`] does.
pub const HOST_VARIABLE: &str = "BNXT_RE_HOST";
/// The most hosts in a cluster.
pub const MAX_HOSTS: usize = 64;

/// `host0`, `host1` and so on.
pub fn host_name(number: usize) -> String {
    format!("host{number}")
}

/// The number of this process's host, if it is in a cluster.
pub fn this_host() -> Option<usize> {
    std::env::var(HOST_VARIABLE)
        .ok()?
        .strip_prefix("host")?
        .parse()
        .ok()
        .filter(|&it| it < MAX_HOSTS)
}

impl fmt::Display for Identity {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} of process {}", self.name(), self.process)?;
        self.rank.map_or(Ok(()), |rank| write!(f, " (rank {rank})"))
    }
}
