//! A NIC's queues at one moment, for `bnxt-re top`. It reads only what the data path keeps anyway.

use crate::direct::catch_up;
use crate::engine::Engine;
use crate::fabric::BLOCK_SIZE;
use crate::qp::Qp;
use crate::requester::{Cursor, Requester};
use crate::responder::Source;
use crate::{Explanation, Nic};
use bnxt_re_backend::{
    Counters, CqId, Fill, Gauge, Gid, Identity, QpNum, QpState, Refusal, SrqId, Transport,
};
use nix::time::{ClockId, clock_gettime};
use serde::{Deserialize, Serialize};
use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

const PSNS: u32 = 1 << 24;

/// A NIC at one moment.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Snapshot {
    /// Whose it is.
    pub identity: Identity,
    /// When it was taken, by the monotonic clock.
    pub taken: Duration,
    /// Its totals.
    pub counters: Counters,
    /// A number that moves whenever the program polls a CQ and finds it empty.
    pub polls: u32,
    /// Its QPs.
    pub qps: BTreeMap<QpNum, QpSnapshot>,
    /// The CQs that they use.
    pub cqs: BTreeMap<CqId, CqSnapshot>,
    /// Its latest explanations, oldest first.
    pub explanations: Vec<Explanation>,
}

/// A count of packets that wraps.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Odometer {
    /// The count.
    pub reading: u32,
    /// Where it wraps.
    pub modulus: u32,
}

/// A QP at one moment.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct QpSnapshot {
    /// RC or UD.
    pub transport: Transport,
    /// Its state.
    pub state: QpState,
    /// The QP that it is connected to.
    pub peer: Option<QpNum>,
    /// The peer's address, if it is on another host.
    pub peer_host: Option<Gid>,
    /// The fabric's member that last had the peer's number.
    pub peer_member: Option<u64>,
    /// That member's process, which may have gone.
    pub peer_process: Option<u32>,
    /// Send requests that have been posted and have not finished.
    pub sends: Fill,
    /// The operation of the oldest of them.
    pub oldest_send: Option<String>,
    /// Why the peer did not take that one.
    pub refusal: Option<Refusal>,
    /// Whether its timeout is 0, so that it never resends to a silent peer.
    pub never_resends: bool,
    /// Receives that are posted, to it or to its SRQ.
    pub receives: Fill,
    /// Its SRQ.
    pub srq: Option<SrqId>,
    /// Where sends complete.
    pub send_cq: CqId,
    /// Where receives complete.
    pub recv_cq: CqId,
    /// Packets that it has sent, and for RC has had acknowledged.
    pub sent: Odometer,
    /// Packets that it has taken.
    pub received: Odometer,
    /// Why it has stopped.
    pub failure: Option<String>,
}

/// A CQ at one moment.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct CqSnapshot {
    /// Completions that the program has not taken.
    pub unread: Fill,
    /// If not, it is an upper bound from the last doorbell, which a driver may put off.
    pub is_exact: bool,
    /// All the CQEs that it has been given.
    pub written: u64,
    /// Whether the program has asked for an event.
    pub is_armed: bool,
}

/// The requests from the one at `oldest` up to the last doorbell.
fn unfinished(sq: &Requester, oldest: Cursor) -> u32 {
    let ends = std::iter::successors(Some(oldest.wqe.slot()), |&slot| {
        (slot != sq.tail).then(|| sq.wqe_at(slot).map_or(sq.tail, |wqe| wqe.end))
    });
    // A program can scribble on its ring, so the walk has a bound of its own.
    ends.skip(1).take(sq.indices as usize).count() as u32
}

impl Engine {
    /// By QP slot, where the oldest fragment that awaits an answer began.
    fn unanswered(&self) -> HashMap<u32, Cursor> {
        let mut oldest = HashMap::new();
        for (_, note) in self.links.outbound.iter().flat_map(|(_, link)| link.ring.outstanding()) {
            let slot = note.sender.qp();
            if self.qps.get(slot as usize).is_some_and(|qp| qp.sq.sender == note.sender) {
                oldest.entry(slot).or_insert(note.at);
            }
        }
        oldest
    }

    /// Brings the counters up to date, and the PSNs that requests on grants have moved.
    fn take_stock(&mut self) {
        self.update_counters();
        for (_, link) in &mut self.links.inbound {
            for index in 0..link.issued.len() {
                let issued = &mut link.issued[index..=index];
                if let Some(qp) = self.qps.get_mut(issued[0].qp as usize) {
                    catch_up(issued, &link.issuer, qp);
                }
            }
        }
    }

