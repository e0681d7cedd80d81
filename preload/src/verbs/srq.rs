//! Shared receive queues.

use super::abi::attributes::{SrqAttr, SrqInit};
use super::abi::objects as raw;
use super::data_path::SrqObject;
use super::events::UnackedEvents;
use super::ownership::{check_handle, to_program};
use super::pd::Domain;
use super::reply::Result;
use bnxt_re_backend::check_srq_mask;
use bnxt_re_driver::Srq;
use bnxt_re_emulator::Object;
use std::sync::Arc;

#[repr(C)]
pub struct SharedReceiveQueue {
    pub object: SrqObject,
    pub unacked: Arc<UnackedEvents>,
    max_sge: u32,
}

pub fn create(pd: &Domain, init: &mut SrqInit) -> Result<*mut SharedReceiveQueue> {
    let (context, SrqAttr { max_wr, max_sge, srq_limit }) = (pd.context(), init.attr);
    let device = Arc::clone(&context.nic) as _;
    let srq = Srq::create_with_limit(device, pd.id(), max_wr, max_sge, srq_limit)?;
    let (id, unacked) = (srq.id(), UnackedEvents::of(Object::Srq(srq.id()), &context.nic));
    init.attr.max_wr = srq.capacity();
    let raw = raw::Srq {
        context: context.raw(),
        srq_context: init.srq_context,
        pd: pd.raw(),
        handle: id.0,
        ..Default::default()
    };
    let object = SrqObject::new(raw, Arc::new(srq));
    let made = to_program(SharedReceiveQueue { object, unacked: unacked.clone(), max_sge });
    context.sources.add(id, made, unacked);
    Ok(made)
}

impl SharedReceiveQueue {
    /// The driver's SRQ, after the check of `handle` that the kernel would make.
    pub fn by_handle(&self) -> Result<&Arc<Srq<()>>> {
        let srq = self.object.queues()?;
        // SAFETY: the SRQ is live, and only the program changes this field.
        check_handle("SRQ", unsafe { (*self.object.raw.get()).handle }, srq.id().0)?;
        Ok(srq)
    }

    pub fn modify(&self, attr: &SrqAttr, mask: u32) -> Result<()> {
        let srq = self.by_handle()?;
        check_srq_mask(mask)?;
        Ok(srq.set_limit(attr.srq_limit)?)
    }

    pub fn query(&self, attr: &mut SrqAttr) -> Result<()> {
        let srq = self.by_handle()?;
        *attr = SrqAttr { max_wr: srq.capacity(), max_sge: self.max_sge, srq_limit: srq.limit()? };
        Ok(())
    }

    pub fn release(&self) -> Result<()> {
        let (srq, context) = (self.by_handle()?, self.object.context());
        // Each QP that uses the SRQ holds a reference.
        if Arc::strong_count(srq) != 1 {
            return Err(context.nic.in_use(Object::Srq(srq.id())).into());
        }
        context.sources.retire(srq.id());
        Ok(())
    }
}
