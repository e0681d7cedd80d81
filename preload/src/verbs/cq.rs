//! Completion queues and their channels.

use super::abi::attributes::CqInit;
use super::abi::objects as raw;
use super::context::Context;
use super::data_path::CqObject;
use super::entry::{Entry, Origin};
use super::events::{Debt, Members, begin_wait};
use super::extended_cq::{self, Cursor};
use super::held::HeldLock;
use super::reply::{Failure, Reply, Result, check_handle, hand_over, require, take_back};
use crate::runtime::system_call::{
    as_system_call, await_event, blocks, interruptibly, uncancelled,
};
use bnxt_re::{CqId, Error};
use bnxt_re_backend::{Backend, EventQueue, check_completion_vector};
use bnxt_re_driver::Cq;
use bnxt_re_emulator::Object;
use bnxt_re_emulator::Used;
use bnxt_re_emulator::{BusyPoll, Nic};
use bnxt_re_os::{ForkGeneration, tsan};
use nix::errno::Errno;
use std::cell::UnsafeCell;
use std::ffi::{c_int, c_void};
use std::os::fd::{AsFd, AsRawFd};
use std::sync::atomic::{AtomicI32, Ordering::SeqCst};
use std::sync::{Arc, Weak};

pub use bnxt_re_backend::COMPLETION_VECTORS as VECTORS;

#[repr(C)]
pub struct Channel {
    raw: UnsafeCell<raw::Channel>,
    events: Arc<ChannelEvents>,
    fork_generation: ForkGeneration,
}

/// The part of a channel that a waiter keeps, as a `read` keeps the kernel's file.
struct ChannelEvents {
    queue: Arc<EventQueue<CqId>>,
    members: Members,
    busy_poll: Arc<BusyPoll>,
    nic: Weak<Nic>,
}

impl ChannelEvents {
    /// Gives the next event's CQ, and that CQ's `cq_context`.
    fn next(&self) -> Result<(*mut CompletionQueue, *mut c_void)> {
        // SAFETY: the members are live CQs.
        let read = |_, cq: *mut c_void| (cq.cast(), unsafe { (*cq.cast::<raw::Cq>()).cq_context });
        let (take, socket) = (|| self.members.take(&self.queue, read), self.queue.as_fd());
        let busy_poll = || self.nic.upgrade()?.busy_poll(&self.busy_poll, take);
        let event = match as_system_call(take) {
            // One may come very soon, if this thread runs the device.
            None if uncancelled(|| blocks(socket)) => interruptibly(busy_poll)?,
            event => event,
        };
        if let Some(event) = event {
            tsan::note_completion();
            return Ok(event);
        }
        Ok(await_event(socket, || Ok(take()))?)
    }
}

impl Channel {
    fn check_owner(&self) -> Result<()> {
        require(!self.fork_generation.is_inherited(), Error::Inherited.into())
    }

    /// How many CQs use it.
    fn users(&self) -> &AtomicI32 {
        // SAFETY: the field lives as long as the channel, and we reach it only through here.
        unsafe { AtomicI32::from_ptr(&raw mut (*self.raw.get()).refcnt) }
    }
}

pub fn create_channel(context: &Context) -> Result<*mut Channel> {
    let queue = context
        .nic
        .open_channel(EventQueue::new()?.map_descriptor(crate::descriptors::internal::publish))?;
    let raw = raw::Channel { context: context.raw(), fd: queue.as_fd().as_raw_fd(), refcnt: 0 };
    let (members, busy_poll, nic) =
        (Members::default(), Arc::default(), Arc::downgrade(&context.nic));
    let events = Arc::new(ChannelEvents { queue, members, busy_poll, nic });
    Ok(hand_over(Channel { raw: raw.into(), events, fork_generation: ForkGeneration::current() }))
}

/// # Safety
/// As for [`take_back`].
pub unsafe fn destroy_channel(channel: *mut Channel) -> Result<()> {
    let release = |channel: &Channel| {
        channel.check_owner()?;
        if channel.users().load(SeqCst) == 0 {
            return Ok(());
        }
        let users = channel.events.members.names().join(" and ");
        Err(Error::InUse { what: "the channel".into(), users }.into())
    };
    // SAFETY: the caller's promise.
    unsafe { take_back(channel, release) }
}

/// Another thread may destroy the channel meanwhile, and this one then sleeps on. If the device is
/// closed, it fails with EIO. Both are as on Linux.
///
/// # Safety
/// The channel must be live when the call begins.
pub unsafe fn get_event(
    channel: *const Channel,
    cq: &mut *mut CompletionQueue,
    cq_context: &mut *mut c_void,
) -> c_int {
    let entry = Entry::new("get_cq_event", Origin::Object(channel.cast()));
    // SAFETY: the caller's promise.
    let events = unsafe {
        begin_wait(entry, || (*channel).check_owner().map(|()| (*channel).events.clone()))
    };
    let wait = |events: Arc<ChannelEvents>| {
        (*cq, *cq_context) = events.next()?;
        Ok(0)
    };
    events.and_then(wait).reply()
}

