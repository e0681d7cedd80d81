//! A NIC's queues at one moment, for `bnxt-re top`.

use super::Nic;
use crate::cq::CqSnapshot;
use crate::fabric::BLOCK_SIZE;
use crate::journal::Explanation;
use crate::qp::QpSnapshot;
use bnxt_re_backend::{Counters, CqId, Identity, QpNum};
use nix::time::{ClockId, clock_gettime};
use serde::{Deserialize, Serialize};
use std::collections::{BTreeMap, HashMap};
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

/// A NIC at one moment.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Snapshot {
    /// Which NIC this is.
    pub identity: Identity,
    /// When the snapshot was taken, by the monotonic clock.
    pub taken: Duration,
    /// The counters.
    pub counters: Counters,
    /// A number that changes whenever the program polls a CQ and finds it empty.
    pub polls: u32,
    /// The QPs.
    pub qps: BTreeMap<QpNum, QpSnapshot>,
    /// The CQs that those QPs use.
    pub cqs: BTreeMap<CqId, CqSnapshot>,
    /// The latest explanations, oldest first.
    pub explanations: Vec<Explanation>,
}

impl Nic {
    /// Takes a snapshot of the NIC's queues.
    pub fn snapshot(&self) -> Snapshot {
        let beats = self.engines.cells.iter().map(|cell| cell.heartbeat.load(Relaxed));
        let mut snapshot = Snapshot {
            identity: self.common.identity,
            polls: beats.fold(0, u32::wrapping_add),
            explanations: self.explanations().unwrap_or_default(),
            ..Snapshot::default()
        };
        self.engines.each(|engine| {
            snapshot.counters += engine.counters();
            snapshot.qps.extend(engine.snapshot_qps());
            for (_, qp) in &engine.qps {
                for cq in qp.cqs() {
                    snapshot.cqs.entry(cq).or_insert_with(|| {
                        engine.cx.cqs.with(cq.0, |writer| writer.snapshot()).unwrap_or_default()
                    });
                }
            }
        });
        snapshot.taken = clock_gettime(ClockId::CLOCK_MONOTONIC).map_or(Duration::ZERO, Into::into);
        let (member, mut owners) = (&self.common.member, HashMap::new());
        for qp in snapshot.qps.values_mut() {
            let (Some(peer), None) = (qp.peer, qp.peer_host) else { continue };
            let find = || {
                let place = member.find(peer).ok().flatten();
                (place.map(|place| place.member), member.owner(peer).map(|owner| owner.process))
            };
            (qp.peer_member, qp.peer_process) =
                *owners.entry(peer.0 / BLOCK_SIZE).or_insert_with(find);
        }
        snapshot
    }
}
