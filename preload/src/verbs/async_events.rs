//! `ibv_get_async_event` and `ibv_ack_async_event`.

use super::abi::work as raw;
use super::call::{CurrentCall, Origin};
use super::context::Context;
use super::cq::CompletionQueue;
use super::events::EventSources;
use super::qp::QueuePair;
use super::reply::Reply;
use super::srq::SharedReceiveQueue;
use crate::device::codes;
use crate::runtime::system_call::{as_system_call, await_event};
use bnxt_re::{AsyncEvent, CqId, SrqId};
use bnxt_re_backend::EventQueue;
use std::ffi::{c_int, c_void};
use std::sync::Arc;

/// Another thread may close the context meanwhile. As on Linux, the caller then keeps sleeping.
///
/// # Safety
/// The context must be open when the call begins.
pub unsafe fn get(context: *const Context, into: &mut raw::AsyncEvent) -> c_int {
    let current = CurrentCall::new("get_async_event", Origin::Context(context));
    let shares = || {
        // SAFETY: the caller's promise.
        let Context { nic, sources, .. } = as_system_call(|| unsafe { &*context }.own())?;
        Ok((nic.events().clone(), Arc::clone(sources)))
    };
    let wait = |(queue, sources): (Arc<EventQueue<AsyncEvent>>, Arc<EventSources>)| {
        let read = |event, element: *mut c_void| raw::AsyncEvent {
            element,
            event_type: codes::event_type(event),
        };
        *into = await_event(|| queue.wait(), || Ok(sources.take(&queue, read)))?;
        Ok(0)
    };
    // SAFETY: the caller's promise.
    unsafe { current.begin_wait(shares) }.and_then(wait).reply(|_| ())
}

/// # Safety
/// The event must be one that [`get`] gave.
pub unsafe fn acknowledge(event: &raw::AsyncEvent) {
    let is = |kind| event.event_type == codes::event_type(kind);
    if is(AsyncEvent::GidChange) {
        return;
    }
    if [AsyncEvent::PortDown, AsyncEvent::PortActive, AsyncEvent::DeviceFatal].into_iter().any(is) {
        return;
    }
    // SAFETY: the type says what the element is, and it lives until this acknowledgement.
    let unacked = unsafe {
        if is(AsyncEvent::CqError(CqId(0))) {
            let cq = &*event.element.cast::<CompletionQueue>();
            cq.base.object.queues().map(|_| cq.unacked_async.clone())
        } else if is(AsyncEvent::SrqLimitReached(SrqId(0))) {
            let srq = &*event.element.cast::<SharedReceiveQueue>();
            srq.object.queues().map(|_| srq.unacked.clone())
        } else {
            let qp = &*event.element.cast::<QueuePair>();
            qp.base.object.queues().map(|_| qp.unacked.clone())
        }
    };
    if let Ok(unacked) = unacked {
        unacked.acknowledge(1);
    }
}
