//! Put, get, accumulate and the atomics.

use super::{Fetch, Window};
use crate::comm::rma::origin::Queued;
use crate::comm::rma::{Element, Fetched, Integer, Op, Operation, RmaOpcode, WindowAccess};
use crate::comm::transport::{FetchId, RmaChunk};
use crate::comm::{Error, Kinds, Pool, Result, ranges};
use bnxt_re_os::prefer_huge_pages;
use std::marker::PhantomData;
use std::sync::Arc;
use zerocopy::IntoBytes;

impl<T: Element> Window<T> {
    /// Stores `values` in a rank's elements from `index` on.
    ///
    /// The values are copied at once. They are in place when the epoch ends, or after a flush.
    /// Until then, no other operation may touch those elements.
    #[inline]
    pub fn put(&self, rank: usize, index: usize, values: &[T]) -> Result<()> {
        let (offset, bytes) = (self.offset_of(rank, index, values.len())?, values.as_bytes());
        if bytes.len() > self.largest_coalesced {
            return self.put_large(rank, offset, bytes);
        }
        let header = Operation::of(RmaOpcode::Update, Op::Replace, offset, bytes.len());
        self.stage(rank, header, None, bytes)
    }

    /// Combines `values` with a rank's elements from `index` on.
    ///
    /// Accumulates and atomics may overlap: each element's update is atomic, and one thread's
    /// take effect in the order that it made them.
    #[inline]
    pub fn accumulate(&self, rank: usize, index: usize, values: &[T], op: Op) -> Result<()> {
        Self::check_op(op)?;
        let (offset, bytes) = (self.offset_of(rank, index, values.len())?, values.as_bytes());
        if bytes.len() > self.largest_coalesced {
            return self.update_in_parts(rank, offset, bytes, op);
        }
        self.stage(rank, Operation::of(RmaOpcode::Update, op, offset, bytes.len()), None, bytes)
    }

    /// Fetches `count` of a rank's elements from `index` on.
    pub fn get(&self, rank: usize, index: usize, count: usize) -> Result<Fetch<Vec<T>>> {
        let (offset, length) = (self.offset_of(rank, index, count)?, count * size_of::<T>());
        let mut values = Vec::new();
        let no_room = |_| Error::Invalid(format!("there is no memory for a get of {length} bytes"));
        values.try_reserve_exact(count).map_err(no_room)?;
        prefer_huge_pages(&values);
        self.fetch(rank, Kinds::READ, length, values, |id| {
            let pool = if length > self.largest_coalesced { self.direct_to(rank)? } else { None };
            let Some(pool) = pool else { return self.get_in_parts(rank, offset, length, id) };
            for range in ranges(length, self.job.limits().max_bytes) {
                let at = self.parts[rank].at.at(offset + range.start);
                let buffer = pool.take(range.len())?;
                let chunk = RmaChunk::Get { fetch: id, offset: range.start };
                self.queue(rank, Queued::Rdma { buffer, at, chunk })?;
            }
            Ok(())
        })
    }

    /// As [`Self::accumulate`] on one element, and fetches what it was before.
    pub fn fetch_and_op(&self, rank: usize, index: usize, value: T, op: Op) -> Result<Fetch<T>> {
        Self::check_op(op)?;
        self.atomic(RmaOpcode::FetchAndOp, rank, index, &[value], op)
    }

    /// Stores `new` in a rank's element if that equals `expected`, and fetches what it was.
    pub fn compare_and_swap(
        &self,
        rank: usize,
        index: usize,
        expected: T,
        new: T,
    ) -> Result<Fetch<T>>
    where
        T: Integer,
    {
        self.atomic(RmaOpcode::CompareAndSwap, rank, index, &[expected, new], Op::Replace)
    }

    #[inline]
    fn check_op(op: Op) -> Result<()> {
        if op.is_bitwise() && !T::HAS_BITS {
            let reason = format!("{op:?} needs integers, and this window holds {}", T::NAME);
            return Err(Error::Invalid(reason));
        }
        Ok(())
    }

    /// The offset in bytes of elements that exist and that an epoch covers.
    #[inline]
    fn offset_of(&self, rank: usize, index: usize, count: usize) -> Result<usize> {
        let is_within = |&accessible: &usize| index < accessible && count <= accessible - index;
        if !self.accessible.get(rank).is_some_and(is_within) {
            self.check_access(rank, index, count)?;
        }
        Ok(index * size_of::<T>())
    }

    #[cold]
    fn check_access(&self, rank: usize, index: usize, count: usize) -> Result<()> {
        self.check_bounds(rank, index, count)?;
        self.check_covered(rank)
    }

