//! Opening and closing a window, and this rank's own part of it.

use super::epochs::Epoch;
use crate::comm::job::collective::{CallCount, CollectiveKind};

use crate::comm::rma::{Element, Operation, Staging, WindowAccess, WindowState};
use crate::comm::transport::Context;
use crate::comm::{Error, Job, Result};
use crate::{Access, ProtectionDomain, Region, RemoteAddress};
use serde::{Deserialize, Serialize};
use std::fmt;
use std::marker::PhantomData;
use std::sync::Arc;
use zerocopy::IntoBytes;

/// An array of `T` on every rank of a job, which the others use without its program's help.
///
/// Operations take `&self`, so any number of threads can make them at once. Synchronisation takes
/// `&mut self`, so it cannot overlap one:
///
/// ```compile_fail,E0502
/// # let job = bnxt_re::comm::Job::join()?;
/// let mut window = job.allocate_window::<u64>(1)?;
/// window.fence()?;
/// std::thread::scope(|scope| {
///     scope.spawn(|| window.put(0, 0, &[1]));
///     window.fence()
/// })?;
/// # Ok::<(), bnxt_re::comm::Error>(())
/// ```
pub struct Window<T: Element> {
    pub(super) job: Job,
    pub(super) context: Context,
    pub(super) staging: Arc<Staging>,
    /// For each rank, its window's length while an epoch covers it, and otherwise zero.
    pub(super) accessible: Vec<usize>,
    pub(super) parts: Vec<Part>,
    pub(super) epoch: Epoch,
    /// The origins of `post`, until `wait`.
    pub(super) exposed_to: Option<Vec<usize>>,
    /// The most bytes of an operation that is coalesced whole.
    pub(super) largest_coalesced: usize,
    memory: Arc<Region>,
    calls: CallCount,
    is_freed: bool,
    holds: PhantomData<T>,
}

/// One rank's array.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Part {
    pub length: usize,
    pub at: RemoteAddress,
}

type Allocate = fn(&ProtectionDomain, usize, Access) -> crate::Result<Region>;

impl Job {
    /// Opens a window of `length` zeros, in a [shared region](ProtectionDomain::shared_region).
    /// Between emulated devices on one host, large puts and gets then take one copy less, and none
    /// of the target's time.
    ///
    /// It is collective, as [`Self::barrier`] is. Each rank chooses its own length.
    pub fn allocate_window<T: Element>(&self, length: usize) -> Result<Window<T>> {
        self.open_window(length, &[], ProtectionDomain::shared_region)
    }

    /// As [`Self::allocate_window`], in ordinary memory that starts as a copy of `values`.
    pub fn create_window<T: Element>(&self, values: &[T]) -> Result<Window<T>> {
        self.open_window(values.len(), values, ProtectionDomain::region)
    }

    fn open_window<T: Element>(
        &self,
        length: usize,
        values: &[T],
        allocate: Allocate,
    ) -> Result<Window<T>> {
        let (context, pool) = {
            let engine = &mut *self.shared().lock();
            engine.windows.opened = engine.windows.opened.wrapping_add(1);
            (Context::of_window(engine.windows.opened), engine.network.devices[0].pool.clone())
        };
        let bytes =
            length.checked_mul(size_of::<T>()).filter(|&bytes| bytes <= Operation::MAX_BYTES);
        let too_large =
            || Error::Invalid(format!("a window of {length} {} is 4 TiB or more", T::NAME));
        let rights = Access::REMOTE_READ | Access::REMOTE_WRITE;
        let memory = bytes
            .ok_or_else(too_large)
            .and_then(|bytes| Ok(pool.register(|pd| allocate(pd, bytes, rights))?));
        // The other ranks must be told of a failure, or they would wait for this one.
        let report = |error: Error| {
            self.gather(CollectiveKind::OpenWindow, Err(error.clone())).err().unwrap_or(error)
        };
        let memory = Arc::new(memory.map_err(report)?);
        memory.write(0, values.as_bytes());
        let (ranks, words) = (self.size(), self.limits().largest_eager_message() / 8);
        let staging = Staging::new(ranks, words);
        let staging = if pool.pd.device().is_emulated() { staging } else { staging.filling() };
        let state = WindowState::new::<T>(context, memory.clone(), ranks, staging);
        let staging = state.staging.clone();
        self.shared().lock().windows.open.insert(context, state);
        let own = Part { length, at: memory.remote() };
        let mut window = Window {
            job: self.clone(),
            context,
            staging,
            accessible: vec![0; ranks],
            parts: Vec::new(),
            epoch: Epoch::None,
            exposed_to: None,
            largest_coalesced: self.limits().largest_coalesced(),
            memory,
            calls: CallCount::default(),
            is_freed: false,
            holds: PhantomData,
        };
        let own = postcard::to_extend(&(T::NAME, own), Vec::new()).expect("a vector has room");
        for (rank, bytes) in
            self.gather(CollectiveKind::OpenWindow, Ok(Some(&own)))?.iter().enumerate()
        {
            let reason = match postcard::from_bytes::<(&str, Part)>(bytes) {
                Ok((name, part))
                    if name == T::NAME && part.length <= Operation::MAX_BYTES / size_of::<T>() =>
                {
                    window.parts.push(part);
                    continue;
                }
                Ok((name, _)) => format!("its window holds {name}, and this one {}", T::NAME),
                Err(error) => format!("its window's description is malformed: {error}"),
            };
            return Err(Error::Collective { rank, reason });
        }
        // Let any earlier release finish, or it could discard the window's first notices.
        self.shared().wait(|engine| (!engine.network.is_being_released()).then_some(Ok(())))?;
        Ok(window)
    }
}

