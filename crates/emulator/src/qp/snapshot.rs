//! A QP's description of itself, for `bnxt-re top`. It reads only what the data path keeps anyway.

use super::requester::Requester;
use super::responder::ReceiveSource;
use super::{Context, Qp};
use crate::links::SendCursor;
use bnxt_re_backend::{CqId, Fill, Gid, QpNum, QpState, Refusal, SrqId, Transport};

const PSNS: u32 = 1 << 24;

/// A count of packets that wraps.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub struct PacketCount {
    /// The count.
    pub reading: u32,
    /// Where it wraps.
    pub modulus: u32,
}

/// A QP at one moment.
#[derive(Clone, Debug, Default, serde::Serialize, serde::Deserialize)]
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
    pub sent: PacketCount,
    /// Packets that it has taken.
    pub received: PacketCount,
    /// Why it has stopped.
    pub failure: Option<String>,
}

/// The requests from the one at `oldest` up to the last doorbell.
fn unfinished(sq: &Requester, oldest: SendCursor) -> u32 {
    let ends = std::iter::successors(Some(oldest.wqe.slot()), |&slot| {
        (slot != sq.tail).then(|| sq.wqe_at(slot).map_or(sq.tail, |wqe| wqe.end))
    });
    // A program can corrupt its ring, so the walk is bounded.
    ends.skip(1).take(sq.indices as usize).count() as u32
}

impl Qp {
    /// `oldest` is where its oldest outstanding fragment began, if it has one in a link.
    pub fn snapshot(&self, oldest: Option<SendCursor>, cx: &mut Context) -> QpSnapshot {
        let oldest = oldest.unwrap_or(self.sq.next);
        let receives = match &self.rq.source {
            ReceiveSource::Own(reader) => reader.posted(),
            ReceiveSource::Shared(srq) => cx.srqs.with(srq.0, |it| it.posted()).unwrap_or_default(),
        };
        let (sq, attributes) = (&self.sq, &self.attributes);
        // The driver flushes a failed QP's requests without telling the device.
        let is_live = !matches!(self.state, QpState::Reset | QpState::Error);
        let sends = if is_live { unfinished(sq, oldest) } else { 0 };
        let since = |first: Option<u32>, now: u32| PacketCount {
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
                PacketCount { reading: sq.next.wqe.index(), modulus: sq.indices },
                match source {
                    ReceiveSource::Own(reader) => {
                        PacketCount { reading: reader.head(), modulus: reader.capacity() + 1 }
                    }
                    ReceiveSource::Shared(_) => PacketCount::default(),
                },
            ),
        };
        let srq = if let ReceiveSource::Shared(srq) = self.rq.source { Some(srq) } else { None };
        let not_ready = (sq.retries.rnr != 0).then_some(Refusal::NotReady { timer: 0 });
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
            refusal: sq.unanswered.or(not_ready).filter(|_| sends != 0),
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
