//! Matches CQEs with the requests that they finish.

use super::handle::QpHandle;
use super::raw::records::{Consumer, Oldest};
use super::shared::QpShared;
use super::{CompletionFlags, CompletionOpcode, Cq, Polled, Srq, Status, Token, WorkCompletion};
use bnxt_re_backend::{Attempt, Backend, DriverDiagnostic, QpNum, Side};
use bnxt_re_hw::{Cqe, CqeType, RcCqe, ReceiveStatus, SendGeometry, TerminalCqe, UdCqe, WqeFlags};
use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, Release};

/// What the driver remembers of a posted send. It never reads a WQE back.
pub struct SendRecord<T> {
    pub id: u64,
    pub token: T,
    /// The running count of slots, up to the end of its WQE.
    pub filled_slots: u64,
    pub length: u32,
    pub opcode: CompletionOpcode,
    pub flags: WqeFlags,
}

impl<T> SendRecord<T> {
    fn is_signalled(&self) -> bool {
        self.flags.contains(WqeFlags::SIGNALLED)
    }
}

/// What the driver remembers of a posted receive.
pub struct ReceiveRecord<T> {
    pub id: u64,
    pub token: T,
}

/// A CQ's entry for a QP that completes on it. A side that completes elsewhere has no records.
pub struct QpEntry<T: Token> {
    pub handle: QpHandle,
    pub qp: QpNum,
    pub shared: Arc<QpShared>,
    /// One slot for each WQE index, so that its position is comparable with a CQE's index.
    pub sends: Consumer<SendRecord<T>>,
    /// The send queue's geometry, if sends complete here.
    pub send_geometry: Option<SendGeometry>,
    /// The tokens of unsignalled requests since the last completion.
    unsignalled: T,
    pub receives: Consumer<ReceiveRecord<T>>,
    pub srq: Option<Arc<Srq<T>>>,
    /// Where each side completes, if not here.
    pub other_cq: [Option<Arc<Cq<T>>>; 2],
}

impl<T: Token> QpEntry<T> {
    pub fn vacant() -> Self {
        Self {
            handle: QpHandle::VACANT,
            qp: QpNum(0),
            shared: QpShared::new(QpHandle::VACANT),
            sends: Consumer::default(),
            send_geometry: None,
            unsignalled: T::default(),
            receives: Consumer::default(),
            srq: None,
            other_cq: [None, None],
        }
    }

    /// Whether an error CQE blames a later WQE than the oldest, which therefore succeeded.
    pub fn blames_later(&self, index: u16) -> bool {
        match self.send_geometry {
            Some(SendGeometry { variable: true, slots, .. }) => {
                let oldest_slot = self.shared.freed_slots.load(Relaxed) % u64::from(slots);
                oldest_slot != index.into() && self.sends.holds(2)
            }
            _ => self.sends.distance_to(index.into()).is_some_and(|distance| distance > 1),
        }
    }

    /// Whether a terminal CQE says that the oldest WQE succeeded.
    pub fn finished_before(&self, index: u16) -> bool {
        index != TerminalCqe::NO_INDEX
            && self.sends.distance_to(index.into()).is_some_and(|left| left > 0)
    }

    /// Retires the oldest send as a success, if it is signalled and `allow` agrees. `allow` is
    /// given the index that a CQE for this send would have.
    #[inline(always)]
    pub fn retire_signalled(&mut self, allow: impl FnOnce(u16) -> bool) -> Option<Polled<T>> {
        let oldest = self.sends.oldest()?;
        if !(oldest.get().is_signalled() && allow(oldest.next_position() as u16)) {
            return None;
        }
        Some(complete_send(oldest, self.qp, &self.shared, &mut self.unsignalled))
    }

    /// Retires unsignalled sends as successes, up to `index`. Returns `false` if it stops
    /// at a signalled send first.
    pub fn retire_unsignalled(&mut self, index: usize) -> bool {
        while let Some(oldest) = self.sends.oldest() {
            if oldest.get().is_signalled() {
                return false;
            }
            let reached = oldest.next_position() == index;
            self.unsignalled.absorb(free(oldest, &self.shared).token);
            if reached {
                break;
            }
        }
        true
    }

    /// Retires the oldest send as a success.
    pub fn retire_send(&mut self) -> Option<Polled<T>> {
        self.retire_signalled(|_| true).or_else(|| {
            self.unsignalled.absorb(free(self.sends.oldest()?, &self.shared).token);
            None
        })
    }

