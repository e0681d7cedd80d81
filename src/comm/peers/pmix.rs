//! The exchange between ranks that `mpirun` or `srun` started.

use super::exchange::{Exchange, ExchangeError, Gathered};
use crate::comm::pmix::Client;
use std::time::Duration;

pub(super) struct PmixExchange {
    client: &'static Client,
    timeout: Duration,
    records: Gathered,
}

impl PmixExchange {
    pub fn connect(timeout: Duration) -> Result<Self, ExchangeError> {
        let client = Client::get().map_err(ExchangeError::new)?;
        Ok(Self { client, timeout, records: Gathered::default() })
    }
}

impl Exchange for PmixExchange {
    fn rank(&self) -> usize {
        self.client.own.rank as usize
    }

    fn size(&self) -> usize {
        self.client.size as usize
    }

    fn publish(&self, records: &[u8]) -> Result<(), ExchangeError> {
        self.records.fill(|| self.client.gather(records, self.timeout).map_err(ExchangeError::new))
    }

    fn fetch(&self, rank: usize) -> Result<Vec<u8>, ExchangeError> {
        self.records.fetch(rank)
    }
}