    fn add_to(&mut self, snapshot: &mut Snapshot, gauges: &mut Vec<(CqId, Arc<dyn Gauge>)>) {
        self.take_stock();
        snapshot.counters += *self.cx.counters;
        let unanswered = self.unanswered();
        for (_, qp) in &self.qps {
            let receives = match &qp.rq.source {
                Source::Own(reader) => reader.posted(),
                Source::Shared(srq) => {
                    self.cx.srqs.with(srq.0, |reader| reader.posted()).unwrap_or_default()
                }
            };
            let oldest = unanswered.get(&qp.slot).copied().unwrap_or(qp.sq.next);
            snapshot.qps.insert(qp.number, qp.snapshot(oldest, receives));
            for cq in [qp.send_cq, qp.recv_cq] {
                snapshot.cqs.entry(cq).or_insert_with(|| {
                    gauges.extend(qp.gauge.clone().map(|gauge| (cq, gauge)));
                    self.cx.cqs.with(cq.0, |writer| writer.snapshot()).unwrap_or_default()
                });
            }
        }
    }
}

impl Qp {
    fn snapshot(&self, oldest: Cursor, receives: Fill) -> QpSnapshot {
        let (sq, attributes) = (&self.sq, &self.attributes);
        // The driver flushes a failed QP's requests without a word to the device.
        let is_live = !matches!(self.state, QpState::Reset | QpState::Error);
        let sends = if is_live { unfinished(sq, oldest) } else { 0 };
        let since = |first: Option<u32>, now: u32| Odometer {
            reading: now.wrapping_sub(first.unwrap_or(0)) % PSNS,
            modulus: PSNS,
        };
        let (sent, received) = match (self.transport, &self.rq.source) {
            (Transport::Rc, _) => (
                since(attributes.sq_psn, oldest.route.psn().into_bits()),
                since(attributes.rq_psn, self.rq.expected.psn().into_bits()),
            ),
            // Datagrams move no PSN, but each uses one ring entry.
            (Transport::Ud, source) => (
                Odometer { reading: sq.next.wqe.index(), modulus: sq.indices },
                match source {
                    Source::Own(reader) => {
                        Odometer { reading: reader.head(), modulus: reader.capacity() + 1 }
                    }
                    Source::Shared(_) => Odometer::default(),
                },
            ),
        };
        let srq = if let Source::Shared(srq) = self.rq.source { Some(srq) } else { None };
        let not_ready = (sq.retries[1] != 0).then_some(Refusal::NotReady { timer: 0 });
        let oldest_send = (sends != 0).then(|| sq.wqe_at(oldest.wqe.slot()).ok()).flatten();
        QpSnapshot {
            transport: self.transport,
            state: self.state,
            peer: attributes.dest_qp,
            peer_host: self.destination.filter(|to| to.is_remote).map(|to| to.path.gid),
            peer_member: None,
            peer_process: None,
            sends: Fill { used: sends, size: self.send_depth },
            oldest_send: oldest_send.map(|wqe| wqe.kind.to_string()),
            refusal: sq.silence.or(not_ready).filter(|_| sends != 0),
            never_resends: attributes.timeout == Some(0),
            receives: if is_live || srq.is_some() {
                receives
            } else {
                Fill { used: 0, ..receives }
            },
            srq,
            send_cq: self.send_cq,
            recv_cq: self.recv_cq,
            sent,
            received,
            failure: self.failure.as_ref().map(ToString::to_string),
        }
    }
}

impl Nic {
    /// Its queues as they are now.
    pub(crate) fn snapshot(&self) -> Snapshot {
        let beats = self.cells.iter().map(|cell| cell.heartbeat.load(Relaxed));
        let mut snapshot = Snapshot {
            identity: self.common.identity,
            taken: Duration::ZERO,
            counters: Counters::default(),
            polls: beats.fold(0, u32::wrapping_add),
            qps: BTreeMap::new(),
            cqs: BTreeMap::new(),
            explanations: self.explanations().unwrap_or_default(),
        };
        let mut gauges = Vec::new();
        for cell in &self.cells {
            cell.engine.lock().add_to(&mut snapshot, &mut gauges);
        }
        snapshot.taken = clock_gettime(ClockId::CLOCK_MONOTONIC).map_or(Duration::ZERO, Into::into);
        // A driver's lock comes before an engine's, so none of those may be held here.
        for (id, gauge) in gauges {
            if let (Some(cq), Some(unread)) = (snapshot.cqs.get_mut(&id), gauge.unread(id)) {
                (cq.unread, cq.is_exact) = (unread, true);
            }
        }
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
