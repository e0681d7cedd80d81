//! Completion channels, and `ibv_get_cq_event`.

use super::abi::objects as raw;
use super::call::{CurrentCall, Origin};
use super::context::Context;
use super::events::EventSources;
use super::ownership::{check_owner, to_program, try_free};
use super::reply::{Reply, Result};
use crate::descriptors::internal::publish;
use crate::runtime::system_call::{as_system_call, await_event, interruptibly, is_blocking};
use bnxt_re::{Call, CqId, Error};
use bnxt_re_backend::EventQueue;
use bnxt_re_emulator::{BusyPoll, Nic};
use bnxt_re_os::{tsan, uncancelled};
use std::cell::UnsafeCell;
use std::ffi::{c_int, c_void};
use std::os::fd::{AsFd, AsRawFd};
use std::sync::atomic::{AtomicI32, Ordering::SeqCst};
use std::sync::{Arc, Weak};

#[repr(C)]
pub struct Channel {
    pub raw: UnsafeCell<raw::Channel>,
    pub events: Arc<ChannelEvents>,
}

/// The part of a channel that a blocked thread keeps alive, as a `read` keeps the kernel's file.
pub struct ChannelEvents {
    pub queue: Arc<EventQueue<CqId>>,
    pub sources: EventSources,
    pub busy_poll: Arc<BusyPoll>,
    nic: Weak<Nic>,
}

impl ChannelEvents {
    /// Gives the next event's CQ, and that CQ's `cq_context`.
    fn next(&self) -> Result<(*mut c_void, *mut c_void)> {
        // SAFETY: each event source is a live CQ.
        let read = |_, cq: *mut c_void| (cq, unsafe { (*cq.cast::<raw::Cq>()).cq_context });
        let (take, socket) = (|| self.sources.take(&self.queue, read), self.queue.as_fd());
        let busy_poll = || self.nic.upgrade()?.busy_poll(&self.busy_poll, take);
        let event = match as_system_call(take) {
            // Busy-poll before sleeping: an event may come soon if this thread runs the engine.
            None if uncancelled(|| is_blocking(socket)) => interruptibly(busy_poll)?,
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
    /// The channel's `refcnt`: the number of CQs that use it.
    pub fn users(&self) -> &AtomicI32 {
        // SAFETY: the field lives as long as the channel, and this library accesses it only here.
        unsafe { AtomicI32::from_ptr(&raw mut (*self.raw.get()).refcnt) }
    }
}

pub fn create(context: &Context) -> Result<*mut Channel> {
    context.own()?.nic.admit(Call::CreateCompChannel)?;
    let queue = context.nic.open_channel(EventQueue::new()?.map_descriptor(publish))?;
    let raw = raw::Channel { context: context.raw(), fd: queue.as_fd().as_raw_fd(), refcnt: 0 };
    let (sources, busy_poll, nic) =
        (EventSources::default(), Arc::default(), Arc::downgrade(&context.nic));
    let events = Arc::new(ChannelEvents { queue, sources, busy_poll, nic });
    Ok(to_program(Channel { raw: raw.into(), events }))
}

/// # Safety
/// As for [`try_free`].
pub unsafe fn destroy(channel: *mut Channel) -> Result<()> {
    let release = |channel: &Channel| {
        if channel.users().load(SeqCst) == 0 {
            return Ok(());
        }
        let users = channel.events.sources.names().join(" and ");
        Err(Error::InUse { what: "the channel".into(), users }.into())
    };
    // SAFETY: the caller's promise.
    unsafe { try_free(channel, release) }
}

/// Another thread may destroy the channel meanwhile, and the caller then keeps sleeping. If the
/// device is closed, the call fails with EIO. Both are as on Linux.
///
/// # Safety
/// The channel must be live when the call begins.
pub unsafe fn get_event(
    channel: *const Channel,
    cq: &mut *mut c_void,
    cq_context: &mut *mut c_void,
) -> c_int {
    let current = CurrentCall::new("get_cq_event", Origin::Object(channel.cast()));
    // SAFETY: the caller's promise.
    let events =
        unsafe { current.begin_wait(|| check_owner(channel).map(|()| (*channel).events.clone())) };
    let wait = |events: Arc<ChannelEvents>| {
        (*cq, *cq_context) = events.next()?;
        Ok(0)
    };
    events.and_then(wait).reply(|_| ())
}
