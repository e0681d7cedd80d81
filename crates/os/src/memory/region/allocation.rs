//! Private memory that the safe API allocates for regions and buffers.

use super::Registered;
use memmap2::{Advice, MmapOptions, MmapRaw};
use std::alloc::{self, Layout};
use std::io;
use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

const CACHE_LINE: usize = 64;
/// Smaller allocations come from the heap, so that they do not take a page each.
const MAP_FROM: usize = 64 << 10;
/// The kernel cannot merge a `MADV_HUGEPAGE` mapping with its plain neighbours, so each one may
/// count twice against `vm.max_map_count`. At most this many live allocations use the advice.
const MOST_ADVISED: usize = 4096;

static ADVISED: AtomicUsize = AtomicUsize::new(0);

/// Zeroed, cache-line-aligned memory that has not been registered yet.
pub struct Allocation {
    base: NonNull<u8>,
    len: usize,
    mapping: Option<MmapRaw>,
    is_advised: bool,
}

// SAFETY: an allocation owns its bytes, and gives access only by being consumed.
unsafe impl Send for Allocation {}
// SAFETY: as above.
unsafe impl Sync for Allocation {}

impl Allocation {
    /// Allocates `len` bytes.
    pub fn new(len: usize) -> io::Result<Self> {
        if len < MAP_FROM {
            // SAFETY: the layout's size is not zero.
            let base = NonNull::new(unsafe { alloc::alloc_zeroed(heap_layout(len)) });
            let base = base.ok_or(nix::Error::ENOMEM)?;
            return Ok(Self { base, len, mapping: None, is_advised: false });
        }
        let mapping = MmapRaw::from(MmapOptions::new().len(len).map_anon()?);
        let one_more = |count| (count < MOST_ADVISED).then_some(count + 1);
        let is_advised = ADVISED.fetch_update(Relaxed, Relaxed, one_more).is_ok();
        if is_advised {
            // Only a hint: a kernel without huge pages refuses it.
            let _ = mapping.advise(Advice::HugePage);
        }
        let base = NonNull::new(mapping.as_mut_ptr()).expect("a mapping is not null");
        Ok(Self { base, len, mapping: Some(mapping), is_advised })
    }

    /// Converts the allocation to memory that is only accessed by copying.
    pub fn into_registered(self) -> Registered {
        // SAFETY: the allocation keeps its bytes valid.
        unsafe { Registered::owned(self.base.as_ptr(), self.len, Arc::new(self)) }
    }

    /// Allocates `count` pieces of `len` bytes, each on its own cache lines. Also returns the whole
    /// range, for registration.
    ///
    /// # Safety
    /// A piece's bytes must not be accessed through the returned [`Registered`], or any clone of it,
    /// while a slice borrowed from that [`Piece`] is alive.
    pub unsafe fn pieces(count: usize, len: usize) -> io::Result<(Registered, Vec<Piece>)> {
        let stride = len.checked_next_multiple_of(CACHE_LINE).ok_or(nix::Error::ENOMEM)?;
        let whole = Self::new(stride.checked_mul(count).ok_or(nix::Error::ENOMEM)?)?;
        let first = whole.base.as_ptr();
        let whole = whole.into_registered();
        let mut pieces = Vec::new();
        pieces.try_reserve_exact(count).map_err(|_| nix::Error::ENOMEM)?;
        pieces.extend((0..count).map(|index| Piece {
            base: first.wrapping_add(index * stride),
            len,
            _whole: whole.clone(),
        }));
        Ok((whole, pieces))
    }
}

fn heap_layout(len: usize) -> Layout {
    Layout::from_size_align(len.max(1), CACHE_LINE).expect("the size is small")
}

impl Drop for Allocation {
    fn drop(&mut self) {
        if self.is_advised {
            ADVISED.fetch_sub(1, Relaxed);
        }
        if self.mapping.is_none() {
            // SAFETY: `new` allocated it with this layout.
            unsafe { alloc::dealloc(self.base.as_ptr(), heap_layout(self.len)) };
        }
    }
}

/// Exclusive ownership of part of an [`Allocation`].
pub struct Piece {
    base: *mut u8,
    len: usize,
    _whole: Registered,
}

// SAFETY: a piece owns its bytes as a `Box<[u8]>` does.
unsafe impl Send for Piece {}
// SAFETY: as above.
unsafe impl Sync for Piece {}

impl Piece {
    /// The address of the first byte.
    pub fn address(&self) -> usize {
        self.base.addr()
    }

    /// The piece's bytes.
    #[inline]
    pub fn bytes(&self) -> &[u8] {
        // SAFETY: pieces do not overlap, and the caller of `Allocation::pieces` keeps the device
        // away from a borrowed piece.
        unsafe { std::slice::from_raw_parts(self.base, self.len) }
    }

    /// The piece's bytes, for writing.
    #[inline]
    pub fn bytes_mut(&mut self) -> &mut [u8] {
        // SAFETY: as in `bytes`.
        unsafe { std::slice::from_raw_parts_mut(self.base, self.len) }
    }
}
