//! A device's asynchronous events.

use super::Context;
use crate::abi::objects::{Cq, Qp, Srq};
use crate::abi::work::AsyncEvent as RawEvent;
use crate::codes::{EventKind, event_kind};
use bnxt_re_backend::{AsyncEvent, CqId, OsContext, QpNum, Result, SrqId};
use nix::errno::Errno;
use std::os::fd::BorrowedFd;

impl Context {
    /// A descriptor that is readable while an event is waiting.
    pub fn event_descriptor(&self) -> BorrowedFd<'_> {
        // SAFETY: the context keeps it open.
        unsafe { BorrowedFd::borrow_raw((*self.raw()).async_fd) }
    }

    /// Takes the oldest event, if there is one. The events of other ports are discarded.
    pub fn take_event(&self) -> Result<Option<AsyncEvent>> {
        self.check_owner()?;
        loop {
            let mut raw = RawEvent::default();
            // SAFETY: the context is open, and the call only fills in the struct.
            match Errno::result(unsafe {
                (self.library().ibv_get_async_event)(self.raw(), &mut raw)
            }) {
                Err(Errno::EAGAIN) => return Ok(None),
                outcome => outcome.in_order_to("read the device's events")?,
            };
            // SAFETY: the event's type says what its element is. That object cannot be destroyed
            // until the event has been acknowledged.
            let event = unsafe {
                let event = match event_kind(raw.event_type) {
                    EventKind::Qp(make) => Some(make(QpNum((*raw.element.cast::<Qp>()).qp_num))),
                    EventKind::Cq(make) => {
                        Some(make(CqId((*raw.element.cast::<Cq>()).cq_context.addr() as u32)))
                    }
                    EventKind::Srq(make) => {
                        Some(make(SrqId((*raw.element.cast::<Srq>()).srq_context.addr() as u32)))
                    }
                    EventKind::Port(event) => {
                        let port = (&raw const raw.element).cast::<i32>().read();
                        (port == self.port().info().number.into()).then_some(event)
                    }
                    EventKind::Unattached(event) => Some(event),
                };
                (self.library().ibv_ack_async_event)(&mut raw);
                event
            };
            if event.is_some() {
                return Ok(event);
            }
        }
    }
}
