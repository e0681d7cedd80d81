//! The registry of peers.

use super::{Exchange, ExchangeError, Pairings, Peer, Record, record};
use crate::comm::Error;
use bnxt_re_os::sync::{Mutex, lock};
use std::collections::BTreeMap;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;

/// The peers that this rank has used.
pub struct Directory {
    exchange: Box<dyn Exchange>,
    rank: usize,
    size: usize,
    own: Vec<Record>,
    pairings: Pairings,
    peers: Mutex<BTreeMap<usize, Arc<Peer>>>,
}

impl Directory {
    /// Publishes this rank's records, and waits until every rank has.
    pub fn join(
        exchange: Box<dyn Exchange>,
        own: Vec<Record>,
        pairings: Pairings,
    ) -> Result<Self, ExchangeError> {
        let (rank, size) = (exchange.rank(), exchange.size());
        if rank >= size {
            return Err(ExchangeError::new(format_args!("a job of {size} has no rank {rank}")));
        }
        exchange.publish(&record::encode(&own)?)?;
        Ok(Self { exchange, rank, size, own, pairings, peers: Mutex::new(BTreeMap::new()) })
    }

    /// This process's rank.
    pub fn rank(&self) -> usize {
        self.rank
    }

    /// How many ranks the job has.
    pub fn size(&self) -> usize {
        self.size
    }

    /// Fails unless the job has this rank.
    pub fn check_rank(&self, rank: usize) -> Result<(), Error> {
        if rank < self.size { Ok(()) } else { Err(Error::NoSuchRank { rank, size: self.size }) }
    }

    /// The peer of that rank, which is made on first use.
    pub fn peer(&self, rank: usize) -> Result<Arc<Peer>, ExchangeError> {
        if let Some(peer) = lock(&self.peers).get(&rank) {
            return Ok(peer.clone());
        }
        // Fetch without the lock, so that a slow exchange does not delay other peers. If threads
        // race, the first to insert wins.
        let route = record::decode(&self.fetch(rank)?)
            .and_then(|theirs| self.pairings.route(&self.own, &theirs, self.rank().cmp(&rank)));
        Ok(lock(&self.peers).entry(rank).or_insert_with(|| Arc::new(Peer { rank, route })).clone())
    }

    /// Catches a panic in the exchange, which could otherwise end the progress thread in mid-pass.
    fn fetch(&self, rank: usize) -> Result<Vec<u8>, ExchangeError> {
        catch_unwind(AssertUnwindSafe(|| self.exchange.fetch(rank))).unwrap_or_else(|_| {
            Err(ExchangeError::new(format_args!("it panicked when asked for rank {rank}")))
        })
    }

    /// Forgets a peer, and says whether it was known.
    pub fn release(&self, rank: usize) -> bool {
        lock(&self.peers).remove(&rank).is_some()
    }

    /// The ranks of the known peers, in order.
    pub fn known(&self) -> Vec<usize> {
        lock(&self.peers).keys().copied().collect()
    }
}
