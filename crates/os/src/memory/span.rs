//! The copy primitive for memory that other threads or processes may be changing.

use super::guarded::{self, Atomic, Fault};
use crate::process::valgrind;
use std::marker::PhantomData;
use std::sync::atomic::{AtomicU8, AtomicU64};

/// Bytes that are valid for `'a`, but that a program or a peer may change at any time. They
/// are only ever copied, never borrowed.
#[derive(Clone, Copy, Debug)]
pub struct Span<'a> {
    base: *mut u8,
    len: usize,
    valid: PhantomData<&'a [AtomicU8]>,
}

impl<'a> From<&'a mut [u8]> for Span<'a> {
    #[inline]
    fn from(bytes: &'a mut [u8]) -> Self {
        Self { base: bytes.as_mut_ptr(), len: bytes.len(), valid: PhantomData }
    }
}

impl<'a> Span<'a> {
    /// The most bytes that [`Self::split_tail`] puts in the tail.
    pub const MAX_TAIL: usize = 15;

    /// # Safety
    /// The bytes must stay valid for `'a`, with no Rust reference to those that are copied.
    #[inline]
    pub(super) unsafe fn from_raw(base: *mut u8, len: usize) -> Self {
        Self { base, len, valid: PhantomData }
    }

    /// How many bytes there are.
    #[inline]
    pub fn len(self) -> usize {
        self.len
    }

    /// Whether the length is zero.
    #[inline]
    pub fn is_empty(self) -> bool {
        self.len == 0
    }

    /// The address of the first byte.
    #[inline]
    pub fn address(self) -> usize {
        self.base.addr()
    }

    /// `len` bytes from `at`, if they are all within this span.
    #[inline]
    pub fn get(self, at: usize, len: usize) -> Option<Self> {
        (at <= self.len && len <= self.len - at).then(|| Self {
            base: self.base.wrapping_add(at),
            len,
            ..self
        })
    }

    /// The first `len` bytes, or all if there are fewer, and the rest.
    #[inline]
    pub fn split(self, len: usize) -> (Self, Self) {
        let len = len.min(self.len);
        let rest = Self { base: self.base.wrapping_add(len), len: self.len - len, ..self };
        (Self { len, ..self }, rest)
    }

    /// Splits before the last complete aligned word.
    #[inline]
    pub fn split_tail(self) -> (Self, Self) {
        self.split(self.len.saturating_sub(8 + (self.address() + self.len) % 8))
    }

    /// Splits before the last store that [`Self::copy_ordered_from`] would make.
    #[inline]
    pub fn split_last_store(self) -> (Self, Self) {
        let alignment = 1 << ((self.address() + self.len) | 8).trailing_zeros();
        let width = self.len.checked_ilog2().map_or(0, |bits| alignment.min(1 << bits));
        self.split(self.len - width)
    }

    /// Copies from a span of the same length, in no particular order. Fails if the program has
    /// unmapped or protected either one.
    #[inline(always)]
    pub fn try_copy_from(self, source: Span<'_>) -> Result<(), Fault> {
        assert!(self.len == source.len);
        // SAFETY: both spans are valid for that length, or fault.
        unsafe { guarded::copy(self.base, source.base, self.len) }
    }

    /// As [`Self::try_copy_from`], for our own mappings. Panics on a fault.
    #[inline]
    pub fn copy_from(self, source: Span<'_>) {
        self.try_copy_from(source).expect("our own memory is mapped");
    }

    #[inline]
    fn reading(bytes: &[u8]) -> Span<'_> {
        Span { base: bytes.as_ptr().cast_mut(), len: bytes.len(), valid: PhantomData }
    }

    /// As [`Self::copy_from`], from a slice.
    #[inline]
    pub fn copy_from_slice(self, source: &[u8]) {
        self.copy_from(Self::reading(source));
    }

    /// Stores a word in a span of 8 bytes, which need not be aligned.
    #[inline]
    pub fn store_word(self, value: u64) -> Result<(), Fault> {
        self.try_copy_from(Self::reading(&value.to_ne_bytes()))
    }

    /// Copies the end of an RDMA WRITE: first the body, then the last aligned word in one store,
    /// then any trailing bytes in order. Programs poll those last bytes to detect arrival.
    #[inline(always)]
    pub fn copy_ordered_from(self, source: Span<'_>) -> Result<(), Fault> {
        assert!(self.len == source.len);
        let (body, mut tail) = self.split_tail();
        let (source_body, mut source) = source.split(body.len);
        if !body.is_empty() {
            body.try_copy_from(source_body)?;
        }
        while !tail.is_empty() {
            let width = 1 << tail.len.ilog2().min(tail.address().trailing_zeros());
            // SAFETY: both have `width` bytes left, and the destination is aligned to it.
            unsafe { guarded::move_one(tail.base, source.base, width) }?;
            (tail, source) = (tail.split(width).1, source.split(width).1);
        }
        Ok(())
    }

    /// Applies an atomic and returns the old value, or `None` unless the span is one aligned word.
    #[inline]
    pub fn apply(self, operation: Atomic) -> Option<Result<u64, Fault>> {
        // SAFETY: it is aligned, and valid or faults.
        (self.len == 8 && self.address().is_multiple_of(8))
            .then(|| unsafe { guarded::atomic(self.base.cast(), operation) })
    }

    /// Tells valgrind that these bytes, the device's copy of a program's data, are initialised.
    ///
    /// A program may send padding. valgrind does not see a peer overwrite these bytes later, so it
    /// would report whatever arrives in their place as uninitialised too.
    #[inline]
    pub fn mark_defined(self) {
        valgrind::mark_defined(self.address(), self.len);
    }

    /// The span as an atomic, if it is one aligned word.
    #[inline]
    pub fn word(self) -> Option<&'a AtomicU64> {
        (self.len == 8 && self.address().is_multiple_of(8))
            // SAFETY: it is valid for `'a` and aligned.
            .then(|| unsafe { AtomicU64::from_ptr(self.base.cast()) })
    }
}
