//! Keeps this library's heap blocks out of valgrind's leak report, as a kernel's would be.
//!
//! Some blocks are reachable only by an interior pointer, as a hash table's is, and some belong to
//! threads that a `fork` child does not have. Under valgrind, a table points to the start of each.
#![allow(unsafe_code)]

use bnxt_re_os::valgrind;
use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;
use std::hint::black_box;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

const SLOT_BITS: u32 = 19;
/// A block that finds no free slot in this many probes is not recorded.
const PROBES: usize = 64;

type Table = [AtomicUsize; (1 << SLOT_BITS) + PROBES];

/// Notes a block that has been allocated.
#[inline]
pub fn retain<T>(block: *mut T) -> *mut T {
    if valgrind::is_running() {
        replace(block.addr(), 0, block.addr());
        retain_thread_handle();
    }
    block
}

/// Forgets a block that is about to be freed, or that the program now owns and may leak.
#[inline]
pub fn forget<T>(block: *mut T) -> *mut T {
    if valgrind::is_running() {
        replace(block.addr(), block.addr(), 0);
    }
    block
}

/// The standard library takes a thread's handle straight from `malloc`, and points into its middle.
#[cold]
fn retain_thread_handle() {
    thread_local!(static IS_RETAINED: Cell<bool> = const { Cell::new(false) });
    if !IS_RETAINED.replace(true) {
        black_box(Box::leak(Box::new(std::thread::current())));
    }
}

#[cold]
fn replace(block: usize, old: usize, new: usize) {
    static TABLE: OnceLock<Option<&Table>> = OnceLock::new();
    // SAFETY: all zeros are a valid table, and it is never freed.
    let make = || unsafe { System.alloc_zeroed(Layout::new::<Table>()).cast::<Table>().as_ref() };
    let Some(table) = TABLE.get_or_init(make) else { return };
    let first = block.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> (usize::BITS - SLOT_BITS);
    let mut slots = table[first..][..PROBES].iter();
    slots.any(|slot| slot.compare_exchange(old, new, Relaxed, Relaxed).is_ok());
}