impl<T: Element> Window<T> {
    /// The number of elements on this rank.
    pub fn len(&self) -> usize {
        self.memory.len() / size_of::<T>()
    }

    /// Whether this rank has none.
    pub fn is_empty(&self) -> bool {
        self.memory.is_empty()
    }

    /// The number of elements on a rank, if there is such a rank.
    pub fn len_of(&self, rank: usize) -> Option<usize> {
        self.parts.get(rank).map(|part| part.length)
    }

    /// Refuses elements that a rank does not have.
    pub(super) fn check_bounds(&self, rank: usize, index: usize, count: usize) -> Result<()> {
        self.job.check_rank(rank)?;
        let length = self.parts[rank].length;
        match index <= length && count <= length - index {
            true => Ok(()),
            false => Err(Error::OutOfBounds { rank, index, count, length }),
        }
    }

    /// Copies out this rank's own elements from `index` on. It sees the operations whose epochs
    /// have ended, and those that were flushed before a later message or barrier.
    pub fn read(&self, index: usize, into: &mut [T]) -> Result<()> {
        self.check_bounds(self.job.rank(), index, into.len())?;
        self.memory.read(index * size_of::<T>(), into.as_mut_bytes());
        Ok(())
    }

    /// Changes this rank's own elements from `index` on. No operation may be using them.
    pub fn write(&self, index: usize, values: &[T]) -> Result<()> {
        self.check_bounds(self.job.rank(), index, values.len())?;
        self.memory.write(index * size_of::<T>(), values.as_bytes());
        Ok(())
    }

    /// A copy of all of this rank's elements.
    pub fn to_vec(&self) -> Vec<T> {
        let mut values = vec![T::default(); self.len()];
        self.memory.read(0, values.as_mut_bytes());
        values
    }

    /// Ends this rank's epochs, waits until every rank has done so, and gives its elements. It
    /// is collective.
    ///
    /// Dropping a window is not collective: what the other ranks then ask of it fails. It flushes
    /// and unlocks, which waits for the locks that it has asked for, but it does not `complete`.
    pub fn free(mut self) -> Result<Vec<T>> {
        // After a collective call has failed, the origins that it would wait for may never start.
        let ended = self.job.check_collectives().and_then(|()| self.end_epochs());
        self.collective(CollectiveKind::FreeWindow, ended)?;
        self.is_freed = true;
        Ok(self.to_vec())
    }

    /// Runs a collective call on the window, contributing this rank's own outcome.
    pub(super) fn collective(&self, call: CollectiveKind, own: Result<()>) -> Result<()> {
        self.job.gather_as(self.calls.next(self.context), call, own.map(|()| None)).map(drop)
    }

    /// Makes progress until `check` gives a result.
    pub(super) fn wait_until<R>(
        &self,
        mut check: impl FnMut(WindowAccess<'_>) -> Option<Result<R>>,
    ) -> Result<R> {
        self.job.shared().wait(|engine| check(engine.access(self.context)?))
    }

    /// Runs `act` on the engine's side of the window, and then a progress pass to send what it
    /// queued.
    pub(super) fn with_engine<R>(&self, act: impl FnOnce(WindowAccess<'_>) -> R) -> R {
        let engine = &mut *self.job.shared().lock();
        let result = act(engine.access(self.context).expect("it is open while its handle lives"));
        self.job.shared().drive(engine);
        result
    }
}

impl<T: Element> Drop for Window<T> {
    fn drop(&mut self) {
        if !self.job.shared().exit.is_own() {
            return;
        }
        if !std::thread::panicking() {
            self.abandon_epochs();
        }
        let engine = &mut *self.job.shared().lock();
        engine.windows.remove(self.context, self.is_freed, &mut engine.network);
        self.job.shared().drive(engine);
    }
}

impl<T: Element> fmt::Debug for Window<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Window({} of {}, epoch {:?})", self.len(), T::NAME, self.epoch)
    }
}
