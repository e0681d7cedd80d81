//! Incoming requests that wait for a bound port to start listening.

use crate::protocol::ConnectRequest;
use crate::transport::Peer;
use std::collections::{BTreeMap, BTreeSet};
use std::ops::RangeInclusive;
use std::time::Instant;

pub struct PendingRequest {
    pub peer: Peer,
    pub from: u32,
    pub request: ConnectRequest,
    pub until: Instant,
}

/// The requests are numbered in order of arrival.
#[derive(Default)]
pub struct PendingRequests {
    by_number: BTreeMap<u64, PendingRequest>,
    by_port: BTreeSet<(u16, u64)>,
    by_sender: BTreeSet<(Peer, u32, u64)>,
    last_number: u64,
}

impl PendingRequests {
    pub fn push(&mut self, pending: PendingRequest) {
        self.last_number += 1;
        self.by_port.insert((pending.request.destination.port(), self.last_number));
        self.by_sender.insert((pending.peer, pending.from, self.last_number));
        self.by_number.insert(self.last_number, pending);
    }

    pub fn get(&self, number: u64) -> &PendingRequest {
        &self.by_number[&number]
    }

    pub fn remove(&mut self, number: u64) -> PendingRequest {
        let pending = self.by_number.remove(&number).expect("the request is pending");
        self.by_port.remove(&(pending.request.destination.port(), number));
        self.by_sender.remove(&(pending.peer, pending.from, number));
        pending
    }

    /// When the oldest request expires, and its number.
    pub fn oldest(&self) -> Option<(Instant, u64)> {
        self.by_number.first_key_value().map(|(&number, pending)| (pending.until, number))
    }

    /// The numbers of the requests for a port, oldest first.
    pub fn for_port(&self, port: u16) -> Vec<u64> {
        self.by_port.range((port, 0)..=(port, u64::MAX)).map(|&(_, number)| number).collect()
    }

    /// Drops the requests that a peer sent from these communication IDs.
    pub fn withdraw(&mut self, peer: Peer, from: RangeInclusive<u32>) {
        let range = (peer, *from.start(), 0)..=(peer, *from.end(), u64::MAX);
        while let Some(&(.., number)) = self.by_sender.range(range.clone()).next() {
            self.remove(number);
        }
    }
}