#[repr(C)]
pub struct CompletionQueue {
    pub object: CqObject,
    pub context: *mut raw::Context,
    pub cursor: HeldLock<Cursor>,
    pub async_debt: Arc<Debt>,
    completion_debt: Arc<Debt>,
    channel: *const Channel,
}

impl CompletionQueue {
    fn channel(&self) -> Option<&Channel> {
        // SAFETY: a channel cannot be destroyed while a CQ uses it.
        unsafe { self.channel.as_ref() }
    }

    /// The queue, for a call that Linux would serve by its handle.
    pub fn by_handle(&self) -> Result<&Arc<Cq<()>>> {
        let cq = self.object.queues()?;
        // SAFETY: the CQ is live, and only the program changes this field.
        check_handle("CQ", unsafe { (*self.object.raw.get()).base.handle }, cq.id().0)?;
        Ok(cq)
    }

    pub fn arm(&self, solicited_only: c_int) -> Result<()> {
        let cq = self.object.queues()?;
        if cq.arm(solicited_only != 0)
            && let Some(channel) = self.channel()
        {
            channel.events.queue.push(cq.id());
        }
        Ok(())
    }

    pub fn acknowledge(&self, count: u32) {
        if self.object.queues().is_ok() {
            self.completion_debt.acknowledge(count);
        }
    }

    pub fn resize(&self, capacity: c_int) -> Result<()> {
        self.by_handle()?.resize(capacity as u32)?;
        // SAFETY: the field lives as long as the CQ, and we reach it only through here.
        let shown = unsafe { AtomicI32::from_ptr(&raw mut (*self.object.raw.get()).base.cqe) };
        shown.store(capacity, SeqCst);
        Ok(())
    }

    fn release(&self) -> Result<()> {
        let cq = self.by_handle()?;
        // SAFETY: a context outlives its objects.
        let context = unsafe { Context::of(self.context) };
        // Each QP that completes here holds a reference.
        if Arc::strong_count(cq) != 1 {
            return Err(context.nic.in_use(Used::Cq(cq.id())).into());
        }
        context.members.retire(cq.id());
        if let Some(channel) = self.channel() {
            channel.events.members.retire(cq.id());
        }
        Ok(())
    }
}

impl Drop for CompletionQueue {
    fn drop(&mut self) {
        if let (Some(channel), Ok(cq)) = (self.channel(), self.object.queues()) {
            channel.events.members.forget(cq.id());
            channel.events.queue.discard(cq.id());
            channel.users().fetch_sub(1, SeqCst);
        }
    }
}

/// # Safety
/// `init.channel` must be null or a live channel.
pub unsafe fn create(context: &Context, init: &CqInit) -> Result<*mut CompletionQueue> {
    check_completion_vector(init.comp_vector)?;
    let cursor = HeldLock::new(Cursor::new(init)?);
    let cq = Arc::new(Cq::create(Arc::clone(&context.nic) as _, init.cqe)?);
    let id = cq.id();
    // SAFETY: the caller's promise.
    let channel = unsafe { init.channel.cast::<Channel>().as_ref() };
    if let Some(channel) = channel {
        channel.check_owner()?;
        let foreign = Failure::Misuse(Errno::EBADF, "the channel is from another context");
        // SAFETY: nobody changes a channel's context.
        require(unsafe { (*channel.raw.get()).context } == context.raw(), foreign)?;
        context.nic.attach_channel(id, channel.events.queue.clone())?;
        context.nic.attach_busy_poll(id, channel.events.busy_poll.clone())?;
    }
    let base = raw::Cq {
        context: context.raw(),
        channel: init.channel,
        cq_context: init.cq_context,
        handle: id.0,
        cqe: init.cqe as c_int,
        ..Default::default()
    };
    let [async_debt, completion_debt] = [(); 2].map(|()| Debt::of(Object::Cq(id), &context.nic));
    let made = hand_over(CompletionQueue {
        object: CqObject::new(extended_cq::extend(base), cq),
        context: context.raw(),
        cursor,
        async_debt: async_debt.clone(),
        completion_debt: completion_debt.clone(),
        channel: init.channel.cast(),
    });
    context.members.add(id, made, &async_debt);
    if let Some(channel) = channel {
        channel.events.members.add(id, made, &completion_debt);
        channel.users().fetch_add(1, SeqCst);
    }
    Ok(made)
}

/// # Safety
/// As for [`take_back`].
pub unsafe fn destroy(cq: *mut CompletionQueue) -> Result<()> {
    // SAFETY: the caller's promise.
    unsafe { take_back(cq, CompletionQueue::release) }
}
