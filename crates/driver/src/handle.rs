//! The QP handle that CQEs carry, and the table in which a CQ looks it up.

use super::Token;
use super::retire::QpEntry;
use bnxt_re_backend::Side;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

const INDEX_BITS: u32 = 20;
/// An index at either end of the word takes one instruction to extract.
const RECEIVE_SHIFT: u32 = u64::BITS - INDEX_BITS;

/// A QP's indices in the tables of its two CQs, and a serial number. Unlike a pointer, any
/// value can be looked up safely. It is never zero.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct QpHandle(pub u64);

impl QpHandle {
    /// The handle of a table entry that has no QP. It matches no lookup.
    pub const VACANT: Self = Self(u64::MAX);

    pub fn new(send_index: usize, receive_index: usize) -> Self {
        static SERIAL: AtomicU64 = AtomicU64::new(0);
        let serial = SERIAL.fetch_add(1, Relaxed) << 1 | 1;
        let serial = (serial << INDEX_BITS) % (1 << RECEIVE_SHIFT);
        Self(send_index as u64 | serial | (receive_index as u64) << RECEIVE_SHIFT)
    }

    #[inline]
    pub fn index(self, side: Side) -> usize {
        (self.0 >> (RECEIVE_SHIFT * side as u32)) as usize & ((1 << INDEX_BITS) - 1)
    }
}

/// The QPs that complete on one CQ.
#[derive(Default)]
pub struct QpTable<T: Token> {
    entries: Vec<QpEntry<T>>,
    free: Vec<usize>,
}

impl<T: Token> QpTable<T> {
    /// Reserves a vacant entry, and returns its index.
    pub fn reserve(&mut self) -> usize {
        self.free.pop().unwrap_or_else(|| {
            self.entries.push(QpEntry::vacant());
            self.entries.len() - 1
        })
    }

    pub fn at(&mut self, index: usize) -> &mut QpEntry<T> {
        &mut self.entries[index]
    }

    pub fn vacate(&mut self, index: usize) -> QpEntry<T> {
        self.free.push(index);
        std::mem::replace(self.at(index), QpEntry::vacant())
    }

    #[inline]
    pub fn find(&mut self, handle: QpHandle, side: Side) -> Option<&mut QpEntry<T>> {
        self.entries.get_mut(handle.index(side)).filter(|entry| entry.handle == handle)
    }

    pub fn find_either(&mut self, handle: QpHandle) -> Option<&mut QpEntry<T>> {
        let side = if self.find(handle, Side::Send).is_some() { Side::Send } else { Side::Receive };
        self.find(handle, side)
    }
}
