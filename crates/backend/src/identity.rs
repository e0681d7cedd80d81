//! Which NIC one is.

use serde::{Deserialize, Serialize};
use std::fmt;

/// A NIC, as its user knows it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Identity {
    /// The process that has opened it.
    pub process: u32,
    /// That process's rank, if it is part of a job.
    pub rank: Option<u32>,
    /// The number in its name.
    pub device: u8,
}

impl Identity {
    /// Where launchers put the rank, the innermost first.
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

impl fmt::Display for Identity {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} of process {}", self.name(), self.process)?;
        self.rank.map_or(Ok(()), |rank| write!(f, " (rank {rank})"))
    }
}
