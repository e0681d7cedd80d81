//! Matches each arrival and CQE to the WQE that caused it. Perfetto draws such a flow as an arrow.

use super::qp_table::QpTable;
use super::record::{Arrival, Record};
use super::recording::RawRecord;
use bnxt_re_hw::{Cqe, CqeType, Psn, ReceiveHeader, RequesterCqe, WqeBytes, WqeType};
use std::collections::{HashMap, VecDeque};
use zerocopy::IntoBytes;

/// The start or the end of a flow.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
pub struct FlowPoint {
    /// An index into the list of records.
    pub record: usize,
    pub flow: u64,
    pub is_start: bool,
}

/// The fields by which a later record refers to a WQE.
#[derive(PartialEq, Eq, Hash)]
enum WqeKey {
    Psn { fabric: u64, qp: u32, psn: Psn },
    Index { writer: u64, qp: u32, index: u32 },
    Slot { writer: u64, qp: u32, slot: u32 },
    Tag { writer: u64, is_shared: bool, queue: u32, tag: u32 },
}

/// The records of the send WQEs whose messages one QP is receiving.
#[derive(Default)]
struct Responder {
    in_progress: Option<usize>,
    awaiting_cqes: VecDeque<Option<usize>>,
}

#[derive(Default)]
struct Matcher {
    qps: QpTable,
    /// Each writer's fabric.
    fabrics: HashMap<u64, u64>,
    /// The record of each WQE.
    wqes: HashMap<WqeKey, usize>,
    responders: HashMap<(u64, u32), Responder>,
}

/// Both points of every flow, sorted by record. Flows are numbered from 1.
pub fn find(records: &[RawRecord<'_>]) -> Vec<FlowPoint> {
    let (mut matcher, mut points) = (Matcher::default(), Vec::new());
    for (end, raw) in records.iter().enumerate() {
        let Some(record) = Record::parse(raw) else { continue };
        for start in matcher.causes(end, raw.writer, record).into_iter().flatten() {
            let flow = points.len() as u64 / 2 + 1;
            points.push(FlowPoint { record: start, flow, is_start: true });
            points.push(FlowPoint { record: end, flow, is_start: false });
        }
    }
    points.sort_unstable();
    points
}

impl Matcher {
    /// Takes the record at index `at`, and returns the indices of the WQEs that caused it.
    fn causes(&mut self, at: usize, writer: u64, record: Record<'_>) -> [Option<usize>; 2] {
        let fabric = self.fabrics.get(&writer).copied().unwrap_or(0);
        match record {
            Record::Device { fabric, .. } => _ = self.fabrics.insert(writer, fabric),
            Record::Qp { info, handle } => self.qps.add(writer, info, handle),
            Record::Doorbell(_) => {}
            Record::Send(info, _) => {
                let qp = info.qp();
                self.wqes.insert(WqeKey::Psn { fabric, qp, psn: info.psn() }, at);
                self.wqes.insert(WqeKey::Index { writer, qp, index: info.next_index() }, at);
                self.wqes.insert(WqeKey::Slot { writer, qp, slot: info.slot() }, at);
            }
            Record::Receive(info, words) => {
                if let Some(wqe) = WqeBytes::new(words.as_bytes(), false) {
                    let (is_shared, queue) = (info.is_shared(), info.queue());
                    let tag = wqe.receive_header().tag.get() & ReceiveHeader::TAG_MASK;
                    self.wqes.insert(WqeKey::Tag { writer, is_shared, queue, tag }, at);
                }
            }
            Record::Arrival(it) => return [self.cause_of_arrival(writer, fabric, it), None],
            Record::Completion { cqe, .. } => return self.causes_of_cqe(writer, cqe),
        }
        [None; 2]
    }

    fn cause_of_arrival(&mut self, writer: u64, fabric: u64, it: Arrival<'_>) -> Option<usize> {
        let Arrival { route, tag, is_refused, .. } = it;
        let responder = self.responders.entry((writer, route.to())).or_default();
        if tag.first() || tag.datagram() {
            let key = WqeKey::Psn { fabric, qp: route.from(), psn: route.psn() };
            // A refused request may be retransmitted, so its WQE stays in the table.
            if is_refused {
                return self.wqes.get(&key).copied();
            }
            responder.in_progress = self.wqes.remove(&key);
        }
        if is_refused || !(tag.last() || tag.datagram()) {
            return responder.in_progress.filter(|_| is_refused);
        }
        // The flow of a message that consumes a receive ends at the CQE instead.
        if tag.kind().is_send() || tag.kind() == WqeType::RDMA_WRITE_WITH_IMM {
            responder.awaiting_cqes.push_back(responder.in_progress.take());
        }
        responder.in_progress.take()
    }

    fn causes_of_cqe(&mut self, writer: u64, cqe: Cqe) -> [Option<usize>; 2] {
        let Some(info) = self.qps.owner(writer, &cqe) else { return [None; 2] };
        let (qp, has_failed) = (info.number(), cqe.control.status() != 0);
        match cqe.control.kind() {
            CqeType::REQUESTER => {
                let index = RequesterCqe::from_words(cqe.body).index.get().into();
                // With variable-size WQEs, an error CQE holds the failed WQE's first slot.
                let key = match has_failed && info.is_variable() {
                    true => WqeKey::Slot { writer, qp, slot: index },
                    false => WqeKey::Index { writer, qp, index },
                };
                [self.wqes.remove(&key), None]
            }
            CqeType::RC_RECEIVE | CqeType::UD_RECEIVE => {
                let (is_shared, tag) = (info.has_srq(), cqe.control.tag());
                let queue = if is_shared { info.srq() } else { qp };
                let responder = self.responders.get_mut(&(writer, qp)).filter(|_| !has_failed);
                let send = responder.and_then(|responder| responder.awaiting_cqes.pop_front()?);
                [send, self.wqes.remove(&WqeKey::Tag { writer, is_shared, queue, tag })]
            }
            _ => [None; 2],
        }
    }
}
