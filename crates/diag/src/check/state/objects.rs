//! How making, changing and destroying objects changes the picture.

use crate::check::completions::{Completions, Unread};
use crate::check::rings::{Laps, Table};
use crate::check::sends::{Inspector, Loans};
use crate::check::state::{Destination, ReceiveQueue, SendQueue, State};
use bnxt_re_backend::{CqId, Key, QpNum, QpSpec, QpState, ReceiveSource, SrqId};
use bnxt_re_emulator::hooks::{Object, Receiver};
use bnxt_re_os::QueueRegisters;
use std::sync::Arc;

impl State {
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
        self.ledger.remove(object);
    }

    fn deregister(&mut self, key: Key) {
        let Self { findings, ledger, regions, .. } = self;
        for queue in self.senders.values_mut() {
            queue.loans.deregister(key, findings);
        }
        for queue in self.receivers.values_mut() {
            queue.receives.deregister(
                key,
                &mut self.claims,
                &mut Inspector { regions, ledger, findings },
            );
        }
        self.regions.remove(key);
    }
}
