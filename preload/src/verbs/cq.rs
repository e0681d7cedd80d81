//! Completion queues.

use super::abi::attributes::CqInit;
use super::abi::objects as raw;
use super::comp_channel::Channel;
use super::context::Context;
use super::data_path::CqObject;
use super::events::UnackedEvents;
use super::extended_cq::{self, CurrentCompletion, ExtendedCq};
use super::ownership::{check_handle, check_owner, to_program};
use super::reply::{Failure, Result, require};
use super::split_lock::SplitLock;
use super::wrapped_ops;
use bnxt_re_backend::{Backend, check_completion_vector};
use bnxt_re_driver::Cq;
use bnxt_re_emulator::Object;
use nix::errno::Errno;
use std::ffi::c_int;
use std::sync::Arc;
use std::sync::atomic::{AtomicI32, Ordering::SeqCst};

#[repr(C)]
pub struct CompletionQueue {
    pub base: ExtendedCq,
    pub unacked_async: Arc<UnackedEvents>,
    unacked_completions: Arc<UnackedEvents>,
    channel: *const Channel,
}

impl CompletionQueue {
    fn channel(&self) -> Option<&Channel> {
        // SAFETY: a channel cannot be destroyed while a CQ uses it.
        unsafe { self.channel.as_ref() }
    }

    /// The driver's CQ, after the check of `handle` that the kernel would make.
    pub fn by_handle(&self) -> Result<&Arc<Cq<()>>> {
        let cq = self.base.object.queues()?;
        // SAFETY: the CQ is live, and only the program changes this field.
        check_handle("CQ", unsafe { (*self.base.object.raw.get()).base.handle }, cq.id().0)?;
        Ok(cq)
    }

    pub fn arm(&self, solicited_only: c_int) -> Result<()> {
        let cq = self.base.object.queues()?;
        let is_due = cq.arm(solicited_only != 0);
        if let Some(channel) = self.channel() {
            channel.events.note_engines(self.base.object.context().nic.engines_of(cq.id()));
            if is_due {
                channel.events.queue.push(cq.id());
            }
        }
        Ok(())
    }

    pub fn acknowledge(&self, count: u32) {
        if self.base.object.queues().is_ok() {
            self.unacked_completions.acknowledge(count);
        }
    }

    pub fn resize(&self, capacity: c_int) -> Result<()> {
        self.by_handle()?.resize(capacity as u32)?;
        // SAFETY: the field lives as long as the CQ, and this library accesses it only here.
        let shown = unsafe { AtomicI32::from_ptr(&raw mut (*self.base.object.raw.get()).base.cqe) };
        shown.store(capacity, SeqCst);
        Ok(())
    }

    pub fn release(&self) -> Result<()> {
        let (cq, context) = (self.by_handle()?, self.base.object.context());
        // Each QP that uses the CQ holds a reference.
        if Arc::strong_count(cq) != 1 {
            return Err(context.nic.in_use(Object::Cq(cq.id())).into());
        }
        context.sources.retire(cq.id());
        if let Some(channel) = self.channel() {
            channel.events.sources.retire(cq.id());
        }
        Ok(())
    }
}

impl Drop for CompletionQueue {
    fn drop(&mut self) {
        if let (Some(channel), Ok(cq)) = (self.channel(), self.base.object.queues()) {
            channel.events.sources.forget(cq.id());
            channel.events.queue.discard(cq.id());
            channel.users().fetch_sub(1, SeqCst);
        }
    }
}

/// # Safety
/// `init.channel` must be null or a live channel.
pub unsafe fn create(context: &Context, init: &CqInit) -> Result<*mut CompletionQueue> {
    context.own()?;
    check_completion_vector(init.comp_vector)?;
    let current = SplitLock::new(CurrentCompletion::new(init)?);
    let cq = Arc::new(Cq::create(Arc::clone(&context.nic) as _, init.cqe)?);
    let id = cq.id();
    // SAFETY: the caller's promise.
    let channel = unsafe { init.channel.cast::<Channel>().as_ref() };
    if let Some(channel) = channel {
        // SAFETY: the channel is live.
        unsafe { check_owner(channel) }?;
        let foreign = Failure::Misuse(Errno::EBADF, "the channel is from another context");
        // SAFETY: nobody changes a channel's context.
        require(unsafe { (*channel.raw.get()).context } == context.raw(), foreign)?;
        context.nic.attach_channel(id, channel.events.queue.clone())?;
    }
    let base = raw::Cq {
        context: context.raw(),
        channel: init.channel,
        cq_context: init.cq_context,
        handle: id.0,
        cqe: init.cqe as c_int,
        ..Default::default()
    };
    let [unacked_async, unacked_completions] =
        [(); 2].map(|()| UnackedEvents::of(Object::Cq(id), &context.nic));
    let object = CqObject::new(wrapped_ops::cq(extended_cq::extend(base)), cq);
    let made = to_program(CompletionQueue {
        base: ExtendedCq { object, current },
        unacked_async: unacked_async.clone(),
        unacked_completions: unacked_completions.clone(),
        channel: init.channel.cast(),
    });
    context.sources.add(id, made, unacked_async);
    if let Some(channel) = channel {
        channel.events.sources.add(id, made, unacked_completions);
        channel.users().fetch_add(1, SeqCst);
    }
    Ok(made)
}
