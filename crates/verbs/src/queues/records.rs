//! The records of a work queue's outstanding requests.
//!
//! A slot's [`Kind`] says who owns the rest of it: the posting thread while it is free, and otherwise
//! whoever holds the lock of the CQ that the request completes on.

use super::wiped::WipedOnFork;
use bnxt_re_backend::Result;
use bnxt_re_driver::CompletionOpcode;
use std::marker::PhantomData;
use std::mem::MaybeUninit;
use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::AtomicU8;
use std::sync::atomic::Ordering::{Acquire, Release};

/// What a slot holds. A send's kind is the opcode of its completion.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Kind(u8);

impl Kind {
    /// A receive on an RC QP's own queue.
    pub const CONNECTED_RECEIVE: Self = Self(0x80);
    /// A receive on a UD QP's own queue.
    pub const DATAGRAM_RECEIVE: Self = Self(0x81);
    /// A receive on an SRQ.
    pub const SHARED_RECEIVE: Self = Self(0x82);
    const FREE: Self = Self(0xff);

    #[inline(always)]
    pub fn of(opcode: CompletionOpcode) -> Self {
        Self(opcode as u8)
    }

    /// The opcode of a send that moves data.
    #[inline(always)]
    pub fn transfer(self) -> Option<CompletionOpcode> {
        Some(match self.0 {
            0 => CompletionOpcode::Send,
            1 => CompletionOpcode::Write,
            2 => CompletionOpcode::Read,
            3 => CompletionOpcode::CompareSwap,
            4 => CompletionOpcode::FetchAdd,
            _ => return None,
        })
    }

    #[inline]
    pub fn opcode(self) -> CompletionOpcode {
        let local = [CompletionOpcode::Bind, CompletionOpcode::LocalInvalidate];
        let local = local.into_iter().find(|&opcode| Self::of(opcode) == self);
        self.transfer().or(local).unwrap_or(CompletionOpcode::Receive)
    }
}

/// Whether a fast path may fill a slot. It is the kind that the slot must have, so one comparison
/// tests both the queue's state and its room.
#[derive(Clone, Copy)]
pub struct Permit(Kind);

impl Permit {
    pub const fn given(is_allowed: bool) -> Self {
        const NO_SUCH_KIND: Kind = Kind(0xfe);
        Self(if is_allowed { Kind::FREE } else { NO_SUCH_KIND })
    }
}

/// What is remembered of a request.
pub struct Record<T> {
    pub id: u64,
    pub token: T,
    /// A send's length, or a bind's serial number.
    pub detail: u32,
}

#[repr(C)]
struct RawSlot<T> {
    kind: AtomicU8,
    detail: u32,
    id: u64,
    token: MaybeUninit<T>,
    next: Slot<T>,
    /// The ring's first slot, whose `oldest` is the one that counts.
    first: Slot<T>,
    /// In a send queue, the slot of the next request to complete.
    oldest: Slot<T>,
}

/// A slot's address. Using it is `unsafe`, since its ring must still exist.
pub struct Slot<T>(NonNull<RawSlot<T>>);

impl<T> Clone for Slot<T> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<T> Copy for Slot<T> {}

impl<T> Slot<T> {
    #[inline(always)]
    pub fn wr_id(self) -> u64 {
        self.0.as_ptr().expose_provenance() as u64
    }

    /// # Safety
    /// The `wr_id` must be a slot's.
    #[inline(always)]
    pub unsafe fn from_wr_id(wr_id: u64) -> Self {
        let address = std::ptr::with_exposed_provenance_mut(wr_id as usize);
        // SAFETY: as the caller promises.
        Self(unsafe { NonNull::new_unchecked(address) })
    }

    /// # Safety
    /// The ring must exist.
    #[inline(always)]
    pub unsafe fn kind(self) -> Kind {
        // SAFETY: as the caller promises. Acquiring pairs with the other owner's last store.
        Kind(unsafe { &(*self.0.as_ptr()).kind }.load(Acquire))
    }

    /// Whether it is its send queue's oldest.
    ///
    /// # Safety
    /// The ring must exist, and the caller must hold its CQ's lock.
    #[inline(always)]
    pub unsafe fn is_oldest(self) -> bool {
        // SAFETY: as the caller promises.
        unsafe { (*(*self.0.as_ptr()).first.0.as_ptr()).oldest.0 == self.0 }
    }

    /// Takes the record, and frees the slot.
    ///
    /// # Safety
    /// The slot must be full and the caller's, and the device must have finished with the request.
    #[inline(always)]
    pub unsafe fn take(self) -> Record<T> {
        let raw = self.0.as_ptr();
        // SAFETY: as the caller promises. The slot is then free, so the token moves once.
        unsafe {
            let token = (*raw).token.assume_init_read();
            let record = Record { id: (*raw).id, token, detail: (*raw).detail };
            (*raw).kind.store(Kind::FREE.0, Release);
            record
        }
    }

    /// As [`Self::take`], for a send queue's oldest.
    ///
    /// # Safety
    /// As for [`Self::take`].
    #[inline(always)]
    pub unsafe fn take_oldest(self) -> Record<T> {
        let raw = self.0.as_ptr();
        // SAFETY: as the caller promises.
        unsafe {
            (*(*raw).first.0.as_ptr()).oldest = (*raw).next;
            self.take()
        }
    }
}

/// A ring of slots. Dropping it leaks the tokens that it holds.
pub struct Ring<T> {
    memory: WipedOnFork,
    len: usize,
    tokens: PhantomData<T>,
}

