//! Put, get, accumulate and the atomics.

use super::handle::Inside;
use super::origin::Queued;
use super::result::Fetched;
use super::{Element, Fetch, FetchId, Integer, Op, Operation, Verb, Window};
use crate::comm::transport::{Pool, Purpose};
use crate::comm::{Error, Kinds, Result};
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
        self.stage(rank, Operation::of(Verb::Update, Op::Replace, offset, bytes.len()), None, bytes)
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
        self.stage(rank, Operation::of(Verb::Update, op, offset, bytes.len()), None, bytes)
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
            for (start, bytes) in pieces(length, self.job.limits().max_bytes) {
                let (buffer, at) = (pool.take(bytes)?, self.parts[rank].at.at(offset + start));
                let purpose = Purpose::Get { fetch: id, offset: start };
                self.queue(rank, Queued::Rdma { buffer, at, purpose })?;
            }
            Ok(())
        })
    }

    /// As [`Self::accumulate`] on one element, and fetches what it was before.
    pub fn fetch_and_op(&self, rank: usize, index: usize, value: T, op: Op) -> Result<Fetch<T>> {
        Self::check_op(op)?;
        self.atomic(Verb::FetchAndOp, rank, index, &[value], op)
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
        self.atomic(Verb::CompareAndSwap, rank, index, &[expected, new], Op::Replace)
    }

    #[inline(always)]
    fn check_op(op: Op) -> Result<()> {
        if op.is_bitwise() && !T::HAS_BITS {
            return Err(Error::Invalid(format!(
                "{op:?} needs integers, and this window holds {}",
                T::NAME
            )));
        }
        Ok(())
    }

    /// The offset in bytes of elements that exist and that an epoch covers.
    #[inline(always)]
    fn offset_of(&self, rank: usize, index: usize, count: usize) -> Result<usize> {
        if !self.reach.get(rank).is_some_and(|&reach| index < reach && count <= reach - index) {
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
        ticket: Option<u64>,
        operands: &[u8],
    ) -> Result<()> {
        while !self.staging.write(rank, header, ticket, operands) {
            self.renew(rank, header.words())?;
        }
        Ok(())
    }

    /// Sends the fragment that is full, and takes another.
    #[cold]
    fn renew(&self, rank: usize, words: usize) -> Result<()> {
        self.when_room(rank, |Inside { open, fetches, network }| {
            open.renew(rank, words, fetches, network)
        })
    }

    /// Acts once a target's queue has room, unless the target has failed.
    fn when_room(&self, rank: usize, act: impl FnOnce(Inside<'_>)) -> Result<()> {
        let (core, mut act) = (self.job.core(), Some(act));
        core.wait(|engine| {
            let inside = engine.inside(self.context)?;
            let outbound = &inside.open.outbound[rank];
            if let Err(error) = outbound.check().and_then(|()| inside.network.open(rank).map(drop))
            {
                return Some(Err(error));
            }
            act.take_if(|_| outbound.has_room())?(inside);
            core.drive(engine);
            Some(Ok(()))
        })
    }

    fn queue(&self, rank: usize, item: Queued) -> Result<()> {
        self.when_room(rank, |Inside { open, fetches, network }| {
            open.seal(rank, fetches, network);
            open.push(rank, item, fetches, network);
        })
    }

    /// The buffers for RDMA on a rank's part, if that is on the device which the rank uses for us.
    fn direct_to(&self, rank: usize) -> Result<Option<Arc<Pool>>> {
        self.job.core().wait(|engine| match engine.network.open(rank) {
            Ok(to) => Some(Ok((to.stream.handshake.peer_rail? == 0).then(|| to.pool.clone()))),
            Err(error) => Some(Err(error)),
        })
    }

    #[inline(never)]
    fn put_large(&self, rank: usize, offset: usize, bytes: &[u8]) -> Result<()> {
        let is_worth_it = bytes.len() > self.job.limits().eager_bytes;
        let Some(pool) = (if is_worth_it { self.direct_to(rank)? } else { None }) else {
            return self.update_in_parts(rank, offset, bytes, Op::Replace);
        };
        pieces(bytes.len(), self.job.limits().max_bytes).try_for_each(|(start, length)| {
            let (buffer, at) =
                (pool.copy(&bytes[start..][..length])?, self.parts[rank].at.at(offset + start));
            let purpose = Purpose::Put { is_last: start + length == bytes.len() };
            self.queue(rank, Queued::Rdma { buffer, at, purpose })
        })
    }

    #[inline(never)]
    fn update_in_parts(&self, rank: usize, offset: usize, bytes: &[u8], op: Op) -> Result<()> {
        pieces(bytes.len(), self.largest_coalesced).try_for_each(|(at, length)| {
            let header = Operation::of(Verb::Update, op, offset + at, length);
            self.stage(
                rank,
                header.with_is_part(at + length < bytes.len()),
                None,
                &bytes[at..][..length],
            )
        })
    }

    fn get_in_parts(&self, rank: usize, offset: usize, bytes: usize, id: FetchId) -> Result<()> {
        pieces(bytes, self.largest_coalesced).try_for_each(|(at, length)| {
            let header = Operation::of(Verb::Get, Op::Keep, offset + at, 8)
                .with_is_part(at + length < bytes);
            self.stage(rank, header, Some(id.ticket(at)), &(length as u64).to_ne_bytes())
        })
    }

    fn atomic(
        &self,
        verb: Verb,
        rank: usize,
        index: usize,
        operands: &[T],
        op: Op,
    ) -> Result<Fetch<T>> {
        let (offset, operands) = (self.offset_of(rank, index, 1)?, operands.as_bytes());
        self.fetch(rank, Kinds::WRITE, size_of::<T>(), T::default(), |id| {
            self.stage(
                rank,
                Operation::of(verb, op, offset, operands.len()),
                Some(id.ticket(0)),
                operands,
            )
        })
    }

    /// Has `ask` send for `length` bytes, which are to make up `value`.
    fn fetch<V: Fetched>(
        &self,
        target: usize,
        kind: Kinds,
        length: usize,
        value: V,
        ask: impl FnOnce(FetchId) -> Result<()>,
    ) -> Result<Fetch<V>> {
        let (core, window) = (self.job.core(), self.context);
        let id =
            core.lock().windows.fetches.begin(window, target, kind, Box::new(value), length)?;
        ask(id).inspect_err(|_| core.lock().windows.fetches.cancel(id))?;
        Ok(Fetch { job: self.job.clone(), window, target, id: Some(id), gives: PhantomData })
    }
}

/// The offset and length of each piece of at most `size` bytes. Nothing at all is one piece.
fn pieces(bytes: usize, size: usize) -> impl Iterator<Item = (usize, usize)> {
    (0..bytes.max(1)).step_by(size).map(move |at| (at, size.min(bytes - at)))
}