    /// Retires the oldest send as a failure.
    pub fn fail_send(
        &mut self,
        status: Status,
        raw: u8,
        device: &dyn Backend,
    ) -> Option<Polled<T>> {
        let polled =
            complete_send(self.sends.oldest()?, self.qp, &self.shared, &mut self.unsignalled);
        let work = WorkCompletion { status, vendor_error: raw.into(), length: 0, ..polled.work };
        let polled = Polled { work, cause: device.cause(self.qp, Side::Send), ..polled };
        // The device has explained the send that it failed itself.
        if status == Status::Flushed {
            explain(&polled, device);
        }
        Some(polled)
    }

    /// The record of the receive that a CQE with this tag is for.
    pub fn pop_receive(&mut self, tag: u32) -> Option<ReceiveRecord<T>> {
        match &self.srq {
            Some(srq) => srq.release(tag),
            None => self.receives.pop(),
        }
    }

    /// Retires a receive as a failure. `raw` is `OK` for one that software flushes.
    pub fn fail_receive(
        &mut self,
        tag: u32,
        raw: ReceiveStatus,
        device: &dyn Backend,
    ) -> Option<Polled<T>> {
        let record = self.pop_receive(tag)?;
        let status = if raw == ReceiveStatus::OK { Status::Flushed } else { raw.into() };
        let work = WorkCompletion::success(record.id, self.qp, CompletionOpcode::Receive, 0);
        let polled = Polled {
            work: WorkCompletion { status, vendor_error: raw.0.into(), ..work },
            token: record.token,
            earlier: T::default(),
            cause: device.cause(self.qp, Side::Receive),
        };
        explain(&polled, device);
        Some(polled)
    }

    /// Takes back every token, once the device has stopped. `purged` are the QP's unread CQEs.
    pub fn empty_into(&mut self, tokens: &mut T, purged: &[Cqe]) {
        tokens.absorb(self.unsignalled.release());
        while let Some(record) = self.sends.pop() {
            tokens.absorb(record.token);
        }
        self.sends.rewind();
        self.shared.freed_slots.store(0, Release);
        while let Some(record) = self.receives.pop() {
            tokens.absorb(record.token);
        }
        purged
            .iter()
            .filter(|cqe| matches!(cqe.control.kind(), CqeType::RC_RECEIVE | CqeType::UD_RECEIVE))
            .filter_map(|cqe| self.srq.as_ref()?.release(cqe.control.tag()))
            .for_each(|record| tokens.absorb(record.token));
    }
}

fn explain<T>(polled: &Polled<T>, device: &dyn Backend) {
    let WorkCompletion { id, qp, opcode, status, .. } = polled.work;
    let request = Attempt::of(opcode.name()).on(qp).with_id(id);
    if let Some(cause) = &polled.cause {
        device.explain(DriverDiagnostic::Failed { qp, request, status, cause });
    }
}

/// Takes a send's record, and then gives its ring slots back to the posting thread.
#[inline(always)]
fn free<T>(oldest: Oldest<SendRecord<T>>, shared: &QpShared) -> SendRecord<T> {
    let record = oldest.take();
    shared.freed_slots.store(record.filled_slots, Release);
    record
}

#[inline(always)]
fn complete_send<T: Token>(
    oldest: Oldest<SendRecord<T>>,
    qp: QpNum,
    shared: &QpShared,
    unsignalled: &mut T,
) -> Polled<T> {
    let earlier = unsignalled.release();
    let record = free(oldest, shared);
    let work = WorkCompletion::success(record.id, qp, record.opcode, record.length);
    Polled { work, token: record.token, earlier, cause: None }
}

impl<T: Token> ReceiveRecord<T> {
    /// The completion that a successful CQE gives this receive.
    #[inline(always)]
    pub fn complete(self, qp: QpNum, cqe: Cqe, datagram: bool) -> Polled<T> {
        let (body, flags) = (RcCqe::from_words(cqe.body), cqe.control.flags());
        let mut work =
            WorkCompletion::success(self.id, qp, CompletionOpcode::Receive, body.length.get());
        work.immediate = body.immediate.get();
        if flags.has_value() {
            std::hint::cold_path();
            work.flags = match flags.immediate() {
                true => CompletionFlags::WITH_IMM,
                false => CompletionFlags::WITH_INV,
            };
            if flags.immediate() && flags.rdma_write() {
                work.opcode = CompletionOpcode::ReceiveWrite;
            }
        }
        if datagram {
            work.length = (UdCqe::from_words(cqe.body).length.get() & UdCqe::LENGTH_MASK).into();
            work.flags = (work.flags - CompletionFlags::WITH_INV) | CompletionFlags::GRH;
            (work.source_qp, work.network) = (QpNum(cqe.source_qp()), flags.network());
        }
        Polled { work, token: self.token, earlier: T::default(), cause: None }
    }
}
