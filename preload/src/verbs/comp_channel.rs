//! Completion channels, and `ibv_get_cq_event`.

use super::abi::objects as raw;
use super::call::{CurrentCall, Origin};
use super::context::Context;
use super::events::EventSources;
use super::ownership::{check_owner, to_program, try_free};
use super::reply::{Reply, Result};
use crate::descriptors::internal::publish;
use crate::runtime::handlers::BlockedSignals;
use crate::runtime::system_call::{as_system_call, await_event, is_blocking, pthread_testcancel};
use crate::runtime::waiter::ThreadWaiter;
use bnxt_re::{Call, CqId, Error};
use bnxt_re_backend::EventQueue;
use bnxt_re_emulator::Nic;
use bnxt_re_os::{tsan, uncancelled};
use nix::errno::Errno;
use nix::sys::epoll::EpollFlags;
use std::cell::UnsafeCell;
use std::ffi::{c_int, c_void};
use std::os::fd::{AsFd, AsRawFd};
use std::sync::atomic::{AtomicI32, AtomicU32, Ordering::Relaxed, Ordering::SeqCst};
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
    /// A bit for each engine of the CQs that have been armed.
    engines: AtomicU32,
    nic: Weak<Nic>,
}

impl ChannelEvents {
    /// Gives the next event's CQ, and that CQ's `cq_context`.
    fn next(&self) -> Result<(*mut c_void, *mut c_void)> {
        pthread_testcancel();
        // SAFETY: each event source is a live CQ.
        let read = |_, cq: *mut c_void| (cq, unsafe { (*cq.cast::<raw::Cq>()).cq_context });
        let take = || self.sources.take(&self.queue, read);
        let waiter =
            |alone| ThreadWaiter::serving(&self.nic.upgrade()?, self.engines.load(Relaxed), alone);
        // A thread that finds an event ready has waited in an event loop, and will do so again.
        let event = match as_system_call(|| take().inspect(|_| drop(waiter(false)))) {
            None if uncancelled(|| is_blocking(self.queue.as_fd())) => {
                as_system_call(|| waiter(true))
                    .map(|waiter| self.block(waiter, take))
                    .transpose()?
            }
            event => event,
        };
        let Some(event) = event else {
            ThreadWaiter::poll_existing();
            return Ok(await_event(|| self.queue.wait(), || Ok(take()))?);
        };
        tsan::note_completion();
        Ok(event)
    }

    /// Runs the device until `take` gives an event. Signals act as on a blocking `read`.
    fn block<T>(&self, mut waiter: ThreadWaiter, take: impl Fn() -> Option<T>) -> nix::Result<T> {
        let signals = BlockedSignals::new(None)?;
        let mut outcome = as_system_call(|| waiter.begin(None, |_| take())).map(Ok);
        // A waiter's sleep is never restarted, and does not say which signal has ended it.
        while outcome.is_none()
            && as_system_call(|| {
                !signals.admits_interruption()
                    && !self.queue.is_closed()
                    && waiter.watch(self.queue.as_fd(), EpollFlags::EPOLLIN).is_ok()
            })
        {
            let sleep = waiter.sleep_call();
            let woken_by;
            (waiter, woken_by) = waiter.released_for(|| sleep(-1, Some(&signals.mask)));
            outcome = match woken_by {
                Err(Errno::EINTR) => {
                    signals.forget_handlers();
                    signals.admits_interruption().then_some(Err(Errno::EINTR))
                }
                Err(_) => break,
                Ok(woken_by) => as_system_call(|| waiter.resume(&woken_by, &take)).map(Ok),
            };
        }
        let (mut waiter, outcome) = waiter.released_for(|| {
            let is_interrupted = outcome.is_none() && signals.is_interruption_pending();
            drop(signals);
            outcome.unwrap_or_else(|| match is_interrupted {
                true => Err(Errno::EINTR),
                false => await_event(|| self.queue.wait(), || Ok(take())),
            })
        });
        as_system_call(|| waiter.end());
        outcome
    }

    /// Records the engines of a CQ that has been armed.
    pub fn note_engines(&self, engines: u32) {
        if engines & !self.engines.load(Relaxed) != 0 {
            self.engines.fetch_or(engines, Relaxed);
        }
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
    let (sources, engines, nic) = (EventSources::default(), 0.into(), Arc::downgrade(&context.nic));
    let events = Arc::new(ChannelEvents { queue, sources, engines, nic });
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
