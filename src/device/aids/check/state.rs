//! The checker's picture of a NIC, and how each thing that it is told changes that.

use super::completions::{Completions, Unread};
use super::findings::Findings;
use super::ledger::Ledger;
use super::receives::{Claims, Receives};
use super::regions::Regions;
use super::rings::{self, Laps, Table};
use super::sends::{Inspector, Loans};
use crate::control::{CqId, Key, QpNum, QpSpec, QpState, ReceiveSource, SrqId};
use crate::device::aids::observer::{Object, PostedReceive, PostedSend, Receiver};
use crate::device::qp::Qp;
use crate::memory::QueueRegisters;
use bnxt_re_hw::{
    Cqe, CqeType, Doorbell, DoorbellType, ReceiveHeader, ReceiveStatus, RequesterCqe,
    RequesterStatus, WqeFlags,
};
use std::collections::BTreeMap;
use std::sync::Arc;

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

impl From<Receiver> for Object {
    fn from(receiver: Receiver) -> Self {
        match receiver {
            Receiver::Qp(qp) => Self::Qp(qp),
            Receiver::Srq(srq) => Self::Srq(srq),
        }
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

    pub fn doorbell(&mut self, doorbell: Doorbell) {
        let Self { findings, ledger, regions, senders, .. } = self;
        let id = doorbell.id();
        let receiver = match doorbell.kind() {
            DoorbellType::SQ => {
                if let Some(queue) = senders.get_mut(&QpNum(id)) {
                    queue.laps.follow(doorbell, queue.indices, Object::Qp(QpNum(id)), findings);
                    queue.is_current = doorbell.valid();
                }
                return;
            }
            DoorbellType::RQ => Receiver::Qp(QpNum(id)),
            DoorbellType::SRQ => Receiver::Srq(SrqId(id)),
            DoorbellType::CQ
            | DoorbellType::CQ_ARM_ANY
            | DoorbellType::CQ_ARM_SOLICITED
            | DoorbellType::CQ_CUT_OFF_ACK => {
                let Some(cq) = self.cqs.get_mut(&CqId(id)) else { return };
                return cq.doorbell(doorbell, findings, |cqe, findings| {
                    if let Unread::Send(qp, serial) = cqe
                        && let Some(queue) = senders.get_mut(&qp)
                    {
                        queue.loans.retire(serial, &mut Inspector { regions, ledger, findings });
                    }
                });
            }
            _ => return,
        };
        if let Some(queue) = self.receivers.get_mut(&receiver) {
            queue.laps.follow(doorbell, queue.entries, receiver.into(), findings);
        }
    }

    pub fn send(&mut self, qp: &Qp, posted: &PostedSend<'_>) {
        let Some(queue) = self.senders.get_mut(&qp.number) else { return };
        queue.loans.count(posted.next_index);
        let is_sound = rings::check_send(qp.number, qp.transport, posted, &mut self.findings);
        let will_run = is_sound && matches!(qp.state, QpState::Rts | QpState::Sqd);
        let is_local = posted.wqe.as_ref().is_ok_and(|wqe| wqe.kind.is_local());
        match queue.table.as_mut().filter(|_| !is_local) {
            Some(table) if will_run => {
                table.check(qp.number, posted, queue.is_current, &mut self.findings)
            }
            Some(table) => table.skip(),
            None => {}
        }
        let (true, Ok(wqe)) = (will_run, &posted.wqe) else { return };
        let was_lender = queue.loans.has_certain();
        queue.loans.lend(wqe, &self.regions);
        if !was_lender && queue.loans.has_certain() && self.lenders.last() != Some(&qp.number) {
            self.lenders.push(qp.number);
            // With nothing arriving, the same QPs would pile up.
            if self.lenders.len() > 2 * self.senders.len() {
                self.lenders.sort_unstable();
                self.lenders.dedup();
            }
        }
        if wqe.flags.contains(WqeFlags::SIGNALLED)
            && let Some(queue) = self.senders.get_mut(&qp.number)
            && let Some(cq) = self.cqs.get_mut(&queue.send_cq)
        {
            queue.owed += 1;
            cq.owe(1, &mut self.findings);
        }
    }

    pub fn receive(&mut self, receiver: Receiver, posted: &PostedReceive<'_>) {
        let Self { findings, regions, claims, .. } = self;
        rings::check_receive(receiver.into(), posted, findings);
        // No ring holds more, whatever its doorbells say.
        let has_room = |queue: &ReceiveQueue| queue.receives.outstanding() < 2 * queue.entries;
        let queue = self.receivers.get_mut(&receiver);
        let Some(queue) = queue.filter(|queue| !queue.is_stopped && has_room(queue)) else {
            return;
        };
        let tag = posted.header.tag.get() & ReceiveHeader::TAG_MASK;
        queue.receives.post(tag, posted.entries.unwrap_or_default(), claims, regions, findings);
        if let Some(cq) = queue.cq(&mut self.cqs) {
            cq.owe(1, findings);
        }
    }

    /// Something is about to reach the program, which may change its buffers or let it do so.
    pub fn before_news(&mut self) {
        let Self { findings, ledger, regions, .. } = self;
        for qp in self.lenders.drain(..) {
            if let Some(queue) = self.senders.get_mut(&qp) {
                queue.loans.before_news(&mut Inspector { regions, ledger, findings });
            }
        }
    }

    pub fn completion(&mut self, cq: CqId, cqe: Cqe) {
        let qp = self.handles.get(&(cq, cqe.handle())).copied();
        let unread = match (qp, cqe.control.kind()) {
            (Some(qp), CqeType::REQUESTER) => self.complete_send(qp, cqe),
            (Some(qp), CqeType::RC_RECEIVE | CqeType::UD_RECEIVE) => {
                self.complete_receive(qp, cqe);
                Unread::Other(qp)
            }
            (Some(qp), CqeType::TERMINAL) => {
                self.stop_sends(qp);
                self.stop_receives(Receiver::Qp(qp));
                Unread::Blank
            }
            _ => Unread::Blank,
        };
        if let Some(cq) = self.cqs.get_mut(&cq) {
            cq.write(unread, &mut self.findings);
        }
    }

    fn complete_send(&mut self, qp: QpNum, cqe: Cqe) -> Unread {
        let Self { findings, ledger, regions, .. } = self;
        let inspector = &mut Inspector { regions, ledger, findings };
        let Some(queue) = self.senders.get_mut(&qp) else { return Unread::Blank };
        let Some(cq) = self.cqs.get_mut(&queue.send_cq) else { return Unread::Blank };
        let status = RequesterStatus(cqe.control.status());
        if status != RequesterStatus::OK {
            if status == RequesterStatus::LOCAL_PROTECTION {
                queue.loans.blame(inspector);
            }
            self.stop_sends(qp);
            return Unread::Other(qp);
        }
        queue.owed = queue.owed.saturating_sub(1);
        cq.release(1);
        let serial = queue.loans.serial_of(RequesterCqe::from_words(cqe.body).index.get());
        if cq.shows_polls() {
            return Unread::Send(qp, serial);
        }
        queue.loans.retire(serial, inspector);
        Unread::Other(qp)
    }

    fn complete_receive(&mut self, qp: QpNum, cqe: Cqe) {
        let Self { findings, ledger, regions, .. } = self;
        let receiver = self.senders.get(&qp).map(|queue| queue.receiver);
        let Some(queue) = receiver.and_then(|receiver| self.receivers.get_mut(&receiver)) else {
            return;
        };
        if ReceiveStatus(cqe.control.status()) == ReceiveStatus::LOCAL_PROTECTION {
            queue.receives.blame(cqe.control.tag(), &mut Inspector { regions, ledger, findings });
        }
        if queue.receives.complete(cqe.control.tag(), &mut self.claims)
            && let Some(cq) = queue.cq(&mut self.cqs)
        {
            cq.release(1);
        }
    }

    fn stop_sends(&mut self, qp: QpNum) {
        let Some(queue) = self.senders.get_mut(&qp) else { return };
        queue.loans.end();
        if let Some(cq) = self.cqs.get_mut(&queue.send_cq) {
            cq.release(std::mem::take(&mut queue.owed));
        }
    }

    fn stop_receives(&mut self, receiver: Receiver) {
        let Some(queue) = self.receivers.get_mut(&receiver) else { return };
        queue.is_stopped = true;
        let flushed = queue.receives.end(&mut self.claims);
        if let Some(cq) = queue.cq(&mut self.cqs) {
            cq.release(flushed);
        }
    }

    /// Forgets all that a QP has outstanding, with its completions.
    fn empty_qp(&mut self, qp: QpNum) {
        self.stop_sends(qp);
        self.stop_receives(Receiver::Qp(qp));
        for cq in self.senders.get(&qp).into_iter().flat_map(|qp| [qp.send_cq, qp.recv_cq]) {
            self.cqs.entry(cq).and_modify(|cq| cq.purge(qp));
        }
    }

    pub fn add_srq(&mut self, srq: SrqId, entries: u32) {
        let queue = ReceiveQueue::new(Object::Srq(srq), entries, Destination::Unknown);
        self.receivers.insert(Receiver::Srq(srq), queue);
    }

    pub fn add_qp(&mut self, qp: QpNum, spec: &QpSpec) {
        let &QpSpec { handle, send_cq, recv_cq, .. } = spec;
        let receiver = match &spec.receives {
            ReceiveSource::Own(ring) => {
                let destination = Destination::One(recv_cq);
                let queue = ReceiveQueue::new(Object::Qp(qp), ring.geometry.entries, destination);
                self.receivers.insert(Receiver::Qp(qp), queue);
                Receiver::Qp(qp)
            }
            &ReceiveSource::Shared(srq) => {
                self.join_srq(srq, recv_cq);
                Receiver::Srq(srq)
            }
        };
        let indices = spec.send_geometry.indices();
        let queue = SendQueue {
            loans: Loans::new(qp, indices),
            laps: Laps::new(),
            indices,
            table: Table::of(spec),
            is_current: true,
            owed: 0,
            handle,
            send_cq,
            recv_cq,
            receiver,
        };
        self.senders.insert(qp, queue);
        self.handles.extend([((send_cq, handle), qp), ((recv_cq, handle), qp)]);
    }

    /// An SRQ's receives count against a CQ only while they can complete on no other.
    fn join_srq(&mut self, srq: SrqId, cq: CqId) {
        let Some(queue) = self.receivers.get_mut(&Receiver::Srq(srq)) else { return };
        let outstanding = queue.receives.outstanding();
        if queue.destination == Destination::Unknown {
            queue.destination = Destination::One(cq);
            self.cqs.entry(cq).and_modify(|cq| cq.owe(outstanding, &mut self.findings));
        } else if queue.destination != Destination::One(cq) {
            if let Some(former) = queue.cq(&mut self.cqs) {
                former.release(outstanding);
            }
            queue.destination = Destination::Several;
        }
    }

    pub fn change_qp(&mut self, qp: QpNum, state: QpState) {
        if state != QpState::Reset {
            return;
        }
        self.empty_qp(qp);
        if let Some(queue) = self.senders.get_mut(&qp) {
            queue.laps.restart();
            queue.table.iter_mut().for_each(Table::reset);
        }
        if let Some(queue) = self.receivers.get_mut(&Receiver::Qp(qp)) {
            queue.laps.restart();
            queue.is_stopped = false;
        }
    }

    pub fn add_cq(&mut self, id: CqId, entries: u32, registers: &Arc<QueueRegisters>) {
        self.cqs.insert(id, Completions::new(id, entries, registers.clone()));
    }

    pub fn resize_cq(&mut self, id: CqId, entries: u32) {
        let Some(cq) = self.cqs.get_mut(&id) else { return };
        // No doorbell will pass the CQEs that the driver carries over.
        for cqe in cq.resize(entries) {
            if let Unread::Send(qp, serial) = cqe {
                self.senders.entry(qp).and_modify(|queue| queue.loans.forgive(serial));
            }
        }
    }

    pub fn remove(&mut self, object: Object) {
        self.ledger.remove(object);
        match object {
            Object::Qp(qp) => {
                self.empty_qp(qp);
                self.receivers.remove(&Receiver::Qp(qp));
                if let Some(SendQueue { handle, send_cq, recv_cq, .. }) = self.senders.remove(&qp) {
                    self.handles.remove(&(send_cq, handle));
                    self.handles.remove(&(recv_cq, handle));
                }
            }
            Object::Srq(srq) => {
                self.stop_receives(Receiver::Srq(srq));
                self.receivers.remove(&Receiver::Srq(srq));
            }
            Object::Cq(cq) => {
                self.cqs.remove(&cq);
                let shared = self.receivers.range_mut(Receiver::Srq(SrqId(0))..);
                for (_, queue) in shared.filter(|(_, srq)| srq.destination == Destination::One(cq))
                {
                    queue.destination = Destination::Unknown;
                }
            }
            Object::Region(key) => self.deregister(key),
            Object::Window(_) | Object::AddressHandle(_) | Object::Pd(_) => {}
        }
    }

    fn deregister(&mut self, key: Key) {
        self.regions.remove(key);
        for queue in self.senders.values_mut() {
            queue.loans.deregister(key, &mut self.findings);
        }
        for queue in self.receivers.values_mut() {
            queue.receives.deregister(key, &mut self.claims, &mut self.findings);
        }
    }

    /// Reports what has leaked, and brings the counts on disk up to date.
    pub fn finish(&mut self, when: &str) {
        self.ledger.close(when, &mut self.findings);
        self.findings.save();
    }
}
