//! The posting end of a QP's receive queue, or of an SRQ.

use super::records::{Kind, Permit, Producer, Slot};
use super::reusable::Reusable;
use super::work_request::{entries, sge};
use crate::Context;
use crate::abi::Function;
use crate::abi::work::RecvWr;
use crate::library::status;
use bnxt_re_backend::{Error, QpNum, QpState, Result};
use bnxt_re_driver::{Payload, Refused, Token};
use nix::errno::Errno;
use std::ffi::{c_int, c_void};
use std::hint::cold_path;
use std::ptr::{NonNull, null_mut};
use std::sync::Arc;

type PostRecv = unsafe extern "C" fn(*mut c_void, *mut RecvWr, *mut *mut RecvWr) -> c_int;

/// The posting end of a receive queue. It takes no lock.
pub struct ReceiveQueue<T: Token> {
    permit: Permit,
    /// The QP's number while it is in RESET, where it takes no receives.
    in_reset: Option<QpNum>,
    kind: Kind,
    fast: Reusable<RecvWr>,
    raw: NonNull<c_void>,
    post_recv: PostRecv,
    pub(super) records: Producer<T>,
    /// It is 0 for a QP on an SRQ, whose own ring has no room.
    max_sge: u32,
    context: Arc<Context>,
}

// SAFETY: any thread may post. The work request points only to what this value owns.
unsafe impl<T: Token> Send for ReceiveQueue<T> {}
// SAFETY: nothing is reached through `&self`.
unsafe impl<T: Token> Sync for ReceiveQueue<T> {}

impl<T: Token> ReceiveQueue<T> {
    /// # Safety
    /// `raw` must be the SRQ or the QP that `kind` implies. It must outlive this value's use, and take
    /// at least one scatter entry if `records` has any room.
    pub(super) unsafe fn new(
        context: &Arc<Context>,
        raw: NonNull<c_void>,
        kind: Kind,
        records: Producer<T>,
        max_sge: u32,
    ) -> Self {
        let ops = context.operations();
        let post = if kind == Kind::SHARED_RECEIVE { ops.post_srq_recv } else { ops.post_recv };
        // SAFETY: a provider that has made the queue has this function.
        let post_recv = unsafe { std::mem::transmute::<Function, PostRecv>(post) };
        let fast = Reusable::new(|sg_list| RecvWr { sg_list, num_sge: 1, ..RecvWr::default() });
        let (permit, context) = (Permit::given(true), context.clone());
        Self { permit, in_reset: None, kind, fast, raw, post_recv, records, max_sge, context }
    }

    /// Follows a change of its QP's state.
    pub(super) fn set_state(&mut self, qp: QpNum, state: QpState) {
        self.in_reset = Some(qp).filter(|_| state == QpState::Reset);
        self.permit = Permit::given(self.in_reset.is_none());
    }

    /// Posts one receive. A refusal returns its token, and leaves the queue unchanged.
    ///
    /// # Safety
    /// As for [`bnxt_re_driver::SendQueue::post_send`].
    #[inline(always)]
    pub unsafe fn post_recv<P: Payload<T>>(&mut self, id: u64, data: P) -> Result<(), Refused<T>> {
        let only = data.entries().next().filter(|_| data.is_single()).map(sge);
        if let Some(only) = only.filter(|only| only.length != 0)
            && let Some(vacancy) = self.records.vacancy_with(self.permit)
        {
            let mut fast = self.fast.borrow();
            fast.set_sge(only);
            fast.wr().wr_id = vacancy.fill(self.kind, id, data.into_token(), None).wr_id();
            let (wr, refused) = fast.arguments();
            return self.submit(wr, refused);
        }
        cold_path();
        self.post_slow(id, data)
    }

    #[inline(never)]
    fn post_slow<P: Payload<T>>(&mut self, id: u64, data: P) -> Result<(), Refused<T>> {
        if let Err(error) = self.check(data.measure().0) {
            return Err(Refused { error, data: data.into_token() });
        }
        let list: Vec<_> = entries(&data).collect();
        let vacancy = self.records.vacancy().expect("the check has found room");
        let wr_id = vacancy.fill(self.kind, id, data.into_token(), None).wr_id();
        let (sg_list, num_sge) = (list.as_ptr(), list.len() as u32);
        // The fast path's request holds the id for `undo`.
        self.fast.borrow().wr().wr_id = wr_id;
        self.submit(&mut RecvWr { wr_id, sg_list, num_sge, ..RecvWr::default() }, &mut null_mut())
    }

    fn check(&mut self, entries: usize) -> Result<()> {
        self.context.check_owner()?;
        if self.max_sge == 0 {
            return Err(Error::RECEIVES_FROM_SRQ);
        }
        if entries > self.max_sge as usize {
            return Err(Error::TooManySges { given: entries, limit: self.max_sge });
        }
        if let Some(qp) = self.in_reset {
            return Err(Error::NotReady { qp, state: QpState::Reset, needed: QpState::Init });
        }
        if self.records.vacancy().is_none() {
            return Err(Error::ReceiveQueueFull { outstanding: self.records.capacity() });
        }
        Ok(())
    }

    /// Posts the receive whose slot has just been filled.
    #[inline(always)]
    fn submit(&mut self, wr: *mut RecvWr, refused: *mut *mut RecvWr) -> Result<(), Refused<T>> {
        // SAFETY: the request is valid, and the poster answers for its memory.
        match unsafe { (self.post_recv)(self.raw.as_ptr(), wr, refused) } {
            0 => Ok(()),
            code => self.undo(code),
        }
    }

    #[cold]
    #[inline(never)]
    fn undo(&mut self, code: c_int) -> Result<(), Refused<T>> {
        let error = match status(code).err().unwrap_or(Errno::EINVAL) {
            Errno::ENOMEM => Error::ReceiveQueueFull { outstanding: self.records.capacity() },
            errno => Error::Os { action: "post a receive".into(), error: errno.into() },
        };
        // SAFETY: that slot has just been filled, and the provider has refused its request.
        let (_, record) =
            unsafe { self.records.retract(Slot::from_wr_id(self.fast.borrow().wr().wr_id)) };
        Err(Refused { error, data: record.token })
    }
}
