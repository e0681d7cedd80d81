//! How doorbells, WQEs and CQEs change the picture.

use crate::check::completions::Unread;
use crate::check::rings;
use crate::check::sends::Inspector;
use crate::check::state::{ReceiveQueue, State};
use bnxt_re_backend::{CqId, QpNum, QpState, SrqId};
use bnxt_re_emulator::hooks::QpView;
use bnxt_re_emulator::hooks::{Object, PostedReceive, PostedSend, Receiver};
use bnxt_re_hw::{
    Cqe, CqeType, Doorbell, DoorbellType, ReceiveHeader, ReceiveStatus, RequesterCqe,
    RequesterStatus, WqeFlags,
};

impl State {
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

    pub fn send(&mut self, qp: &QpView<'_>, posted: &PostedSend<'_>) {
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
        let (regions, ledger, findings) = (&self.regions, &self.ledger, &mut self.findings);
        queue.loans.lend(wqe, &mut Inspector { regions, ledger, findings });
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
        let Self { findings, ledger, regions, claims, .. } = self;
        rings::check_receive(receiver.into(), posted, findings);
        // No ring holds more, whatever its doorbells say.
        let has_room = |queue: &ReceiveQueue| queue.receives.outstanding() < 2 * queue.entries;
        let queue = self.receivers.get_mut(&receiver);
        let Some(queue) = queue.filter(|queue| !queue.is_stopped && has_room(queue)) else {
            return;
        };
        let tag = posted.header.tag.get() & ReceiveHeader::TAG_MASK;
        let entries = posted.entries.unwrap_or_default();
        queue.receives.post(tag, entries, claims, &mut Inspector { regions, ledger, findings });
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
        let (tag, status) = (cqe.control.tag(), ReceiveStatus(cqe.control.status()));
        let inspector = &mut Inspector { regions, ledger, findings };
        if status == ReceiveStatus::LOCAL_PROTECTION {
            queue.receives.blame(tag, inspector);
        }
        if queue.receives.complete(tag, status == ReceiveStatus::OK, &mut self.claims, inspector)
            && let Some(cq) = queue.cq(&mut self.cqs)
        {
            cq.release(1);
        }
    }

    pub(super) fn stop_sends(&mut self, qp: QpNum) {
        let Some(queue) = self.senders.get_mut(&qp) else { return };
        queue.loans.end();
        if let Some(cq) = self.cqs.get_mut(&queue.send_cq) {
            cq.release(std::mem::take(&mut queue.owed));
        }
    }

    pub(super) fn stop_receives(&mut self, receiver: Receiver) {
        let Some(queue) = self.receivers.get_mut(&receiver) else { return };
        queue.is_stopped = true;
        let (regions, ledger, findings) = (&self.regions, &self.ledger, &mut self.findings);
        let flushed =
            queue.receives.end(&mut self.claims, &mut Inspector { regions, ledger, findings });
        if let Some(cq) = queue.cq(&mut self.cqs) {
            cq.release(flushed);
        }
    }
}
