//! `free` and `realloc`, which only the checker needs to see. Without it each costs one jump.

use crate::verbs::symbols;
use bnxt_re_os::pinning::{Release, is_watched, note_freed};
use nix::libc::{self, c_void};
use std::ffi::CStr;
use std::mem::{MaybeUninit, transmute};
use std::ops::Range;
use std::ptr::null_mut;
use std::sync::atomic::AtomicPtr;
use std::sync::atomic::Ordering::{Acquire, Relaxed, SeqCst};

type Block = *mut c_void;
type Free = unsafe extern "C" fn(Block);
type Realloc = unsafe extern "C" fn(Block, usize) -> Block;
type UsableSize = unsafe extern "C" fn(Block) -> usize;

/// Where our exports jump.
static FREE: AtomicPtr<c_void> = AtomicPtr::new(first_free as _);
static REALLOC: AtomicPtr<c_void> = AtomicPtr::new(first_realloc as _);

/// The allocator's own functions, once the checker is on.
static HIDDEN_FREE: AtomicPtr<c_void> = AtomicPtr::new(null_mut());
static HIDDEN_REALLOC: AtomicPtr<c_void> = AtomicPtr::new(null_mut());
static USABLE_SIZE: AtomicPtr<c_void> = AtomicPtr::new(null_mut());

/// A jump keeps the caller's return address, which sanitizers and heap profilers record.
macro_rules! jump {
    ($name:ident, $through:ident) => {
        // SAFETY: the pointer is always to a function of the same type.
        #[unsafe(naked)]
        // A sanitizer's runtime frees before instrumented code can run.
        #[cfg_attr(not(sanitized), unsafe(no_mangle))]
        #[cfg_attr(sanitized, allow(dead_code))]
        unsafe extern "C" fn $name() {
            std::arch::naked_asm!("jmp [rip + {}]", sym $through);
        }
    };
}

jump!(free, FREE);
jump!(realloc, REALLOC);

/// `dlsym` would not do. The first call may come from inside `dlerror`, whose message it frees.
fn hidden(name: &CStr) -> *mut c_void {
    symbols::next(name).unwrap_or_default()
}

/// Has an export jump to the function that it hides, if it still jumps to `first`.
fn find(target: &AtomicPtr<c_void>, first: *mut c_void, name: &CStr) -> *mut c_void {
    let next = hidden(name);
    let _ = target.compare_exchange(first, next, Relaxed, Relaxed);
    next
}

unsafe extern "C" fn first_free(block: Block) {
    let next = find(&FREE, first_free as _, c"free");
    // SAFETY: `free` has that type, and this is the program's own argument.
    unsafe { transmute::<*mut c_void, Free>(next)(block) }
}

unsafe extern "C" fn first_realloc(block: Block, size: usize) -> Block {
    let next = find(&REALLOC, first_realloc as _, c"realloc");
    // SAFETY: `realloc` has that type, and these are the program's own arguments.
    unsafe { transmute::<*mut c_void, Realloc>(next)(block, size) }
}

/// From now on, shows the checker what is freed, if the allocator can say how large a block is.
pub fn watch() {
    let library = |function| {
        let mut info = MaybeUninit::<libc::Dl_info>::uninit();
        // SAFETY: `dladdr` fills `info` unless it gives zero.
        unsafe {
            (libc::dladdr(function, info.as_mut_ptr()) != 0).then(|| info.assume_init().dli_fbase)
        }
    };
    let [free, realloc, usable_size] = [c"free", c"realloc", c"malloc_usable_size"].map(hidden);
    if library(free) == library(usable_size) && library(realloc) == library(usable_size) {
        HIDDEN_FREE.store(free, SeqCst);
        HIDDEN_REALLOC.store(realloc, SeqCst);
        USABLE_SIZE.store(usable_size, SeqCst);
        FREE.store(watched_free as _, SeqCst);
        REALLOC.store(watched_realloc as _, SeqCst);
    }
}

/// A block's bytes, if the checker watches any of them.
///
/// # Safety
/// The block must be null or live.
unsafe fn watched_bytes(block: Block) -> Option<Range<usize>> {
    // SAFETY: the caller's promise, and `watch` has stored a function of that type.
    let size = (!block.is_null())
        .then(|| unsafe { transmute::<*mut c_void, UsableSize>(USABLE_SIZE.load(Acquire))(block) });
    Some(block.addr()..block.addr() + size?).filter(|bytes| is_watched(bytes.clone()))
}

unsafe extern "C" fn watched_free(block: Block) {
    // SAFETY: this is the program's own argument, and `watch` has stored a function of that type.
    unsafe {
        if let Some(bytes) = watched_bytes(block) {
            note_freed(bytes, Release::Free);
        }
        transmute::<*mut c_void, Free>(HIDDEN_FREE.load(Acquire))(block)
    }
}

unsafe extern "C" fn watched_realloc(block: Block, size: usize) -> Block {
    // SAFETY: these are the program's own arguments, and `watch` has stored a function of that type.
    let (bytes, resized) = unsafe {
        let hidden = transmute::<*mut c_void, Realloc>(HIDDEN_REALLOC.load(Acquire));
        (watched_bytes(block), hidden(block, size))
    };
    let has_failed = resized.is_null() && size != 0;
    if let Some(bytes) = bytes.filter(|_| !has_failed) {
        let kept = if resized == block { size } else { 0 };
        note_freed(bytes.start + kept..bytes.end, Release::Realloc);
    }
    resized
}
