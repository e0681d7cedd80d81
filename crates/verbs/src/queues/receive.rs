//! The posting end of a QP's receive queue, or of an SRQ.

use super::records::{Kind, Producer, Slot};
use super::staging::{entries, sge};
use crate::Context;
use crate::abi::Function;
use crate::abi::work::{RecvWr, Sge};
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
    /// The QP's number while it is in RESET, where it takes no receives.
    pub(super) in_reset: Option<QpNum>,
    kind: Kind,
    wr: RecvWr,
    sge: Sge,
    refused: *mut RecvWr,
    raw: NonNull<c_void>,
    post_recv: PostRecv,
    pub(super) records: Producer<T>,
    max_sge: u32,
    context: Arc<Context>,
}

// SAFETY: any thread may post. The work request's pointer is set by each post.
unsafe impl<T: Token> Send for ReceiveQueue<T> {}
// SAFETY: nothing is reached through `&self`.
unsafe impl<T: Token> Sync for ReceiveQueue<T> {}

impl<T: Token> ReceiveQueue<T> {
    /// # Safety
    /// `raw` must be the SRQ or the QP that `kind` implies. It must outlive this value's use, and take
    /// at least one scatter entry.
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
        let (wr, sge, context) = (RecvWr::default(), Sge::default(), context.clone());
        Self {
            in_reset: None,
            kind,
            wr,
            sge,
            refused: null_mut(),
            raw,
            post_recv,
            records,
            max_sge,
            context,
        }
    }

    /// Posts one receive. A refusal returns its token, and leaves the queue unchanged.
    ///
    /// # Safety
    /// As for [`bnxt_re_driver::SendQueue::post_send`].
    #[inline(always)]
    pub unsafe fn post_recv<P: Payload<T>>(&mut self, id: u64, data: P) -> Result<(), Refused<T>> {
        let only = data.entries().next().filter(|_| data.is_single()).map(sge);
        if let Some(only) = only.filter(|only| only.length != 0 && self.in_reset.is_none())
            && let Some(vacancy) = self.records.vacancy()
        {
            let slot = vacancy.fill(self.kind, id, data.into_token(), None);
            self.sge = only;
            return self.submit(slot, &raw const self.sge, 1);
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
        let slot = vacancy.fill(self.kind, id, data.into_token(), None);
        self.submit(slot, list.as_ptr(), list.len() as u32)
    }

    fn check(&mut self, entries: usize) -> Result<()> {
        self.context.check_owner()?;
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
    fn submit(&mut self, slot: Slot<T>, list: *const Sge, count: u32) -> Result<(), Refused<T>> {
        (self.wr.wr_id, self.wr.sg_list, self.wr.num_sge) = (slot.wr_id(), list, count);
        // SAFETY: the request is valid, and the poster answers for its memory.
        match unsafe { (self.post_recv)(self.raw.as_ptr(), &mut self.wr, &mut self.refused) } {
            0 => Ok(()),
            code => Err(self.undo(code)),
        }
    }

    #[cold]
    #[inline(never)]
    fn undo(&mut self, code: c_int) -> Refused<T> {
        let error = match status(code).err().unwrap_or(Errno::EINVAL) {
            Errno::ENOMEM => Error::ReceiveQueueFull { outstanding: self.records.capacity() },
            errno => Error::Os { action: "post a receive".into(), error: errno.into() },
        };
        // SAFETY: that slot has just been filled, and the provider has refused its request.
        let (_, record) = unsafe { self.records.retract(Slot::from_wr_id(self.wr.wr_id)) };
        Refused { error, data: record.token }
    }
}
