//! Giving events to the program. An object is not destroyed until its events are acknowledged.

use super::abi::work as raw;
use super::context::Context;
use super::cq::CompletionQueue;
use super::entry::{Entry, Origin};
use super::inherited::own_context;
use super::qp::QueuePair;
use super::reply::{Reply, Result};
use super::srq::SharedQueue;
use crate::device::codes;
use crate::runtime::system_call::{as_system_call, await_event};
use bnxt_re::{AsyncEvent, CqId, SrqId};
use bnxt_re_backend::{Event, EventQueue, Subject};
use bnxt_re_diag::Checker;
use bnxt_re_emulator::{Nic, Object};
use bnxt_re_os::{lock, tsan};
use std::collections::BTreeMap;
use std::ffi::{c_int, c_void};
use std::os::fd::AsFd;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Condvar, Mutex, Weak};
use std::time::Duration;

/// The element of an event that names no object: the port's number.
const PORT: *mut c_void = std::ptr::without_provenance_mut(1);

/// How many of an object's events the program has taken and not acknowledged.
pub struct Debt {
    events: Mutex<u32>,
    paid: Condvar,
    /// Set before `events` is locked to wait. Telling nobody would cost a system call.
    is_awaited: AtomicBool,
    nic: Weak<Nic>,
    object: Object,
}

impl Debt {
    /// How long another thread may take over an event before the checker hears of it.
    const PATIENCE: Duration = Duration::from_secs(1);

    pub fn of(object: Object, nic: &Arc<Nic>) -> Arc<Self> {
        let (events, paid, is_awaited) = Default::default();
        let debt = Arc::new(Self { events, paid, is_awaited, nic: Arc::downgrade(nic), object });
        let counted = debt.clone();
        Checker::of(nic).inspect(|it| it.count_events(object, move || *lock(&counted.events)));
        debt
    }

    fn await_payment(&self) {
        self.is_awaited.store(true, Relaxed);
        let is_owed = |events: &mut u32| *events != 0;
        drop(self.paid.wait_timeout_while(lock(&self.events), Self::PATIENCE, is_owed));
        let is_stuck = is_owed(&mut lock(&self.events));
        if let Some(nic) = self.nic.upgrade().filter(|_| is_stuck) {
            Checker::of(&nic).inspect(|checker| checker.report_stuck(self.object));
        }
        drop(self.paid.wait_while(lock(&self.events), is_owed));
        tsan::note_completion();
    }

    pub fn acknowledge(&self, count: u32) {
        let mut events = lock(&self.events);
        let before = *events;
        *events = before.saturating_sub(count);
        if before != 0 && *events == 0 && self.is_awaited.load(Relaxed) {
            self.paid.notify_all();
        }
    }
}

/// An object that events can name.
#[derive(Clone)]
pub struct Member {
    pub object: *mut c_void,
    pub debt: Arc<Debt>,
}

// SAFETY: any of the program's threads may use an object.
unsafe impl Send for Member {}

/// The objects that one queue's events can name.
#[derive(Default)]
pub struct Members(Mutex<BTreeMap<Subject, Member>>);

impl Members {
    pub fn add<T>(&self, subject: impl Into<Subject>, object: *mut T, debt: &Arc<Debt>) {
        lock(&self.0).insert(subject.into(), Member { object: object.cast(), debt: debt.clone() });
    }

    /// Gives out no more of a member's events.
    pub fn forget(&self, subject: impl Into<Subject>) -> Option<Member> {
        lock(&self.0).remove(&subject.into())
    }

    /// Forgets a member, and waits until its events have been acknowledged.
    pub fn retire(&self, subject: impl Into<Subject>) {
        if let Some(Member { debt, .. }) = self.forget(subject) {
            debt.await_payment();
        }
    }

    pub fn names(&self) -> Vec<String> {
        lock(&self.0).keys().map(Subject::to_string).collect()
    }

    pub fn take_all(&self) -> BTreeMap<Subject, Member> {
        std::mem::take(&mut lock(&self.0))
    }

    /// Takes an event that names a member or no object, and gives what `read` makes of it and of
    /// that object. Until `read` returns, even closing the device cannot free the object.
    #[inline(never)]
    pub fn take<E: Event, R>(
        &self,
        queue: &EventQueue<E>,
        read: impl Fn(E, *mut c_void) -> R,
    ) -> Option<R> {
        // While this is held, no member's number can pass to a new object.
        let members = lock(&self.0);
        std::iter::from_fn(|| queue.pop()).find_map(|event| {
            let Some(subject) = event.subject() else { return Some(read(event, PORT)) };
            let member = members.get(&subject)?;
            *lock(&member.debt.events) += 1;
            Some(read(event, member.object))
        })
    }
}

/// Another thread may close the context meanwhile. As on Linux, this one then sleeps on.
///
/// # Safety
/// The context must be open when the call begins.
pub unsafe fn get_async(context: *const Context, into: &mut raw::AsyncEvent) -> c_int {
    let entry = Entry::new("get_async_event", Origin::Context(context));
    let shares = || {
        // SAFETY: the caller's promise.
        let Context { nic, members, .. } = as_system_call(|| own_context(unsafe { &*context }))?;
        Ok((nic.events().clone(), Arc::clone(members)))
    };
    let wait = |(queue, members): (Arc<EventQueue<AsyncEvent>>, Arc<Members>)| {
        let read = |event, element: *mut c_void| raw::AsyncEvent {
            element,
            event_type: codes::event_type(event),
        };
        *into = await_event(queue.as_fd(), || Ok(members.take(&queue, read)))?;
        Ok(0)
    };
    // SAFETY: the caller's promise.
    unsafe { begin_wait(entry, shares) }.and_then(wait).reply()
}

/// Takes a waiter's shares of what it waits on, after which it must not touch the call's object.
///
/// # Safety
/// As for [`Entry::explain`].
pub unsafe fn begin_wait<T>(entry: Entry, shares: impl FnOnce() -> Result<T>) -> Result<T> {
    // SAFETY: the caller's promise.
    shares().inspect_err(|failure| as_system_call(|| unsafe { entry.explain(failure) }))
}

/// # Safety
/// The event must be one that [`get_async`] gave.
pub unsafe fn acknowledge_async(event: &raw::AsyncEvent) {
    let is = |kind| event.event_type == codes::event_type(kind);
    if [AsyncEvent::PortDown, AsyncEvent::PortActive, AsyncEvent::DeviceFatal].into_iter().any(is) {
        return;
    }
    // SAFETY: the type says what the element is, and it lives until this acknowledgement.
    let debt = unsafe {
        if is(AsyncEvent::CqError(CqId(0))) {
            let cq = &*event.element.cast::<CompletionQueue>();
            cq.object.queues().map(|_| cq.async_debt.clone())
        } else if is(AsyncEvent::SrqLimitReached(SrqId(0))) {
            let srq = &*event.element.cast::<SharedQueue>();
            srq.object.queues().map(|_| srq.debt.clone())
        } else {
            let qp = &*event.element.cast::<QueuePair>();
            qp.object.queues().map(|_| qp.debt.clone())
        }
    };
    if let Ok(debt) = debt {
        debt.acknowledge(1);
    }
}
