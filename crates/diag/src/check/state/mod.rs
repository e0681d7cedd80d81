//! The checker's copy of a NIC's queues, and how control calls change that copy.

mod data_path;

use super::completion_queue::{CompletionQueue, UnreadCqe};
use super::context::Context;
use super::receive_queue::{ReceiveCqs, ReceiveQueue};
use super::report::Findings;
use super::send_queue::SendQueue;
use bnxt_re_backend::{CqId, QpNum, QpSpec, ReceiveSource, SrqId};
use bnxt_re_emulator::hooks::{Object, Receiver};
use bnxt_re_os::QueueRegisters;
use std::collections::BTreeMap;
use std::sync::Arc;

struct Qp {
    sq: SendQueue,
    /// The QP's own RQ, or its SRQ.
    rq: Receiver,
    recv_cq: CqId,
    handle: u64,
}

pub struct State {
    pub context: Context,
    qps: BTreeMap<QpNum, Qp>,
    rqs: BTreeMap<Receiver, ReceiveQueue>,
    cqs: BTreeMap<CqId, CompletionQueue>,
    /// The QP behind the handle in a CQE.
    handles: BTreeMap<(CqId, u64), QpNum>,
    /// The QPs that may have posted a send buffer since data last arrived.
    unconfirmed: Vec<QpNum>,
}

/// The CQ that a queue's receives count against. There is none unless the CQ is unambiguous.
fn cq_of<'a>(
    rq: &ReceiveQueue,
    cqs: &'a mut BTreeMap<CqId, CompletionQueue>,
) -> Option<&'a mut CompletionQueue> {
    let ReceiveCqs::One(cq) = rq.cqs else { return None };
    cqs.get_mut(&cq)
}

impl State {
    pub fn new(findings: Findings) -> Self {
        let (objects, regions, receive_ranges) = Default::default();
        let (qps, rqs, cqs, handles, unconfirmed) = Default::default();
        let context = Context { findings, objects, regions, receive_ranges };
        Self { context, qps, rqs, cqs, handles, unconfirmed }
    }

    /// Reports leaks and saves the final counts. `when` begins each leak's message.
    pub fn finish(&mut self, when: &str) {
        for receiver in self.rqs.keys().copied().collect::<Vec<_>>() {
            self.flush_receives(receiver);
        }
        self.context.report_leaks(when);
        self.context.findings.save();
    }

    pub fn add_srq(&mut self, srq: SrqId, entries: u32) {
        let queue = ReceiveQueue::new(Object::Srq(srq), entries, ReceiveCqs::None);
        self.rqs.insert(Receiver::Srq(srq), queue);
    }

    pub fn add_qp(&mut self, qp: QpNum, spec: &QpSpec) {
        let &QpSpec { handle, send_cq, recv_cq, .. } = spec;
        let rq = match &spec.receives {
            ReceiveSource::Own(ring) => {
                let cqs = ReceiveCqs::One(recv_cq);
                let queue = ReceiveQueue::new(Object::Qp(qp), ring.geometry.entries, cqs);
                self.rqs.insert(Receiver::Qp(qp), queue);
                Receiver::Qp(qp)
            }
            &ReceiveSource::Shared(srq) => {
                self.attach_srq(srq, recv_cq);
                Receiver::Srq(srq)
            }
        };
        self.qps.insert(qp, Qp { sq: SendQueue::new(qp, spec), rq, recv_cq, handle });
        self.handles.extend([((send_cq, handle), qp), ((recv_cq, handle), qp)]);
    }

    /// An SRQ's receives count against a CQ only while they can complete on no other CQ.
    fn attach_srq(&mut self, srq: SrqId, id: CqId) {
        let Some(srq) = self.rqs.get_mut(&Receiver::Srq(srq)) else { return };
        if srq.cqs == ReceiveCqs::None {
            srq.cqs = ReceiveCqs::One(id);
            let findings = &mut self.context.findings;
            self.cqs.entry(id).and_modify(|cq| cq.add_outstanding(srq.outstanding, findings));
        } else if srq.cqs != ReceiveCqs::One(id) {
            if let Some(previous) = cq_of(srq, &mut self.cqs) {
                previous.remove_outstanding(srq.outstanding);
            }
            srq.cqs = ReceiveCqs::Several;
        }
    }

    /// Forgets a QP's outstanding requests and unread CQEs, and rewinds its rings.
    pub fn reset_qp(&mut self, number: QpNum) {
        self.flush_sends(number);
        self.flush_receives(Receiver::Qp(number));
        let Some(qp) = self.qps.get_mut(&number) else { return };
        for cq in [qp.sq.cq, qp.recv_cq] {
            self.cqs.entry(cq).and_modify(|cq| cq.purge(number));
        }
        qp.sq.reset();
        if let Some(rq) = self.rqs.get_mut(&Receiver::Qp(number)) {
            rq.doorbells.reset();
            rq.is_flushing = false;
        }
    }

    pub fn add_cq(&mut self, id: CqId, entries: u32, registers: &Arc<QueueRegisters>) {
        self.cqs.insert(id, CompletionQueue::new(id, entries, registers.clone()));
    }

    pub fn resize_cq(&mut self, id: CqId, entries: u32) {
        let Some(cq) = self.cqs.get_mut(&id) else { return };
        // The driver copies the old ring's CQEs aside, so no doorbell will consume them.
        for cqe in cq.resize(entries) {
            if let UnreadCqe::Send(qp, sequence) = cqe {
                self.qps.entry(qp).and_modify(|qp| qp.sq.forget(sequence));
            }
        }
    }

    pub fn remove(&mut self, object: Object) {
        match object {
            Object::Qp(number) => {
                self.reset_qp(number);
                self.rqs.remove(&Receiver::Qp(number));
                if let Some(qp) = self.qps.remove(&number) {
                    self.handles.remove(&(qp.sq.cq, qp.handle));
                    self.handles.remove(&(qp.recv_cq, qp.handle));
                }
            }
            Object::Srq(srq) => {
                self.flush_receives(Receiver::Srq(srq));
                self.rqs.remove(&Receiver::Srq(srq));
            }
            Object::Cq(cq) => {
                self.cqs.remove(&cq);
                let srqs = self.rqs.range_mut(Receiver::Srq(SrqId(0))..);
                for (_, srq) in srqs.filter(|(_, srq)| srq.cqs == ReceiveCqs::One(cq)) {
                    srq.cqs = ReceiveCqs::None;
                }
            }
            Object::Region(key) => {
                let context = &mut self.context;
                self.qps.values_mut().for_each(|qp| qp.sq.deregister(key, &mut context.findings));
                self.rqs.values_mut().for_each(|rq| rq.deregister(key, context));
                context.regions.remove(key);
            }
            Object::Window(_) | Object::AddressHandle(_) | Object::Pd(_) => {}
        }
        self.context.objects.remove(object);
    }
}
