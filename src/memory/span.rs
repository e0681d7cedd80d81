//! The one primitive that copies in and out of memory that others may be using.

use nix::libc;
use std::marker::PhantomData;
use std::sync::atomic::Ordering::{Relaxed, Release};
use std::sync::atomic::{AtomicU8, AtomicU16, AtomicU32, AtomicU64};

/// Bytes that are valid for `'a`, but that a program or a peer may change at any time. They
/// are only ever copied, never borrowed.
#[derive(Clone, Copy, Debug)]
pub struct Span<'a> {
    base: *mut u8,
    len: usize,
    valid: PhantomData<&'a [AtomicU8]>,
}

impl<'a> From<&'a mut [u8]> for Span<'a> {
    #[inline(always)]
    fn from(bytes: &'a mut [u8]) -> Self {
        Self { base: bytes.as_mut_ptr(), len: bytes.len(), valid: PhantomData }
    }
}

impl<'a> Span<'a> {
    /// The most bytes that [`Self::split_tail`] puts in the tail.
    pub const MAX_TAIL: usize = 15;

    /// # Safety
    /// The bytes must stay valid for `'a`, with no Rust reference to those that are copied.
    #[inline(always)]
    pub(super) unsafe fn from_raw(base: *mut u8, len: usize) -> Self {
        Self { base, len, valid: PhantomData }
    }

    /// How many bytes there are.
    #[inline(always)]
    pub fn len(self) -> usize {
        self.len
    }

    /// Whether there are none.
    #[inline(always)]
    pub fn is_empty(self) -> bool {
        self.len == 0
    }

    /// Where the bytes are.
    #[inline(always)]
    pub fn address(self) -> usize {
        self.base.addr()
    }

    /// `len` bytes from `at`, if they are all within this span.
    #[inline(always)]
    pub fn get(self, at: usize, len: usize) -> Option<Self> {
        (at <= self.len && len <= self.len - at).then(|| Self {
            base: self.base.wrapping_add(at),
            len,
            ..self
        })
    }

    /// The first `len` bytes, or all if there are fewer, and the rest.
    #[inline(always)]
    pub fn split(self, len: usize) -> (Self, Self) {
        let len = len.min(self.len);
        let rest = Self { base: self.base.wrapping_add(len), len: self.len - len, ..self };
        (Self { len, ..self }, rest)
    }

    /// Splits before the last aligned word that is whole.
    #[inline(always)]
    pub fn split_tail(self) -> (Self, Self) {
        self.split(self.len.saturating_sub(8 + (self.address() + self.len) % 8))
    }

    /// Copies from a span of the same length, in no particular order.
    #[inline(always)]
    pub fn copy_from(self, source: Span<'_>) {
        assert!(self.len == source.len);
        // SAFETY: both spans are valid for that length.
        unsafe { copy(self.base, source.base, self.len) }
    }

    /// Copies from a slice of the same length.
    #[inline(always)]
    pub fn copy_from_slice(self, source: &[u8]) {
        assert!(self.len == source.len());
        // SAFETY: both are valid for that length.
        unsafe { copy(self.base, source.as_ptr(), self.len) }
    }

    /// Stores a word in a span of 8 bytes, which need not be aligned.
    #[inline(always)]
    pub fn store_word(self, value: u64) {
        self.copy_from_slice(zerocopy::IntoBytes::as_bytes(&value));
    }

    /// Copies as an RDMA WRITE ends: the last aligned word lands whole and after all before
    /// it, and then any bytes past it, in order. Programs spin on those.
    #[inline(always)]
    pub fn land_from(self, source: Span<'_>) {
        assert!(self.len == source.len);
        let (body, mut tail) = self.split_tail();
        let (source_body, mut source) = source.split(body.len);
        if !body.is_empty() {
            body.copy_from(source_body);
        }
        while !tail.is_empty() {
            let width = 1 << tail.len.ilog2().min(tail.address().trailing_zeros());
            // SAFETY: both have `width` bytes left, and the destination is aligned to it.
            unsafe { land(tail.base, source.base, width) };
            (tail, source) = (tail.split(width).1, source.split(width).1);
        }
    }

    /// The span as an atomic, if it is one aligned word.
    #[inline(always)]
    pub fn word(self) -> Option<&'a AtomicU64> {
        (self.len == 8 && self.address().is_multiple_of(8))
            // SAFETY: it is valid for `'a` and aligned.
            .then(|| unsafe { AtomicU64::from_ptr(self.base.cast()) })
    }
}

/// # Safety
/// Both must be valid for `len` bytes.
#[inline(always)]
unsafe fn copy(to: *mut u8, from: *const u8, len: usize) {
    type Move =
        unsafe extern "C" fn(*mut libc::c_void, *const libc::c_void, usize) -> *mut libc::c_void;
    static MOVE: Move = libc::memmove;

    if len == 8 && (to.addr() | from.addr()).is_multiple_of(8) {
        // SAFETY: both are valid and aligned. A relaxed load does not write.
        unsafe {
            let value = AtomicU64::from_ptr(from.cast_mut().cast()).load(Relaxed);
            AtomicU64::from_ptr(to.cast()).store(value, Relaxed);
        }
    } else {
        // SAFETY: both are valid. The volatile read hides which function this is, so the
        // compiler cannot assume, as it does of its own copies, that nobody races with it.
        unsafe { std::ptr::read_volatile(&raw const MOVE)(to.cast(), from.cast(), len) };
    }
}

/// One store of 1, 2, 4 or 8 bytes, ordered after all earlier ones.
///
/// # Safety
/// Both must be valid for `width` bytes, and `to` aligned to it.
#[inline(always)]
unsafe fn land(to: *mut u8, from: *const u8, width: usize) {
    // SAFETY: as the caller promises. Byte arrays need no alignment.
    unsafe {
        match width {
            8 => {
                let mut value = 0u64;
                copy((&raw mut value).cast(), from, 8);
                AtomicU64::from_ptr(to.cast()).store(value, Release);
            }
            4 => AtomicU32::from_ptr(to.cast())
                .store(u32::from_ne_bytes(from.cast::<[u8; 4]>().read_volatile()), Release),
            2 => AtomicU16::from_ptr(to.cast())
                .store(u16::from_ne_bytes(from.cast::<[u8; 2]>().read_volatile()), Release),
            _ => AtomicU8::from_ptr(to).store(from.read_volatile(), Release),
        }
    }
}
