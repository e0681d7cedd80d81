//! The value by which a CQE names its QP, and the table that it is looked up in.

use super::Token;
use super::retire::Attached;
use bnxt_re_backend::Side;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

const PLACE_BITS: u32 = 20;
/// A place at either end of the word takes one instruction to extract.
const RECEIVE_SHIFT: u32 = u64::BITS - PLACE_BITS;

/// A QP's places in the tables of its two CQs, and a serial number. Unlike a pointer, any
/// value can be looked up safely. It is never zero.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Handle(pub u64);

impl Handle {
    /// What a table entry holds while it has no QP. No place matches it.
    pub const VACANT: Self = Self(u64::MAX);

    pub fn new(send_place: usize, receive_place: usize) -> Self {
        static SERIAL: AtomicU64 = AtomicU64::new(0);
        let serial = SERIAL.fetch_add(1, Relaxed) << 1 | 1;
        let serial = (serial << PLACE_BITS) % (1 << RECEIVE_SHIFT);
        Self(send_place as u64 | serial | (receive_place as u64) << RECEIVE_SHIFT)
    }

    #[inline(always)]
    pub fn place(self, side: Side) -> usize {
        (self.0 >> (RECEIVE_SHIFT * side as u32)) as usize & ((1 << PLACE_BITS) - 1)
    }
}

/// The QPs that complete on one CQ.
#[derive(Default)]
pub struct Table<T: Token> {
    entries: Vec<Attached<T>>,
    free: Vec<usize>,
}

impl<T: Token> Table<T> {
    /// Takes a vacant place.
    pub fn reserve(&mut self) -> usize {
        self.free.pop().unwrap_or_else(|| {
            self.entries.push(Attached::vacant());
            self.entries.len() - 1
        })
    }

    pub fn at(&mut self, place: usize) -> &mut Attached<T> {
        &mut self.entries[place]
    }

    pub fn vacate(&mut self, place: usize) -> Attached<T> {
        self.free.push(place);
        std::mem::replace(self.at(place), Attached::vacant())
    }

    #[inline(always)]
    pub fn find(&mut self, handle: Handle, side: Side) -> Option<&mut Attached<T>> {
        self.entries.get_mut(handle.place(side)).filter(|attached| attached.handle == handle)
    }

    pub fn find_either(&mut self, handle: Handle) -> Option<&mut Attached<T>> {
        let side = if self.find(handle, Side::Send).is_some() { Side::Send } else { Side::Receive };
        self.find(handle, side)
    }
}
