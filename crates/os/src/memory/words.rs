//! Rings, as arrays of words that another party reads and writes at any time.

use super::span::Span;
use crate::sync::AtomicU64;
use memmap2::{MmapOptions, MmapRaw};
use std::any::Any;
use std::fs::File;
use std::io;
use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

/// A handle to shared words. Clones refer to the same ones, and keep them mapped.
#[derive(Clone)]
pub struct Words {
    base: NonNull<AtomicU64>,
    len: usize,
    _mapping: Option<Arc<dyn Any + Send + Sync>>,
}

// SAFETY: the words are atomics, and live as long as any handle.
unsafe impl Send for Words {}
// SAFETY: as above.
unsafe impl Sync for Words {}

impl Words {
    /// Maps `len` zeroed words, private to this process and committed when touched.
    #[cfg(not(loom))]
    pub fn private(len: usize) -> io::Result<Self> {
        Ok(Self::over(MmapOptions::new().len(8 * len).map_anon()?.into()))
    }

    /// Allocates `len` zeroed words that loom tracks.
    #[cfg(loom)]
    pub fn private(len: usize) -> io::Result<Self> {
        let words: Arc<Vec<_>> = Arc::new((0..len).map(|_| AtomicU64::new(0)).collect());
        Ok(Self { base: NonNull::from(&words[..]).cast(), len, _mapping: Some(words) })
    }

    /// Maps `len` words of a file, from byte `offset`. An access past the file's end raises SIGBUS.
    ///
    /// # Panics
    /// If `offset` is not a multiple of 8.
    pub fn in_file(file: &File, offset: u64, len: usize) -> io::Result<Self> {
        assert!(offset.is_multiple_of(8));
        let mapping = MmapOptions::new().offset(offset).len(8 * len).map_raw(file)?;
        // This only saves page faults, and older kernels refuse it.
        let _ = mapping.advise(memmap2::Advice::PopulateWrite);
        Ok(Self::over(mapping))
    }

    /// Maps the whole of a memfd, unless its sender could shrink it.
    pub fn in_sealed_file(file: &File) -> io::Result<Self> {
        super::sealed::map_sealed(file).map(Self::over)
    }

    /// The mapping must be writable and aligned.
    fn over(mapping: MmapRaw) -> Self {
        let base = NonNull::new(mapping.as_mut_ptr()).expect("a mapping is not null").cast();
        Self { base, len: mapping.len() / 8, _mapping: Some(Arc::new(mapping)) }
    }

    /// Wraps a ring that another driver allocated.
    ///
    /// # Safety
    /// `len` aligned words at `base` must stay readable and writable until the queue that is
    /// made on them has been destroyed, and the handle and its clones dropped.
    pub unsafe fn foreign(base: NonNull<u64>, len: usize) -> Self {
        Self { base: base.cast(), len, _mapping: None }
    }

    /// A handle to `len` of the words, from `at`.
    #[must_use]
    pub fn part(&self, at: usize, len: usize) -> Self {
        Self { base: NonNull::from(&self.all()[at..][..len]).cast(), len, ..self.clone() }
    }
}

impl std::ops::Deref for Words {
    type Target = Ring;

    #[inline]
    fn deref(&self) -> &Ring {
        let words = std::ptr::slice_from_raw_parts(self.base.as_ptr(), self.len);
        // SAFETY: each constructor ensures that the words outlive the handle, and `Ring` is
        // transparent.
        unsafe { &*(words as *const Ring) }
    }
}

/// [`Words`] of a constant length, so that constant and masked indices need no bounds check.
#[derive(Clone, Debug)]
pub struct WordArray<const N: usize>(Words);

impl<const N: usize> WordArray<N> {
    /// The same words, if there are exactly `N`.
    pub fn new(words: Words) -> Option<Self> {
        (words.len == N).then_some(Self(words))
    }
}

impl<const N: usize> std::ops::Deref for WordArray<N> {
    type Target = Ring;

    #[inline]
    fn deref(&self) -> &Ring {
        // SAFETY: `new` checked it.
        unsafe { std::hint::assert_unchecked(self.0.len == N) };
        &self.0
    }
}

/// The words behind a [`Words`]. They are atomics, so this promises nothing of their values.
#[repr(transparent)]
pub struct Ring([AtomicU64]);

impl Ring {
    /// Every word.
    #[inline]
    pub fn all(&self) -> &[AtomicU64] {
        &self.0
    }

    /// The index `step` words after `at`, wrapping to zero at the end of the ring.
    #[inline]
    pub fn after(&self, at: usize, step: usize) -> usize {
        if at + step < self.0.len() { at + step } else { 0 }
    }

    /// `N` words from `at`.
    #[inline]
    pub fn group<const N: usize>(&self, at: usize) -> &[AtomicU64; N] {
        self.all()[at..at + N].try_into().expect("the range has N words")
    }

    /// `len` words from `at`, unless they pass the end.
    #[inline]
    pub fn get(&self, at: usize, len: usize) -> Option<&Self> {
        // SAFETY: `Ring` is transparent.
        self.0
            .get(at..at + len)
            .map(|words| unsafe { &*(std::ptr::from_ref(words) as *const Self) })
    }

    /// Copies out `N` words, with relaxed loads. The caller must first acquire whatever published
    /// them.
    #[inline]
    pub fn load<const N: usize>(&self, at: usize) -> [u64; N] {
        let group = self.group::<N>(at);
        std::array::from_fn(|index| group[index].load(Relaxed))
    }

    /// Copies in `N` words, with relaxed stores. The caller publishes them afterwards.
    #[inline]
    pub fn store<const N: usize>(&self, at: usize, values: [u64; N]) {
        let group = self.group::<N>(at);
        for index in 0..N {
            group[index].store(values[index], Relaxed);
        }
    }

    /// The words as bytes, for copying payloads.
    #[inline]
    pub fn bytes(&self) -> Span<'_> {
        // SAFETY: the words are readable and writable while `self` is borrowed.
        unsafe { Span::from_raw(self.0.as_ptr().cast_mut().cast(), size_of_val(&self.0)) }
    }

    /// Prefetches the cache line of word `at` for writing. Any index is harmless.
    #[inline]
    pub fn prefetch_for_write(&self, at: usize) {
        let _address = self.0.as_ptr().wrapping_add(at);
        #[cfg(all(target_arch = "x86_64", not(miri)))]
        // SAFETY: a prefetch accesses nothing and cannot fault.
        unsafe {
            std::arch::asm!("prefetchw [{}]", in(reg) _address,
                options(nostack, readonly, preserves_flags));
        }
    }

    /// Prefetches the cache line of word `at` for reading. Any index is harmless.
    #[inline]
    pub fn prefetch(&self, at: usize) {
        let _address = self.0.as_ptr().wrapping_add(at);
        #[cfg(all(target_arch = "x86_64", not(miri)))]
        // SAFETY: a prefetch accesses nothing and cannot fault.
        unsafe {
            use std::arch::x86_64::{_MM_HINT_T0, _mm_prefetch};
            _mm_prefetch::<_MM_HINT_T0>(_address.cast());
        }
    }
}

impl std::fmt::Debug for Words {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{} words at {:p}", self.len, self.base)
    }
}
