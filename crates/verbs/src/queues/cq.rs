//! Completion queues: polling, arming and waiting.

use super::channel::Channel;
use super::lock::{FlagLock, Guard};
use super::reader::Reader;
use super::retire::Success;
use crate::Context;
use crate::abi::{Function, objects as raw};
use crate::library::{created, pinning, status};
use bnxt_re_backend::{CqId, Error, OsContext, Result, check_cq_size, sleep_until_readable};
use bnxt_re_driver::{Polled, Token};
use bnxt_re_os::sync::spin::spin;
use nix::errno::Errno;
use std::convert::identity;
use std::ffi::c_int;
use std::hint::cold_path;
use std::mem::replace;
use std::os::fd::BorrowedFd;
use std::ptr::{NonNull, without_provenance_mut};
use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicU32, AtomicUsize};
use std::time::{Duration, Instant};

/// A completion queue. Any thread may poll it.
pub struct Cq<T: Token> {
    /// The lock's flag says that the reader has a backlog.
    reader: FlagLock<Reader<T>>,
    handle: Handle,
    id: CqId,
    capacity: AtomicU32,
    sleepers: AtomicUsize,
    pub(super) channel: Channel,
}

struct Handle {
    raw: NonNull<raw::Cq>,
    context: Arc<Context>,
}

// SAFETY: libibverbs' calls are thread-safe.
unsafe impl Send for Handle {}
// SAFETY: as above.
unsafe impl Sync for Handle {}

impl Drop for Handle {
    fn drop(&mut self) {
        if !self.context.is_inherited() {
            // SAFETY: it is destroyed once, and each QP on it holds a reference.
            unsafe { (self.context.library().ibv_destroy_cq)(self.raw.as_ptr()) };
        }
    }
}

impl<T: Token> Cq<T> {
    /// Creates a CQ that holds `capacity` completions.
    pub fn create(context: &Arc<Context>, capacity: u32) -> Result<Self> {
        context.check_owner()?;
        check_cq_size(capacity, context.limits().max_cqe)?;
        let (channel, id) = (Channel::new(context)?, CqId(Context::next_id()));
        let (create, tag) =
            (context.library().ibv_create_cq, without_provenance_mut(id.0 as usize));
        // SAFETY: the context is open, and the channel is dropped after the CQ.
        let raw =
            created(|| unsafe { create(context.raw(), capacity as _, tag, channel.raw(), 0) });
        let raw = pinning(raw, format_args!("create a CQ for {capacity} completions"))?;
        let handle = Handle { raw, context: context.clone() };
        // SAFETY: the reader is used only through this value, and `Qp::create` enters each QP.
        let reader = FlagLock::new(unsafe { Reader::new(raw, context.operations().poll_cq) })?;
        Ok(Self { reader, handle, id, capacity: capacity.into(), sleepers: 0.into(), channel })
    }

    /// Its number, which is this crate's own.
    pub fn id(&self) -> CqId {
        self.id
    }

    /// How many completions it was made or resized for.
    pub fn capacity(&self) -> u32 {
        self.capacity.load(Relaxed)
    }

    pub(super) fn raw(&self) -> *mut raw::Cq {
        self.handle.raw.as_ptr()
    }

    pub(super) fn context(&self) -> &Arc<Context> {
        &self.handle.context
    }

    fn poll_one(&self) -> Result<Option<Polled<T>>> {
        self.poll_one_into(identity)
    }

    /// Takes the next completion, and converts it.
    #[inline(always)]
    pub fn poll_one_into<R>(&self, convert: impl Fn(Polled<T>) -> R) -> Result<Option<R>> {
        let mut fetched = None;
        if let Some(mut reader) = self.reader.try_unflagged() {
            let code = reader.fetch(1);
            // SAFETY: it has just been fetched. The slow path gets it only if neither call has retired it.
            let success = if code > 0 { unsafe { Success::of(reader.first()) } } else { None };
            if let Some(success) = success {
                // Separate returns let the program's own tests of the completion fold away.
                if let Some(polled) = success.retire_send() {
                    drop(reader);
                    return Ok(Some(convert(polled)));
                }
                if let Some(polled) = success.retire_receive() {
                    drop(reader);
                    return Ok(Some(convert(polled)));
                }
            } else if code == 0 {
                return Ok(None);
            }
            fetched = Some((reader, code));
        }
        cold_path();
        // A return value would force the fast path's result into memory as well.
        let mut outcome = Ok(None);
        self.poll_slow(fetched, &mut outcome);
        Ok(replace(&mut outcome, Ok(None))?.map(convert))
    }

