//! The library's allocator: the program's `malloc`, and a small static reserve for when that fails.
//!
//! Rust aborts when an allocation fails, where a C program expects `ENOMEM`. A call that creates an
//! object checks for free memory, and the reserve serves its allocations until that check fails the
//! call. The reserve also serves a memory hook that runs inside `malloc`, and so must not re-enter
//! it.

#![allow(unsafe_code)]

use super::leak_check::{forget, retain};
use bnxt_re_os::pinning::must_avoid_heap;
use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::UnsafeCell;
use std::ptr::null_mut;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicPtr};

/// A pool of fixed-size blocks. It takes no lock, so a `fork` child can use it.
#[repr(C, align(256))]
struct Blocks<const BYTES: usize, const COUNT: usize> {
    blocks: UnsafeCell<[[u8; BYTES]; COUNT]>,
    taken: [AtomicBool; COUNT],
}

// SAFETY: a block is touched only by whoever set its flag.
unsafe impl<const BYTES: usize, const COUNT: usize> Sync for Blocks<BYTES, COUNT> {}

impl<const BYTES: usize, const COUNT: usize> Blocks<BYTES, COUNT> {
    const fn new() -> Self {
        assert!(BYTES.is_multiple_of(align_of::<Self>()));
        Self { blocks: UnsafeCell::new([[0; _]; _]), taken: [const { AtomicBool::new(false) }; _] }
    }

    fn take(&self, layout: Layout) -> Option<*mut u8> {
        (layout.size() <= BYTES && layout.align() <= align_of::<Self>()).then_some(())?;
        let index = self.taken.iter().position(|taken| !taken.swap(true, Acquire))?;
        Some(self.blocks.get().cast::<u8>().wrapping_add(index * BYTES))
    }

    /// The flag of the block at this address, if there is one.
    #[inline]
    fn flag(&self, block: *mut u8) -> Option<&AtomicBool> {
        self.taken.get(block.addr().wrapping_sub(self.blocks.get().addr()) / BYTES)
    }
}

static SMALL: Blocks<256, 2048> = Blocks::new();
static LARGE: Blocks<16384, 32> = Blocks::new();

#[cold]
fn from_reserve(layout: Layout) -> *mut u8 {
    SMALL.take(layout).or_else(|| LARGE.take(layout)).unwrap_or_default()
}

/// A block from `system`, or from the reserve if the heap must not be entered or is full.
#[inline]
fn allocate(layout: Layout, system: impl FnOnce() -> *mut u8) -> *mut u8 {
    let usable = |block: *mut u8| Some(block).filter(|block| !block.is_null());
    let reserved = must_avoid_heap().then(|| from_reserve(layout)).and_then(usable);
    reserved.or_else(|| usable(retain(system()))).unwrap_or_else(|| from_reserve(layout))
}

#[inline]
fn reserve_flag(block: *mut u8) -> Option<&'static AtomicBool> {
    SMALL.flag(block).or_else(|| LARGE.flag(block))
}

/// A list of `malloc` blocks whose `free` was deferred. Each holds the address of the next.
static DEFERRED: AtomicPtr<u8> = AtomicPtr::new(null_mut());

/// Frees a `malloc` block, or defers that if this thread is inside the allocator.
///
/// # Safety
/// As for `free`, whose blocks all have room for a pointer.
unsafe fn free(block: *mut u8) {
    // SAFETY: the caller's promise, which holds for the blocks of the list too.
    unsafe {
        if must_avoid_heap() {
            let _ = DEFERRED.fetch_update(Release, Relaxed, |next| {
                block.cast::<*mut u8>().write_unaligned(next);
                Some(block)
            });
            return;
        }
        nix::libc::free(block.cast());
        let is_any_left = !DEFERRED.load(Relaxed).is_null();
        let mut next = if is_any_left { DEFERRED.swap(null_mut(), Acquire) } else { null_mut() };
        while !next.is_null() {
            let after = next.cast::<*mut u8>().read_unaligned();
            nix::libc::free(std::mem::replace(&mut next, after).cast());
        }
    }
}

struct WithReserve;

#[global_allocator]
static ALLOCATOR: WithReserve = WithReserve;

// SAFETY: each block is the system's, or one of the reserve that fits its layout and is given to
// one caller at a time. Its address tells which.
unsafe impl GlobalAlloc for WithReserve {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the caller's promise.
        allocate(layout, || unsafe { System.alloc(layout) })
    }

    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the caller's promise.
        let block = allocate(layout, || unsafe { System.alloc_zeroed(layout) });
        if reserve_flag(block).is_some() {
            // SAFETY: a block of the reserve has that many bytes.
            unsafe { block.write_bytes(0, layout.size()) };
        }
        block
    }

    unsafe fn dealloc(&self, block: *mut u8, _: Layout) {
        match reserve_flag(block) {
            Some(taken) => taken.store(false, Release),
            // SAFETY: the block is not in the reserve, so it came from `malloc`.
            None => unsafe { free(forget(block)) },
        }
    }

    unsafe fn realloc(&self, block: *mut u8, layout: Layout, size: usize) -> *mut u8 {
        // SAFETY: the caller's promises. The system is given only its own blocks, and keeps one as
        // it was when it fails.
        unsafe {
            if reserve_flag(block).is_none() && !must_avoid_heap() {
                let resized = retain(System.realloc(forget(block), layout, size));
                if !resized.is_null() {
                    return resized;
                }
            }
            let moved = self.alloc(Layout::from_size_align_unchecked(size, layout.align()));
            if !moved.is_null() {
                moved.copy_from_nonoverlapping(block, size.min(layout.size()));
                self.dealloc(block, layout);
            }
            moved
        }
    }
}