// SAFETY: a ring moves tokens between threads, and lends none.
unsafe impl<T: Send> Sync for Ring<T> {}

impl<T> Ring<T> {
    fn slot(&self, index: usize) -> Slot<T> {
        // SAFETY: callers pass an index below `len`, or 0, and the memory has room for that.
        Slot(unsafe { self.memory.start().add(index) })
    }

    /// The full slot that has this `wr_id`, if the ring has one.
    pub fn find(&self, wr_id: u64) -> Option<Slot<T>> {
        let offset = wr_id.wrapping_sub(self.slot(0).wr_id()) as usize;
        let index = Some(offset / size_of::<RawSlot<T>>()).filter(|&index| index < self.len)?;
        // SAFETY: the slot is this ring's.
        Some(self.slot(index))
            .filter(|it| it.wr_id() == wr_id && unsafe { it.kind() } != Kind::FREE)
    }

    /// A send queue's oldest request, if it has any.
    ///
    /// # Safety
    /// The caller must hold the CQ's lock.
    pub unsafe fn oldest(&self) -> Option<Slot<T>> {
        // SAFETY: as the caller promises. A ring with no slots has never set the field.
        (self.len != 0).then(|| unsafe { (*self.slot(0).0.as_ptr()).oldest }).filter(
            // SAFETY: the slot is this ring's.
            |slot| unsafe { slot.kind() } != Kind::FREE,
        )
    }
}

/// The posting end of a ring.
pub struct Producer<T> {
    /// The next slot to fill.
    current: Slot<T>,
    ring: Arc<Ring<T>>,
}

// SAFETY: `current` points into the ring, which moves tokens between threads.
unsafe impl<T: Send> Send for Producer<T> {}

impl<T> Producer<T> {
    /// A ring for `len` requests.
    pub fn new(len: u32) -> Result<Self> {
        let len = len as usize;
        // A ring for no requests has one slot, which is never free.
        let memory = WipedOnFork::new(len.max(1) * size_of::<RawSlot<T>>())?;
        let ring = Ring { memory, len, tokens: PhantomData };
        let first = ring.slot(0);
        for index in 0..len {
            let (kind, next) = (Kind::FREE.0.into(), ring.slot((index + 1) % len));
            let token = MaybeUninit::uninit();
            let raw = RawSlot { kind, detail: 0, id: 0, token, next, first, oldest: first };
            // SAFETY: the slot is in the mapping, which nothing else uses yet.
            unsafe { ring.slot(index).0.write(raw) };
        }
        Ok(Self { current: first, ring: Arc::new(ring) })
    }

    pub fn ring(&self) -> &Arc<Ring<T>> {
        &self.ring
    }

    /// The next slot, if it is free. In a `fork` child it never is.
    #[inline(always)]
    pub fn vacancy(&mut self) -> Option<Vacancy<'_, T>> {
        self.vacancy_with(Permit::given(true))
    }

    #[inline(always)]
    pub fn vacancy_with(&mut self, Permit(wanted): Permit) -> Option<Vacancy<'_, T>> {
        let slot = self.current;
        // SAFETY: this end keeps the ring alive.
        (unsafe { slot.kind() } == wanted).then_some(Vacancy { slot, cursor: &mut self.current })
    }

    /// Each slot once, from the next to fill. The full ones come in posting order.
    fn slots(&self) -> impl Iterator<Item = Slot<T>> {
        let start = (self.current.wr_id() - self.ring.slot(0).wr_id()) as usize;
        let (start, len) = (start / size_of::<RawSlot<T>>(), self.ring.len);
        (start..len).chain(0..start).map(|index| self.ring.slot(index))
    }

    /// The slots of the outstanding requests, oldest first.
    pub fn full_slots(&self) -> impl Iterator<Item = Slot<T>> {
        self.slots().filter_map(|slot| self.ring.find(slot.wr_id()))
    }

    /// The number of requests that the ring holds.
    pub fn capacity(&self) -> usize {
        self.ring.len
    }

    /// Moves on to a free slot, if there is one. An SRQ's receives complete in any order.
    pub fn skip_full_slots(&mut self) {
        let free = self.slots().find(|slot| self.ring.find(slot.wr_id()).is_none());
        self.current = free.unwrap_or(self.current);
    }

    /// Takes back a request that the provider has refused. With several, start from the newest.
    ///
    /// # Safety
    /// The slot must be the last that this end has filled, and the device must not have its request.
    pub unsafe fn retract(&mut self, slot: Slot<T>) -> (Kind, Record<T>) {
        self.current = slot;
        // SAFETY: as the caller promises, so no completion leads to the slot.
        unsafe { (slot.kind(), slot.take()) }
    }
}

/// A free slot.
pub struct Vacancy<'a, T> {
    slot: Slot<T>,
    cursor: &'a mut Slot<T>,
}

impl<T> Vacancy<'_, T> {
    #[inline(always)]
    pub fn fill(self, kind: Kind, id: u64, token: T, detail: Option<u32>) -> Slot<T> {
        let (slot, raw) = (self.slot, self.slot.0.as_ptr());
        // SAFETY: the slot is free, so it is the producer's until its kind is stored.
        unsafe {
            (*raw).id = id;
            (*raw).token.write(token);
            if let Some(detail) = detail {
                (*raw).detail = detail;
            }
            *self.cursor = (*raw).next;
            (*raw).kind.store(kind.0, Release);
        }
        slot
    }
}