    #[inline(never)]
    fn poll_slow(
        &self,
        fetched: Option<(Guard<'_, Reader<T>>, c_int)>,
        outcome: &mut Result<Option<Polled<T>>>,
    ) {
        let mut sink = |found| *outcome = Ok(Some(found));
        // SAFETY: the fast path has left it alone.
        let delivered =
            fetched.map(|(mut reader, code)| unsafe { reader.deliver(code, &mut sink) });
        let delivered = match delivered {
            None | Some(Ok(0)) => self.poll_cq(1, sink),
            Some(delivered) => delivered,
        };
        if let Err(error) = delivered {
            *outcome = Err(error);
        }
    }

    /// Passes up to `max` completions to `sink`, and returns their number. `sink` must not use this CQ.
    #[inline(always)]
    pub fn poll_cq(&self, max: usize, sink: impl FnMut(Polled<T>)) -> Result<usize> {
        self.with_reader(
            #[inline(always)]
            |reader| reader.poll(max, sink),
        )?
    }

    /// Runs `act` with no poll under way. It fails in a `fork` child.
    #[inline(always)]
    pub(super) fn with_reader<R>(&self, act: impl FnOnce(&mut Reader<T>) -> R) -> Result<R> {
        let mut reader = self.reader.try_unflagged().map_or_else(|| self.reader.lock(), Ok)?;
        reader.is_flagged = true;
        let outcome = act(&mut reader);
        reader.is_flagged = reader.has_backlog();
        Ok(outcome)
    }

    /// The most completions that the device's queue can hold. The caller holds the lock, which keeps
    /// a resize away.
    pub(super) fn entries(&self, _: &Reader<T>) -> usize {
        // SAFETY: the CQ exists.
        unsafe { (*self.raw()).cqe as usize }
    }

    /// Changes the capacity, keeping every unread completion.
    pub fn resize(&self, capacity: u32) -> Result<()> {
        let context = self.context();
        check_cq_size(capacity, context.limits().max_cqe)?;
        self.with_reader(|reader| {
            reader.move_to_backlog(self.entries(reader));
            let unread = reader.backlog_len();
            if unread > capacity as usize {
                return Err(Error::Invalid(format!(
                    "the CQ holds {unread} completions, so it cannot shrink to {capacity}"
                )));
            }
            // SAFETY: the CQ exists.
            match status(unsafe { (context.library().ibv_resize_cq)(self.raw(), capacity as _) }) {
                Err(Errno::EOPNOTSUPP | Errno::ENOSYS) => Err(Error::Unsupported("resizing a CQ")),
                // Broadcom's provider says this if the ring that it has is of the right size.
                Err(Errno::ENOMEM) if self.entries(reader) >= capacity as usize => Ok(()),
                outcome => pinning(outcome, format_args!("resize a CQ to {capacity} completions")),
            }?;
            self.capacity.store(capacity, Relaxed);
            Ok(())
        })?
    }

    /// The descriptor that [`Self::arm`] makes readable.
    pub fn descriptor(&self) -> Result<BorrowedFd<'_>> {
        self.channel.descriptor()
    }

    /// Clears the descriptor, and makes it readable at the next completion, or at once if one is unread.
    /// A completion does not say whether it was solicited, so any unread one counts.
    pub fn arm(&self, solicited_only: bool) -> Result<()> {
        self.request_event(solicited_only)?;
        if self.with_reader(|reader| reader.has_unread())? {
            self.channel.signal();
        }
        Ok(())
    }

    fn request_event(&self, solicited_only: bool) -> Result<()> {
        type Notify = unsafe extern "C" fn(*mut raw::Cq, c_int) -> c_int;
        self.descriptor()?;
        // Providers count events and read the consumer's index with no lock of their own.
        let code = self.with_reader(|_| {
            self.channel.clear();
            let notify = self.context().operations().req_notify_cq;
            // SAFETY: every provider has this function, and the CQ exists.
            unsafe {
                std::mem::transmute::<Function, Notify>(notify)(self.raw(), solicited_only.into())
            }
        })?;
        status(code).in_order_to("arm a CQ")
    }

    /// Takes the next completion, polling within the thread's spin budget and then sleeping.
    pub fn wait(&self, timeout: Duration) -> Result<Polled<T>> {
        let deadline = Instant::now().checked_add(timeout);
        if let Some(outcome) = spin(deadline, |_| self.poll_one().transpose()) {
            return outcome;
        }
        let sleep = || loop {
            let has_expired = deadline.is_some_and(|deadline| Instant::now() >= deadline);
            self.request_event(false)?;
            match self.poll_one()? {
                None if !has_expired => sleep_until_readable(self.descriptor()?, deadline)?,
                outcome => return outcome.ok_or(Error::TimedOut(timeout)),
            }
            if let Some(polled) = self.poll_one()? {
                return Ok(polled);
            }
        };
        self.sleepers.fetch_add(1, SeqCst);
        let outcome = sleep();
        // This thread may have taken a wake-up that was meant for several.
        if self.sleepers.fetch_sub(1, SeqCst) > 1 && !self.context().is_inherited() {
            self.channel.signal();
        }
        outcome
    }
}
