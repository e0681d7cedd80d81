//! Matches CQEs with the requests that they finish.

use super::handle::Handle;
use super::qp::Shared;
use super::{CompletionFlags, CompletionOpcode, Cq, Polled, Srq, Status, Token, WorkCompletion};
use crate::control::{Control, QpNum, Side};
use bnxt_re_hw::{Cqe, CqeType, RcCqe, ReceiveStatus, SendGeometry, TerminalCqe, UdCqe};
use std::sync::Arc;
use std::sync::atomic::Ordering::Release;

/// What the driver remembers of a posted send. It never reads a WQE back.
pub struct SendRecord<T> {
    pub id: u64,
    pub token: T,
    pub length: u32,
    pub opcode: CompletionOpcode,
    pub signalled: bool,
    /// The slots that its WQE occupies.
    pub slots: u8,
}

impl SendRecord<()> {
    #[inline(always)]
    pub fn holding<T>(self, token: T) -> SendRecord<T> {
        let Self { id, token: (), length, opcode, signalled, slots } = self;
        SendRecord { id, token, length, opcode, signalled, slots }
    }
}

/// What the driver remembers of a posted receive.
pub struct ReceiveRecord<T> {
    pub id: u64,
    pub token: T,
}

/// The retiring end of a send queue.
pub struct Sends<T> {
    records: rtrb::Consumer<SendRecord<T>>,
    /// How many WQEs have been retired, as a CQE counts them.
    index: u32,
    indices: u32,
    /// How many slots those filled.
    freed_slots: u64,
    geometry: SendGeometry,
    /// The tokens of unsignalled requests since the last completion.
    unsignalled: T,
}

impl<T: Token> Sends<T> {
    pub fn new(records: rtrb::Consumer<SendRecord<T>>, geometry: SendGeometry) -> Self {
        let indices = geometry.indices();
        Self { records, index: 0, indices, freed_slots: 0, geometry, unsignalled: T::default() }
    }

    #[inline(always)]
    fn pop(&mut self, shared: &Shared) -> Option<SendRecord<T>> {
        let record = self.records.pop().ok()?;
        self.index = if self.index + 1 == self.indices { 0 } else { self.index + 1 };
        self.freed_slots += u64::from(record.slots);
        shared.freed_slots.store(self.freed_slots as u32, Release);
        Some(record)
    }

    /// WQEs from the oldest up to a CQE's index, if that many are outstanding.
    fn distance_to(&self, index: u32) -> Option<u32> {
        let distance = (index + self.indices - self.index) % self.indices;
        (index < self.indices && distance as usize <= self.records.slots()).then_some(distance)
    }

    /// Whether an error CQE blames a later WQE than the oldest, which therefore succeeded.
    pub fn blames_later(&self, index: u32) -> bool {
        if !self.geometry.variable {
            return self.distance_to(index).is_some_and(|distance| distance > 1);
        }
        let oldest_slot = (self.freed_slots % u64::from(self.geometry.slots)) as u32;
        index != oldest_slot && self.records.slots() > 1
    }

    /// Whether a terminal CQE says that the oldest WQE succeeded.
    pub fn finished_before(&self, index: u16) -> bool {
        index != TerminalCqe::NO_INDEX
            && self.distance_to(index.into()).is_some_and(|left| left > 0)
    }
}

/// Where a QP's receives are recorded.
pub enum Receives<T: Token> {
    Own(rtrb::Consumer<ReceiveRecord<T>>),
    Shared(Arc<Srq<T>>),
    /// They complete on another CQ.
    Elsewhere,
}

/// What a CQ knows of a QP that completes on it.
pub struct Attached<T: Token> {
    pub handle: Handle,
    pub qp: QpNum,
    pub shared: Arc<Shared>,
    pub sends: Option<Sends<T>>,
    pub receives: Receives<T>,
    /// The QP's other CQ, if it has two.
    pub other_cq: Option<Arc<Cq<T>>>,
}

/// What came of retiring the oldest send as a success. `index` is one past it, as a CQE counts.
pub enum Retired<T> {
    Signalled {
        index: u32,
        polled: Polled<T>,
    },
    Silent {
        index: u32,
    },
    /// None was outstanding.
    Nothing,
}

