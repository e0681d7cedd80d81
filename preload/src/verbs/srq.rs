//! Shared receive queues.

use super::abi::attributes::{SrqAttr, SrqInit};
use super::abi::objects as raw;
use super::context::Context;
use super::data_path::SrqObject;
use super::events::Debt;
use super::memory::Domain;
use super::reply::{Result, hand_over, invalid, require, take_back};
use bnxt_re::internals::device::Object;
use bnxt_re::internals::device::Used;
use bnxt_re::internals::driver::Srq;
use std::sync::Arc;

#[repr(C)]
pub struct SharedQueue {
    pub object: SrqObject,
    pub debt: Arc<Debt>,
    context: *mut raw::Context,
    max_sge: u32,
}

pub fn create(pd: &Domain, init: &mut SrqInit) -> Result<*mut SharedQueue> {
    let (context, SrqAttr { max_wr, max_sge, .. }) = (pd.context(), init.attr);
    require(max_wr != 0, invalid("max_wr is 0, and an SRQ needs room for a receive"))?;
    let srq = Srq::create(Arc::clone(&context.nic) as _, pd.id(), max_wr, max_sge)?;
    let (id, debt) = (srq.id(), Debt::of(Object::Srq(srq.id()), &context.nic));
    init.attr.max_wr = srq.capacity();
    let raw = raw::Srq {
        context: context.raw(),
        srq_context: init.srq_context,
        pd: pd.raw(),
        handle: id.0,
        ..Default::default()
    };
    let object = SrqObject::new(raw, Arc::new(srq));
    let made = hand_over(SharedQueue { object, debt: debt.clone(), context: raw.context, max_sge });
    context.members.add(id, made, &debt);
    Ok(made)
}

impl SharedQueue {
    /// Only the limit can change: the device does not advertise resizing.
    pub fn modify(&self, attr: &SrqAttr, mask: u32) -> Result<()> {
        const LIMIT: u32 = 2;
        let srq = self.object.queues()?;
        require(
            mask & !LIMIT == 0,
            invalid("an SRQ cannot be resized: only IBV_SRQ_LIMIT can be set"),
        )?;
        if mask == LIMIT {
            srq.set_limit(attr.srq_limit)?;
        }
        Ok(())
    }

    pub fn query(&self, attr: &mut SrqAttr) -> Result<()> {
        let srq = self.object.queues()?;
        *attr = SrqAttr { max_wr: srq.capacity(), max_sge: self.max_sge, srq_limit: srq.limit()? };
        Ok(())
    }

    fn release(&self) -> Result<()> {
        let srq = self.object.queues()?;
        // SAFETY: a context outlives its objects.
        let context = unsafe { Context::of(self.context) };
        // Each QP that draws on it holds a reference.
        if Arc::strong_count(srq) != 1 {
            return Err(context.nic.in_use(Used::Srq(srq.id())).into());
        }
        context.members.retire(srq.id());
        Ok(())
    }
}

/// # Safety
/// As for [`take_back`].
pub unsafe fn destroy(srq: *mut SharedQueue) -> Result<()> {
    // SAFETY: the caller's promise.
    unsafe { take_back(srq, SharedQueue::release) }
}
