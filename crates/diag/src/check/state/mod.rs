//! The checker's picture of a NIC.

mod objects;
mod traffic;

use crate::check::completions::Completions;
use crate::check::findings::Findings;
use crate::check::ledger::Ledger;
use crate::check::receives::{Claims, Receives};
use crate::check::regions::Regions;
use crate::check::rings::{Laps, Table};
use crate::check::sends::Loans;
use bnxt_re_backend::{CqId, QpNum};
use bnxt_re_emulator::hooks::{Object, Receiver};
use std::collections::BTreeMap;

struct SendQueue {
    loans: Loans,
    laps: Laps,
    indices: u32,
    table: Option<Table>,
    /// Whether its last doorbell came from a provider that sets `valid`.
    is_current: bool,
    /// Its share of what its CQ is owed.
    owed: u32,
    handle: u64,
    send_cq: CqId,
    recv_cq: CqId,
    receiver: Receiver,
}

/// Where a queue's receives will complete.
#[derive(Clone, Copy, PartialEq)]
enum Destination {
    Unknown,
    One(CqId),
    Several,
}

struct ReceiveQueue {
    receives: Receives,
    laps: Laps,
    entries: u32,
    destination: Destination,
    /// Whether what is posted is flushed.
    is_stopped: bool,
}

impl ReceiveQueue {
    fn new(owner: Object, entries: u32, destination: Destination) -> Self {
        let (receives, laps) = (Receives::new(owner), Laps::new());
        Self { receives, laps, entries, destination, is_stopped: false }
    }

    fn cq<'a>(&self, cqs: &'a mut BTreeMap<CqId, Completions>) -> Option<&'a mut Completions> {
        let Destination::One(cq) = self.destination else { return None };
        cqs.get_mut(&cq)
    }
}

pub struct State {
    pub findings: Findings,
    pub ledger: Ledger,
    pub regions: Regions,
    senders: BTreeMap<QpNum, SendQueue>,
    receivers: BTreeMap<Receiver, ReceiveQueue>,
    cqs: BTreeMap<CqId, Completions>,
    /// The QP that a CQE on a CQ names by a handle.
    handles: BTreeMap<(CqId, u64), QpNum>,
    claims: Claims,
    /// The QPs that may have posted a buffer since anything last arrived.
    lenders: Vec<QpNum>,
}

impl State {
    pub fn new(findings: Findings) -> Self {
        Self {
            findings,
            ledger: Ledger::default(),
            regions: Regions::default(),
            senders: BTreeMap::new(),
            receivers: BTreeMap::new(),
            cqs: BTreeMap::new(),
            handles: BTreeMap::new(),
            claims: Claims::default(),
            lenders: Vec::new(),
        }
    }

    /// Reports what has leaked, and brings the counts on disk up to date.
    pub fn finish(&mut self, when: &str) {
        for receiver in self.receivers.keys().copied().collect::<Vec<_>>() {
            self.stop_receives(receiver);
        }
        self.ledger.close(when, &mut self.findings);
        self.findings.save();
    }
}
