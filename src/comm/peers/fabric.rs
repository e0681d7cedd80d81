//! The exchange between ranks on one fabric.

use super::exchange::{DEFAULT_TIMEOUT, Exchange, ExchangeError, Gathered};
use crate::Fabric;
use std::time::Duration;

/// An [`Exchange`] between the processes or threads of one [`Fabric`].
#[derive(Debug)]
pub struct FabricExchange {
    fabric: Fabric,
    job: String,
    rank: usize,
    size: usize,
    timeout: Duration,
    records: Gathered,
}

impl FabricExchange {
    /// The environment variable in which `bnxt-re run --ranks` gives a process its rank.
    pub const RANK_VARIABLE: &str = "BNXT_RE_RANK";
    /// The variable for the number of ranks.
    pub const SIZE_VARIABLE: &str = "BNXT_RE_RANKS";
    /// The variable for the job's name.
    pub const JOB_VARIABLE: &str = "BNXT_RE_JOB";
    /// The variable for the path of the fabric on which the ranks meet. In a cluster, that is not
    /// the fabric of any rank's devices.
    pub const FABRIC_VARIABLE: &str = "BNXT_RE_JOB_FABRIC";

    /// One rank's side of a job. Publishing checks the arguments, as [`Fabric::gather`] does.
    pub fn new(fabric: &Fabric, job: &str, rank: usize, size: usize) -> Self {
        let (fabric, job, timeout) = (fabric.clone(), job.to_owned(), DEFAULT_TIMEOUT);
        Self { fabric, job, rank, size, timeout, records: Gathered::default() }
    }

    /// Sets how long to wait for the other ranks. The default is two minutes.
    #[must_use]
    pub fn timeout(self, timeout: Duration) -> Self {
        Self { timeout, ..self }
    }
}

impl Exchange for FabricExchange {
    fn rank(&self) -> usize {
        self.rank
    }

    fn size(&self) -> usize {
        self.size
    }

    fn publish(&self, records: &[u8]) -> Result<(), ExchangeError> {
        let Self { fabric, job, rank, size, timeout, .. } = self;
        self.records.fill(|| {
            fabric.gather(job, *rank, *size, records, *timeout).map_err(ExchangeError::new)
        })
    }

    fn fetch(&self, rank: usize) -> Result<Vec<u8>, ExchangeError> {
        self.records.fetch(rank)
    }
}
