//! Shared receive queues.

use super::ReceiveQueue;
use super::records::{Kind, Producer, Ring};
use crate::abi::attributes::{SrqAttr, SrqInit};
use crate::abi::objects as raw;
use crate::library::{created, pinning, status};
use crate::{Context, Pd};
use bnxt_re_backend::{Error, OsContext, Result, SrqId, check_srq_size, within};
use bnxt_re_driver::{Payload, Refused, Token};
use std::ptr::{NonNull, without_provenance_mut};
use std::sync::{Arc, Mutex, PoisonError};

/// A shared receive queue. Any thread may post to it.
pub struct Srq<T: Token> {
    raw: NonNull<raw::Srq>,
    id: SrqId,
    capacity: u32,
    queue: Mutex<ReceiveQueue<T>>,
    pub(super) ring: Arc<Ring<T>>,
    pub(super) pd: Arc<Pd>,
}

// SAFETY: libibverbs' calls are thread-safe.
unsafe impl<T: Token> Send for Srq<T> {}
// SAFETY: as above.
unsafe impl<T: Token> Sync for Srq<T> {}

impl<T: Token> Srq<T> {
    /// Creates a queue for `max_wr` receives of up to `max_sge` scatter entries.
    pub fn create(pd: &Arc<Pd>, max_wr: u32, max_sge: u32) -> Result<Self> {
        let (context, limits) = (pd.context(), pd.context().limits());
        context.check_owner()?;
        if limits.max_srq == 0 {
            return Err(Error::Unsupported("SRQs"));
        }
        check_srq_size(max_wr, max_sge, &limits)?;
        let (records, id) = (Producer::new(max_wr)?, SrqId(Context::next_id()));
        let attr = SrqAttr { max_wr, max_sge: max_sge.max(1), srq_limit: 0 };
        let mut init = SrqInit { srq_context: without_provenance_mut(id.0 as usize), attr };
        // SAFETY: the domain is alive, and the call only uses the struct while it runs.
        let raw = created(|| unsafe { (pd.library().ibv_create_srq)(pd.raw(), &mut init) });
        let raw = pinning(raw, format_args!("create an SRQ for {max_wr} receives"))?;
        let (ring, kind) = (records.ring().clone(), Kind::SHARED_RECEIVE);
        // SAFETY: the queue is used only through this value.
        let queue = unsafe { ReceiveQueue::new(context, raw.cast(), kind, records, attr.max_sge) };
        Ok(Self { raw, id, capacity: max_wr, queue: Mutex::new(queue), ring, pd: pd.clone() })
    }

    /// Its number, which is this crate's own.
    pub fn id(&self) -> SrqId {
        self.id
    }

    /// How many receives it holds.
    pub fn capacity(&self) -> u32 {
        self.capacity
    }

    pub(super) fn raw(&self) -> *mut raw::Srq {
        self.raw.as_ptr()
    }

    /// Posts one receive. A refusal returns its token, and leaves the queue unchanged.
    ///
    /// # Safety
    /// As for [`bnxt_re_driver::SrqChain::push`].
    #[inline(never)]
    pub unsafe fn post_recv<P: Payload<T>>(&self, id: u64, data: P) -> Result<(), Refused<T>> {
        if let Err(error) = self.pd.context().check_owner() {
            return Err(Refused { error, data: data.into_token() });
        }
        let mut queue = self.queue.lock().unwrap_or_else(PoisonError::into_inner);
        if queue.records.vacancy().is_none() {
            queue.records.skip_full_slots();
        }
        // SAFETY: as the caller promises.
        unsafe { queue.post_recv(id, data) }
    }

    /// Asks for one event when fewer than `limit` receives remain.
    pub fn set_limit(&self, limit: u32) -> Result<()> {
        const LIMIT: i32 = 2;
        self.pd.context().check_owner()?;
        within("srq_limit", limit, self.capacity)?;
        let mut attr = SrqAttr { srq_limit: limit, ..SrqAttr::default() };
        // SAFETY: the SRQ exists, and the call only uses the struct while it runs.
        let code = unsafe { (self.pd.library().ibv_modify_srq)(self.raw(), &mut attr, LIMIT) };
        status(code).in_order_to("set an SRQ's limit")
    }

    /// The limit, which is 0 once its event has been raised.
    pub fn limit(&self) -> Result<u32> {
        self.pd.context().check_owner()?;
        let mut attr = SrqAttr::default();
        // SAFETY: as in `set_limit`.
        let code = unsafe { (self.pd.library().ibv_query_srq)(self.raw(), &mut attr) };
        status(code).map(|()| attr.srq_limit).in_order_to("query an SRQ")
    }
}

impl<T: Token> Drop for Srq<T> {
    fn drop(&mut self) {
        // SAFETY: it is destroyed once, and each QP on it holds a reference.
        let destroy = || unsafe { (self.pd.library().ibv_destroy_srq)(self.raw()) };
        if !self.pd.context().is_inherited() && self.pd.context().is_destroyed(destroy()) {
            let queue = self.queue.get_mut().unwrap_or_else(PoisonError::into_inner);
            // SAFETY: the device has stopped, and no CQ has a completion for these.
            queue.records.full_slots().for_each(|slot| drop(unsafe { slot.take() }));
        }
    }
}