    #[inline(always)]
    fn stage(
        &self,
        rank: usize,
        header: Operation,
        tag: Option<u64>,
        operands: &[u8],
    ) -> Result<()> {
        while !self.staging.write(rank, header, tag, operands) {
            self.renew(rank, header.words())?;
        }
        Ok(())
    }

    /// Sends the full fragment, and starts another.
    #[cold]
    fn renew(&self, rank: usize, words: usize) -> Result<()> {
        self.when_room(rank, |mut window| window.renew(rank, words))
    }

    /// Runs `act` once a target's queue has room, unless the target has failed.
    fn when_room(&self, rank: usize, act: impl FnOnce(WindowAccess<'_>)) -> Result<()> {
        let (shared, mut act) = (self.job.shared(), Some(act));
        shared.wait(|engine| {
            let access = engine.access(self.context)?;
            let outbound = &access.state.outbound[rank];
            if let Err(error) = outbound.check().and_then(|()| access.network.open(rank)) {
                return Some(Err(error));
            }
            act.take_if(|_| outbound.has_room())?(access);
            shared.drive(engine);
            Some(Ok(()))
        })
    }

    fn queue(&self, rank: usize, item: Queued) -> Result<()> {
        self.when_room(rank, |mut window| {
            window.seal(rank);
            window.push(rank, item);
        })
    }

    /// The buffer pool for RDMA to a rank, if its window is on the device that it uses for this
    /// rank. Windows are registered only on device 0.
    fn direct_to(&self, rank: usize) -> Result<Option<Arc<Pool>>> {
        self.job.shared().wait(|engine| match engine.network.open(rank) {
            Ok(to) => Some(Ok((to.stream.handshake.peer_device? == 0).then(|| to.pool.clone()))),
            Err(error) => Some(Err(error)),
        })
    }

    #[inline(never)]
    fn put_large(&self, rank: usize, offset: usize, bytes: &[u8]) -> Result<()> {
        let is_worth_it = bytes.len() > self.job.limits().eager_bytes;
        let Some(pool) = (if is_worth_it { self.direct_to(rank)? } else { None }) else {
            return self.update_in_parts(rank, offset, bytes, Op::Replace);
        };
        ranges(bytes.len(), self.job.limits().max_bytes).try_for_each(|range| {
            let at = self.parts[rank].at.at(offset + range.start);
            let chunk = RmaChunk::Put { is_last: range.end == bytes.len() };
            let buffer = pool.copy(&bytes[range])?;
            self.queue(rank, Queued::Rdma { buffer, at, chunk })
        })
    }

    #[inline(never)]
    fn update_in_parts(&self, rank: usize, offset: usize, bytes: &[u8], op: Op) -> Result<()> {
        ranges(bytes.len(), self.largest_coalesced).try_for_each(|range| {
            let header = Operation::of(RmaOpcode::Update, op, offset + range.start, range.len());
            self.stage(rank, header.with_is_part(range.end < bytes.len()), None, &bytes[range])
        })
    }

    fn get_in_parts(&self, rank: usize, offset: usize, bytes: usize, id: FetchId) -> Result<()> {
        ranges(bytes, self.largest_coalesced).try_for_each(|range| {
            let header = Operation::of(RmaOpcode::Get, Op::Keep, offset + range.start, 8);
            let (tag, length) = (id.tag(range.start), (range.len() as u64).to_ne_bytes());
            self.stage(rank, header.with_is_part(range.end < bytes), Some(tag), &length)
        })
    }

    fn atomic(
        &self,
        opcode: RmaOpcode,
        rank: usize,
        index: usize,
        operands: &[T],
        op: Op,
    ) -> Result<Fetch<T>> {
        let (offset, operands) = (self.offset_of(rank, index, 1)?, operands.as_bytes());
        let header = Operation::of(opcode, op, offset, operands.len());
        self.fetch(rank, Kinds::WRITE, size_of::<T>(), T::default(), |id| {
            self.stage(rank, header, Some(id.tag(0)), operands)
        })
    }

    /// Starts a fetch of `length` bytes into `value`. `ask` sends the requests.
    fn fetch<V: Fetched>(
        &self,
        target: usize,
        kind: Kinds,
        length: usize,
        value: V,
        ask: impl FnOnce(FetchId) -> Result<()>,
    ) -> Result<Fetch<V>> {
        let (shared, window) = (self.job.shared(), self.context);
        let id =
            shared.lock().windows.fetches.begin(window, target, kind, Box::new(value), length)?;
        ask(id).inspect_err(|_| shared.lock().windows.fetches.cancel(id))?;
        Ok(Fetch { job: self.job.clone(), window, target, id: Some(id), gives: PhantomData })
    }
}
