//! The library's heap: the program's, and a small reserve for when that is used up.
//!
//! Rust aborts when an allocation fails, where a C program expects `ENOMEM`. A call that makes an
//! object checks for room, and the reserve carries it as far as that check and back with the error.

#![allow(unsafe_code)]

use crate::leak_check::{forget, retain};
use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::UnsafeCell;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Release};

/// It takes no lock, so a `fork` child can use it. Its pages are committed when touched.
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

#[inline]
fn reserve_flag(block: *mut u8) -> Option<&'static AtomicBool> {
    SMALL.flag(block).or_else(|| LARGE.flag(block))
}

struct WithReserve;

#[global_allocator]
static ALLOCATOR: WithReserve = WithReserve;

// SAFETY: each block is the system's, or one of the reserve that fits its layout and is given to
// one caller at a time. Its address tells which.
unsafe impl GlobalAlloc for WithReserve {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the caller's promise.
        let block = retain(unsafe { System.alloc(layout) });
        if block.is_null() { from_reserve(layout) } else { block }
    }

    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the caller's promise, and a block of the reserve has that many bytes.
        unsafe {
            let mut block = retain(System.alloc_zeroed(layout));
            if block.is_null() {
                block = from_reserve(layout);
                if !block.is_null() {
                    block.write_bytes(0, layout.size());
                }
            }
            block
        }
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        match reserve_flag(block) {
            Some(taken) => taken.store(false, Release),
            // SAFETY: it is the system's.
            None => unsafe { System.dealloc(forget(block), layout) },
        }
    }

    unsafe fn realloc(&self, block: *mut u8, layout: Layout, size: usize) -> *mut u8 {
        // SAFETY: the caller's promises. The system is given only its own blocks, and keeps one as
        // it was when it fails.
        unsafe {
            if reserve_flag(block).is_none() {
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
