//! Ordinary memory that the library allocates for its safe API.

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
/// The kernel cannot merge a mapping that asks for huge pages with neighbours that do not, so each
/// may take two of `vm.max_map_count`. Only this many at a time ask.
const MOST_ADVISED: usize = 4096;

static ADVISED: AtomicUsize = AtomicUsize::new(0);

/// Zeroed bytes that nothing refers to yet.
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

    /// Gives up the bytes to be reached by copy alone.
    pub fn into_registered(self) -> Registered {
        // SAFETY: the allocation keeps its bytes valid.
        unsafe { Registered::owned(self.base.as_ptr(), self.len, Arc::new(self)) }
    }

    /// Allocates `count` pieces of `len` bytes, each on its own cache lines, and the range to
    /// register for them. The device must touch a piece only while nobody can borrow it.
    pub fn pieces(count: usize, len: usize) -> io::Result<(Registered, Vec<Piece>)> {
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

/// The one handle to part of an allocation.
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
    pub fn address(&self) -> usize {
        self.base.addr()
    }

    #[inline]
    pub fn bytes(&self) -> &[u8] {
        // SAFETY: pieces do not overlap. The device reaches one only through a posted request,
        // since its registration is closed to peers, and posting moves the piece out of reach.
        unsafe { std::slice::from_raw_parts(self.base, self.len) }
    }

    #[inline]
    pub fn bytes_mut(&mut self) -> &mut [u8] {
        // SAFETY: as in `bytes`.
        unsafe { std::slice::from_raw_parts_mut(self.base, self.len) }
    }
}
