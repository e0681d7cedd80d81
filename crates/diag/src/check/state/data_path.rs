//! How doorbells, WQEs and CQEs change the checker's copy of the queues.

use super::{Qp, State, cq_of};
use crate::check::completion_queue::UnreadCqe;
use crate::check::rings;
use bnxt_re_backend::{CqId, QpNum, SrqId};
use bnxt_re_emulator::hooks::{PostedReceive, PostedSend, QpView, Receiver};
use bnxt_re_hw::{
    Cqe, CqeType, Doorbell, DoorbellType, ReceiveStatus, RequesterCqe, RequesterStatus,
};

impl State {
    pub fn doorbell(&mut self, doorbell: Doorbell) {
        let (id, findings) = (doorbell.id(), &mut self.context.findings);
        let receiver = match doorbell.kind() {
            DoorbellType::SQ => {
                let Some(qp) = self.qps.get_mut(&QpNum(id)) else { return };
                return qp.sq.doorbell(doorbell, findings);
            }
            DoorbellType::RQ => Receiver::Qp(QpNum(id)),
            DoorbellType::SRQ => Receiver::Srq(SrqId(id)),
            DoorbellType::CQ
            | DoorbellType::CQ_ARM_ANY
            | DoorbellType::CQ_ARM_SOLICITED
            | DoorbellType::CQ_CUT_OFF_ACK => return self.cq_doorbell(doorbell),
            _ => return,
        };
        if let Some(rq) = self.rqs.get_mut(&receiver) {
            rq.doorbells.advance(doorbell, rq.entries, findings);
        }
    }

    fn cq_doorbell(&mut self, doorbell: Doorbell) {
        let Some(cq) = self.cqs.get_mut(&CqId(doorbell.id())) else { return };
        let consumed = cq.doorbell(doorbell, &mut self.context.findings);
        for cqe in std::iter::from_fn(|| cq.pop()).take(consumed) {
            if let UnreadCqe::Send(qp, sequence) = cqe {
                self.qps.entry(qp).and_modify(|qp| qp.sq.retire(sequence, &mut self.context));
            }
        }
    }

    pub fn post_send(&mut self, qp: &QpView<'_>, posted: &PostedSend<'_>) {
        let Some(Qp { sq, .. }) = self.qps.get_mut(&qp.number) else { return };
        let was_listed = sq.has_unconfirmed() || self.unconfirmed.last() == Some(&qp.number);
        if sq.post(qp, posted, &mut self.context)
            && let Some(cq) = self.cqs.get_mut(&sq.cq)
        {
            cq.add_outstanding(1, &mut self.context.findings);
        }
        if !was_listed && sq.has_unconfirmed() {
            self.unconfirmed.push(qp.number);
            // Duplicates would accumulate while nothing arrives.
            if self.unconfirmed.len() > 2 * self.qps.len() {
                self.unconfirmed.sort_unstable();
                self.unconfirmed.dedup();
            }
        }
    }

    pub fn post_receive(&mut self, receiver: Receiver, posted: &PostedReceive<'_>) {
        rings::check_receive(receiver.into(), posted, &mut self.context.findings);
        let Some(rq) = self.rqs.get_mut(&receiver) else { return };
        // Bounds memory if the doorbells are wrong: no ring holds this many receives.
        if rq.is_flushing || rq.outstanding >= 2 * rq.entries {
            return;
        }
        rq.post(posted, &mut self.context);
        if let Some(cq) = cq_of(rq, &mut self.cqs) {
            cq.add_outstanding(1, &mut self.context.findings);
        }
    }

    /// Incoming data may overwrite a send buffer, or be the reply that lets the program reuse one.
    pub fn before_incoming_data(&mut self) {
        for qp in self.unconfirmed.drain(..) {
            self.qps.entry(qp).and_modify(|qp| qp.sq.verify_unconfirmed(&mut self.context));
        }
    }

    pub fn completion(&mut self, cq: CqId, cqe: Cqe) {
        let qp = self.handles.get(&(cq, cqe.handle())).copied();
        let unread = match (qp, cqe.control.kind()) {
            (Some(qp), CqeType::REQUESTER) => self.complete_send(qp, cqe),
            (Some(qp), CqeType::RC_RECEIVE | CqeType::UD_RECEIVE) => {
                self.complete_receive(qp, cqe);
                UnreadCqe::Other(qp)
            }
            (Some(qp), CqeType::TERMINAL) => {
                self.flush_sends(qp);
                self.flush_receives(Receiver::Qp(qp));
                UnreadCqe::Ignored
            }
            _ => UnreadCqe::Ignored,
        };
        if let Some(cq) = self.cqs.get_mut(&cq) {
            cq.push(unread, &mut self.context.findings);
        }
    }

    fn complete_send(&mut self, qp: QpNum, cqe: Cqe) -> UnreadCqe {
        let Some(Qp { sq, .. }) = self.qps.get_mut(&qp) else { return UnreadCqe::Ignored };
        let Some(cq) = self.cqs.get_mut(&sq.cq) else { return UnreadCqe::Ignored };
        let status = RequesterStatus(cqe.control.status());
        if status == RequesterStatus::LOCAL_PROTECTION {
            sq.explain_protection_error(&mut self.context);
        }
        if status != RequesterStatus::OK {
            self.flush_sends(qp);
            return UnreadCqe::Other(qp);
        }
        sq.outstanding = sq.outstanding.saturating_sub(1);
        cq.remove_outstanding(1);
        let sequence = sq.sequence_of(RequesterCqe::from_words(cqe.body).index.get());
        if cq.rings_per_cqe() {
            return UnreadCqe::Send(qp, sequence);
        }
        sq.retire(sequence, &mut self.context);
        UnreadCqe::Other(qp)
    }

    fn complete_receive(&mut self, qp: QpNum, cqe: Cqe) {
        let status = ReceiveStatus(cqe.control.status());
        if let Some(rq) = self.qps.get(&qp).and_then(|qp| self.rqs.get_mut(&qp.rq))
            && rq.complete(cqe.control.tag(), status, &mut self.context)
            && let Some(cq) = cq_of(rq, &mut self.cqs)
        {
            cq.remove_outstanding(1);
        }
    }

    pub(super) fn flush_sends(&mut self, qp: QpNum) {
        let Some(Qp { sq, .. }) = self.qps.get_mut(&qp) else { return };
        let flushed = sq.flush();
        self.cqs.entry(sq.cq).and_modify(|cq| cq.remove_outstanding(flushed));
    }

    pub(super) fn flush_receives(&mut self, receiver: Receiver) {
        let Some(rq) = self.rqs.get_mut(&receiver) else { return };
        let flushed = rq.flush(&mut self.context);
        if let Some(cq) = cq_of(rq, &mut self.cqs) {
            cq.remove_outstanding(flushed);
        }
    }
}