impl<T: Token> Attached<T> {
    #[inline(always)]
    pub fn retire_send(&mut self) -> Retired<T> {
        let Some(sends) = &mut self.sends else { return Retired::Nothing };
        let Some(record) = sends.pop(&self.shared) else { return Retired::Nothing };
        if !record.signalled {
            sends.unsignalled.absorb(record.token);
            return Retired::Silent { index: sends.index };
        }
        let work = WorkCompletion::success(record.id, self.qp, record.opcode, record.length);
        let earlier = sends.unsignalled.release();
        let polled = Polled { work, token: record.token, earlier, cause: None };
        Retired::Signalled { index: sends.index, polled }
    }

    /// Retires the oldest send as a failure.
    pub fn fail_send(
        &mut self,
        status: Status,
        raw: u8,
        device: &dyn Control,
    ) -> Option<Polled<T>> {
        let sends = self.sends.as_mut()?;
        let record = sends.pop(&self.shared)?;
        let work = WorkCompletion::success(record.id, self.qp, record.opcode, 0);
        Some(Polled {
            work: WorkCompletion { status, vendor_error: raw, ..work },
            token: record.token,
            earlier: sends.unsignalled.release(),
            cause: device.cause(self.qp, Side::Send),
        })
    }

    #[inline(always)]
    fn pop_receive(&mut self, tag: u32) -> Option<ReceiveRecord<T>> {
        match &mut self.receives {
            Receives::Own(records) => records.pop().ok(),
            Receives::Shared(srq) => srq.release(tag),
            Receives::Elsewhere => None,
        }
    }

    /// Retires the receive that a successful CQE is for.
    #[inline(always)]
    pub fn retire_receive(&mut self, cqe: &Cqe) -> Option<Polled<T>> {
        let record = self.pop_receive(cqe.control.tag())?;
        let (body, flags) = (RcCqe::from_words(cqe.body), cqe.control.flags());
        let mut work = WorkCompletion::success(
            record.id,
            self.qp,
            CompletionOpcode::Receive,
            body.length.get(),
        );
        work.immediate = body.immediate.get();
        if flags.immediate() {
            work.flags = CompletionFlags::WITH_IMM;
            if flags.rdma_write() {
                work.opcode = CompletionOpcode::ReceiveWrite;
            }
        } else if flags.invalidated() {
            work.flags = CompletionFlags::WITH_INV;
        }
        if cqe.control.kind() == CqeType::UD_RECEIVE {
            work.length = (UdCqe::from_words(cqe.body).length.get() & UdCqe::LENGTH_MASK).into();
            work.flags = (work.flags - CompletionFlags::WITH_INV) | CompletionFlags::GRH;
            (work.source_qp, work.network) = (QpNum(cqe.source_qp()), flags.network());
        }
        Some(Polled { work, token: record.token, earlier: T::default(), cause: None })
    }

    /// Retires a receive as a failure. `raw` is `OK` for one that software flushes.
    pub fn fail_receive(
        &mut self,
        tag: u32,
        raw: ReceiveStatus,
        device: &dyn Control,
    ) -> Option<Polled<T>> {
        let record = self.pop_receive(tag)?;
        let status = if raw == ReceiveStatus::OK { Status::Flushed } else { raw.into() };
        let work = WorkCompletion::success(record.id, self.qp, CompletionOpcode::Receive, 0);
        Some(Polled {
            work: WorkCompletion { status, vendor_error: raw.0, ..work },
            token: record.token,
            earlier: T::default(),
            cause: device.cause(self.qp, Side::Receive),
        })
    }

    /// Takes back every token, once the device has stopped. `purged` are the QP's unread CQEs.
    pub fn empty_into(&mut self, tokens: &mut T, purged: &[Cqe]) {
        if let Some(sends) = &mut self.sends {
            tokens.absorb(sends.unsignalled.release());
            while let Ok(record) = sends.records.pop() {
                tokens.absorb(record.token);
            }
            (sends.index, sends.freed_slots) = (0, 0);
            self.shared.freed_slots.store(0, Release);
        }
        match &mut self.receives {
            Receives::Own(records) => {
                while let Ok(record) = records.pop() {
                    tokens.absorb(record.token);
                }
            }
            Receives::Shared(srq) => purged
                .iter()
                .filter(|cqe| {
                    matches!(cqe.control.kind(), CqeType::RC_RECEIVE | CqeType::UD_RECEIVE)
                })
                .filter_map(|cqe| srq.release(cqe.control.tag()))
                .for_each(|record| tokens.absorb(record.token)),
            Receives::Elsewhere => {}
        }
    }
}
