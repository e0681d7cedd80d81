//! Matches work completions with the records of the requests that they finish.

use super::records::{Kind, Record, Ring, Slot};
use crate::abi::work::Wc;
use crate::{Pd, codes};
use bnxt_re_backend::{Cause, QpNum, Status, Transport};
use bnxt_re_driver::{CompletionFlags, CompletionOpcode, Polled, Token, WorkCompletion};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

/// What a QP's CQs know of it.
pub struct QpEntry<T> {
    pub transport: Transport,
    pub sends: Arc<Ring<T>>,
    /// Its own receive queue's records, or its SRQ's.
    pub receives: Arc<Ring<T>>,
    /// Why it has stopped, for its flushed requests.
    pub cause: Mutex<Option<Arc<Cause>>>,
    pub pd: Arc<Pd>,
}

/// A successful completion, with its request's slot.
pub struct Success<'a, T> {
    wc: &'a Wc,
    slot: Slot<T>,
    kind: Kind,
}

impl<'a, T: Token> Success<'a, T> {
    /// # Safety
    /// The caller must hold the lock of the CQ that has given this completion, and retire it only once.
    #[inline(always)]
    pub unsafe fn of(wc: &'a Wc) -> Option<Self> {
        // SAFETY: a successful completion is for an outstanding request, whose QP is in the CQ's table.
        (wc.status == Status::Success as u32).then(|| unsafe {
            let slot = Slot::from_wr_id(wc.wr_id);
            Self { wc, slot, kind: slot.kind() }
        })
    }

    /// The fast path for a send that has moved its data, with no unsignalled request before it.
    #[inline(always)]
    pub fn retire_send(&self) -> Option<Polled<T>> {
        // SAFETY: as the caller of `of` has promised.
        unsafe {
            let opcode = self.kind.transfer().filter(|_| self.slot.is_oldest())?;
            Some(sent(self.wc, opcode, self.slot.take_oldest()))
        }
    }

    /// The fast path for a receive on an RC QP's own queue.
    #[inline(always)]
    pub fn retire_receive(&self) -> Option<Polled<T>> {
        // SAFETY: as the caller of `of` has promised.
        (self.kind == Kind::CONNECTED_RECEIVE)
            .then(|| received(self.wc, unsafe { self.slot.take() }, false))
    }
}

#[inline(always)]
fn sent<T: Token>(wc: &Wc, opcode: CompletionOpcode, record: Record<T>) -> Polled<T> {
    // Verbs leaves the `byte_len` of a SEND or a WRITE undefined.
    let work = WorkCompletion::success(record.id, QpNum(wc.qp_num), opcode, record.detail);
    Polled { work, token: record.token, earlier: T::default(), cause: None }
}

#[inline(always)]
fn received<T: Token>(wc: &Wc, record: Record<T>, is_datagram: bool) -> Polled<T> {
    let mut polled = sent(wc, CompletionOpcode::Receive, Record { detail: wc.byte_len, ..record });
    let (work, flags) = (&mut polled.work, CompletionFlags::from_bits_truncate(wc.wc_flags as u8));
    if flags.contains(CompletionFlags::WITH_IMM) {
        (work.flags, work.immediate) = (CompletionFlags::WITH_IMM, u32::from_be(wc.imm_data));
        if wc.opcode == CompletionOpcode::ReceiveWrite as u32 {
            work.opcode = CompletionOpcode::ReceiveWrite;
        }
    } else if flags.contains(CompletionFlags::WITH_INV) {
        (work.flags, work.immediate) = (CompletionFlags::WITH_INV, wc.imm_data);
    }
    // The GRH's room is there even on InfiniBand with no GRH, and Soft-RoCE sets the flag on RC too.
    if is_datagram {
        (work.flags, work.source_qp) = (work.flags | CompletionFlags::GRH, QpNum(wc.src_qp));
    }
    polled
}

impl<T: Token> QpEntry<T> {
    pub fn cause(&self) -> MutexGuard<'_, Option<Arc<Cause>>> {
        self.cause.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Retires the request of any of this QP's completions. Providers that flush in software can
    /// repeat one, which gives `None`.
    ///
    /// # Safety
    /// As for [`Success::of`].
    pub unsafe fn retire(&self, wc: &Wc) -> Option<Polled<T>> {
        let status = codes::status(wc.status);
        let mut polled = match self.receives.find(wc.wr_id) {
            // SAFETY: the slot is full, and its request has completed.
            Some(slot) => received(wc, unsafe { slot.take() }, self.transport == Transport::Ud),
            // SAFETY: as the caller promises.
            None => unsafe { self.retire_sends(wc, status) }?,
        };
        if status != Status::Success {
            let WorkCompletion { id, qp, opcode, .. } = polled.work;
            // The other fields of a failed completion are undefined.
            let opcode = Kind::of(opcode).opcode();
            let work = WorkCompletion::success(id, qp, opcode, 0);
            polled.work = WorkCompletion { status, vendor_error: wc.vendor_err, ..work };
            polled.cause = Some(self.explain(status, wc.vendor_err));
        }
        Some(polled)
    }

    /// Retires a send, and the unsignalled ones before it.
    ///
    /// # Safety
    /// As for [`Success::of`].
    unsafe fn retire_sends(&self, wc: &Wc, status: Status) -> Option<Polled<T>> {
        self.sends.find(wc.wr_id)?;
        let mut earlier = T::default();
        // SAFETY: a send queue completes in order, so each request up to this one has finished.
        while let Some(slot) = unsafe { self.sends.oldest() } {
            let is_last = slot.wr_id() == wc.wr_id;
            // SAFETY: as above.
            let (opcode, record) = unsafe { self.take_send(slot, status == Status::Success) };
            if is_last {
                return Some(Polled { earlier: earlier.release(), ..sent(wc, opcode, record) });
            }
            earlier.absorb(record.token);
        }
        unreachable!("the full slots of a send queue follow one another")
    }

    /// Takes the oldest send's record, whose `detail` is then its length.
    ///
    /// # Safety
    /// As for [`Slot::take_oldest`].
    #[inline(always)]
    pub unsafe fn take_send(
        &self,
        slot: Slot<T>,
        has_succeeded: bool,
    ) -> (CompletionOpcode, Record<T>) {
        // SAFETY: as the caller promises.
        let (opcode, mut record) = unsafe { (slot.kind().opcode(), slot.take_oldest()) };
        if opcode == CompletionOpcode::Bind {
            self.settle_bind(std::mem::take(&mut record.detail), has_succeeded);
        }
        (opcode, record)
    }

    #[cold]
    fn settle_bind(&self, bind: u32, has_succeeded: bool) {
        self.pd.windows().settle(bind, has_succeeded);
    }

    /// The token of the SRQ's receive that a completion is for, if it is for one.
    ///
    /// # Safety
    /// As for [`Success::of`].
    pub unsafe fn take_shared_receive(&self, wc: &Wc) -> Option<T> {
        let slot = self.receives.find(wc.wr_id)?;
        // SAFETY: the slot is full, and its request has completed.
        unsafe { (slot.kind() == Kind::SHARED_RECEIVE).then(|| slot.take().token) }
    }

    /// A flush has the cause of the failure that stopped the QP, if that has been polled.
    fn explain(&self, status: Status, vendor_error: u32) -> Arc<Cause> {
        let own = Arc::new(Cause::Reported { status, vendor_error });
        match status {
            Status::Flushed => self.cause().clone().unwrap_or(own),
            _ => self.cause().insert(own).clone(),
        }
    }
}
