//! The descriptors from which libibverbs reads events. Each duplicates its event queue's own
//! descriptor, so `poll` works on it.

use super::abi::AsyncEventRecord;
use super::command::{Command, memory};
use super::context::{Context, EventsRead, Queue, Queues};
use crate::device::codes;
use crate::device::failure::{Result, errno};
use crate::kernel::nodes::{self, Node};
use crate::runtime::system_call::await_event;
use crate::runtime::waiter::ThreadWaiter;
use bnxt_re::{AsyncEvent, CqId};
use bnxt_re_backend::{Event, EventQueue};
use bnxt_re_diag::Checker;
use bnxt_re_emulator::{Nic, Object};
use bnxt_re_os::{Registered, Span};
use nix::errno::Errno;
use std::os::fd::{AsFd, BorrowedFd, RawFd};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Weak};
use zerocopy::{Immutable, IntoBytes};

impl Queue {
    /// Counts an event that is being read, and returns the handle that it is to carry.
    fn count(&self, events: &EventsRead) -> u64 {
        events.fetch_add(1, Relaxed);
        self.user_handle
    }

    /// Lets the checker compare `events` with the acknowledgements. libibverbs does not report
    /// those to the kernel: it counts them at `offset` in its own struct.
    pub fn check_acks(&self, events: &EventsRead, offset: usize, nic: &Nic, object: Object) {
        let Some(checker) = Checker::of(nic) else { return };
        let (events, address) = (events.clone(), self.user_handle.wrapping_add(offset as u64));
        checker.count_events(object, move || {
            let (mut acks, read) = ([0; 4], events.load(Relaxed));
            let copy = |it: Registered| Span::from(&mut acks[..]).try_copy_from(it.span()).ok();
            let copied = memory(address, 4).ok().and_then(copy);
            copied.map_or(0, |()| read.saturating_sub(u32::from_ne_bytes(acks)))
        });
    }
}

/// Reads one record, waiting for it unless the program has set `O_NONBLOCK`.
fn read_record<T: IntoBytes + Immutable>(
    context: &Weak<Context>,
    wait: impl FnMut() -> nix::Result<()>,
    into: &mut [u8],
    take: impl Fn(&Context, &Queues) -> Option<T>,
) -> nix::Result<usize> {
    let into = into.get_mut(..size_of::<T>()).ok_or(Errno::EINVAL)?;
    // A blocked reader holds only a weak reference, so a closed device leaves the fabric.
    let try_take = || {
        let Some(open) = context.upgrade() else { return Ok(None) };
        let queues = open.queues().map_err(errno)?;
        Ok(take(&open, &queues))
    };
    into.copy_from_slice(await_event(wait, try_take)?.as_bytes());
    Ok(into.len())
}

pub struct AsyncEvents(Weak<Context>, Arc<EventQueue<AsyncEvent>>);

impl AsyncEvents {
    pub fn open(context: &Arc<Context>) -> Result<RawFd> {
        let descriptor = context.nic.events().as_fd().try_clone_to_owned()?;
        Ok(nodes::install(descriptor, Arc::new(Self::of(context))))
    }

    pub fn of(context: &Arc<Context>) -> Self {
        Self(Arc::downgrade(context), context.nic.events().clone())
    }

    pub fn are_of(&self, context: &Arc<Context>) -> bool {
        self.0.as_ptr() == Arc::as_ptr(context)
    }
}

impl Node for AsyncEvents {
    fn read(&self, _: BorrowedFd<'_>, into: &mut [u8]) -> nix::Result<usize> {
        read_record(
            &self.0,
            || self.1.wait(),
            into,
            |context, queues| {
                let event = context.nic.events().pop()?;
                let element = match event.subject() {
                    Some(subject) => queues.get(&subject).map(|it| it.count(&it.async_events))?,
                    // The number of the port, for an event that has one.
                    None => (event != AsyncEvent::DeviceFatal).into(),
                };
                Some(AsyncEventRecord {
                    element,
                    event_type: codes::event_type(event),
                    _reserved: 0,
                })
            },
        )
    }
}

/// A completion channel.
pub struct Channel {
    context: Weak<Context>,
    events: Arc<EventQueue<CqId>>,
}

impl Channel {
    /// The queue behind a descriptor, which must be one of this context's channels.
    pub fn find(descriptor: RawFd, context: &Arc<Context>) -> Result<Arc<EventQueue<CqId>>> {
        let is_ours = |channel: &Arc<Self>| channel.context.as_ptr() == Arc::as_ptr(context);
        let channel = nodes::find_as(descriptor).filter(is_ours);
        Ok(channel.ok_or(Errno::EBADF)?.events.clone())
    }
}

impl Node for Channel {
    fn read(&self, _: BorrowedFd<'_>, into: &mut [u8]) -> nix::Result<usize> {
        if self.events.is_empty() {
            ThreadWaiter::poll_existing();
        }
        read_record(
            &self.context,
            || self.events.wait(),
            into,
            |context, queues| {
                let cq = self.events.pop()?;
                ThreadWaiter::serving(&context.nic, context.nic.engines_of(cq), false);
                queues.get(&cq.into()).map(|cq| cq.count(&cq.completion_events))
            },
        )
    }
}

impl Context {
    pub fn create_channel(self: &Arc<Self>, command: &mut Command<'_>) -> Result {
        let events = self.nic.open_channel(EventQueue::new()?)?;
        let descriptor = events.as_fd().try_clone_to_owned()?;
        let channel = Channel { context: Arc::downgrade(self), events };
        command.reply(nodes::install(descriptor, Arc::new(channel)), ())
    }
}
