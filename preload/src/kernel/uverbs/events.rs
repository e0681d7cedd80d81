//! The descriptors from which libibverbs reads events. Each is a copy of its queue's own, so it
//! can be polled.

use super::abi::AsyncEventRecord;
use super::command::{Command, Outcome, memory};
use super::context::{Context, Known, Queues};
use crate::device::codes;
use crate::kernel::nodes::{self, Node};
use crate::runtime::system_call::await_event;
use bnxt_re::{AsyncEvent, CqId};
use bnxt_re_backend::EventQueue;
use bnxt_re_diag::Checker;
use bnxt_re_emulator::{Nic, Object};
use bnxt_re_os::{Registered, Span};
use nix::errno::Errno;
use std::any::Any;
use std::os::fd::{AsFd, BorrowedFd, RawFd};
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::sync::{Arc, Weak};
use zerocopy::{Immutable, IntoBytes};

/// How many of one kind of a queue's events the program has read.
#[derive(Default)]
pub struct EventsRead(Arc<AtomicU32>);

impl EventsRead {
    fn add_one(&self) {
        self.0.fetch_add(1, Relaxed);
    }

    pub fn get(&self) -> u32 {
        self.0.load(Relaxed)
    }

    /// Lets the checker compare it with the acknowledgements, which no kernel hears of:
    /// libibverbs counts them in its own struct, whose address is the queue's handle.
    pub fn show(&self, nic: &Nic, object: Object, user_handle: u64, offset: usize) {
        let (Some(checker), read) = (Checker::of(nic), self.0.clone()) else { return };
        checker.count_events(object, move || {
            let (mut word, read) = ([0; 4], read.load(Relaxed));
            let counter = memory(user_handle.wrapping_add(offset as u64), 4).ok();
            let copy =
                |counter: Registered| Span::from(&mut word[..]).try_copy_from(counter.span()).ok();
            counter.and_then(copy).map_or(0, |()| read.saturating_sub(u32::from_ne_bytes(word)))
        });
    }
}

/// Reads one record, waiting for it unless the program has set `O_NONBLOCK`.
fn read_record<T: IntoBytes + Immutable>(
    context: &Weak<Context>,
    descriptor: BorrowedFd<'_>,
    into: &mut [u8],
    take: impl Fn(&Context, &mut Queues) -> Option<T>,
) -> Result<usize, Errno> {
    let into = into.get_mut(..size_of::<T>()).ok_or(Errno::EINVAL)?;
    // A sleeper must not keep a closed device on the fabric.
    let try_take = || {
        let Some(open) = context.upgrade() else { return Ok(None) };
        let mut queues = open.queues().map_err(|failure| failure.errno())?;
        Ok(take(&open, &mut queues))
    };
    into.copy_from_slice(await_event(descriptor, try_take)?.as_bytes());
    Ok(into.len())
}

pub struct AsyncEvents(Weak<Context>);

impl AsyncEvents {
    pub fn open(context: &Arc<Context>) -> Outcome<RawFd> {
        let descriptor = context.nic.events().as_fd().try_clone_to_owned()?;
        Ok(nodes::install(descriptor, Arc::new(Self::of(context))))
    }

    pub fn of(context: &Arc<Context>) -> Self {
        Self(Arc::downgrade(context))
    }

    pub fn are_of(&self, context: &Arc<Context>) -> bool {
        self.0.as_ptr() == Arc::as_ptr(context)
    }
}

impl Node for AsyncEvents {
    fn read(&self, descriptor: BorrowedFd<'_>, into: &mut [u8]) -> Result<usize, Errno> {
        fn count<T>(known: &mut Known<T>) -> u64 {
            known.async_events_read.add_one();
            known.user_handle
        }
        read_record(&self.0, descriptor, into, |context, queues| {
            let event = context.nic.events().pop()?;
            let element = match event {
                AsyncEvent::CqError(cq) => count(queues.cqs.get_mut(&cq)?),
                AsyncEvent::SrqLimitReached(srq) => count(queues.srqs.get_mut(&srq)?),
                AsyncEvent::PortDown | AsyncEvent::PortActive => 1,
                AsyncEvent::DeviceFatal => 0,
                _ => count(queues.qps.get_mut(&event.qp()?)?),
            };
            Some(AsyncEventRecord { element, event_type: codes::event_type(event), _reserved: 0 })
        })
    }
}

/// A completion channel.
pub struct Channel {
    context: Weak<Context>,
    events: Arc<EventQueue<CqId>>,
}

impl Channel {
    /// The queue behind a descriptor, which must be one of this context's channels.
    pub fn find(descriptor: RawFd, context: &Arc<Context>) -> Outcome<Arc<EventQueue<CqId>>> {
        let node: Arc<dyn Any + Send + Sync> = nodes::find(descriptor).ok_or(Errno::EBADF)?;
        let channel = node
            .downcast_ref::<Self>()
            .filter(|channel| channel.context.as_ptr() == Arc::as_ptr(context));
        Ok(channel.ok_or(Errno::EBADF)?.events.clone())
    }
}

impl Node for Channel {
    fn read(&self, descriptor: BorrowedFd<'_>, into: &mut [u8]) -> Result<usize, Errno> {
        read_record(&self.context, descriptor, into, |_, queues| {
            let known = queues.cqs.get_mut(&self.events.pop()?)?;
            known.details.completion_events_read.add_one();
            Some(known.user_handle)
        })
    }
}

impl Context {
    pub fn create_channel(self: &Arc<Self>, command: &mut Command<'_>) -> Outcome {
        let events = self.nic.open_channel(EventQueue::new()?)?;
        let descriptor = events.as_fd().try_clone_to_owned()?;
        let channel = Channel { context: Arc::downgrade(self), events };
        command.reply(nodes::install(descriptor, Arc::new(channel)), ())
    }
}
