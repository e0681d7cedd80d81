//! Hooks on `free` and `realloc`, which only the checker needs. With it off, each costs one jump.

use crate::elf::real_function::RealFunction;
use crate::elf::symbols::{Object, next};
use bnxt_re_os::pinning::{Release, is_watched, note_freed};
use std::ffi::c_void;
use std::ops::Range;
use std::sync::atomic::AtomicPtr;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};

type Block = *mut c_void;
type Free = unsafe extern "C" fn(Block);
type Realloc = unsafe extern "C" fn(Block, usize) -> Block;
type UsableSize = unsafe extern "C" fn(Block) -> usize;

/// The jump targets of the two exports.
static FREE: AtomicPtr<c_void> = AtomicPtr::new(first_free as _);
static REALLOC: AtomicPtr<c_void> = AtomicPtr::new(first_realloc as _);

// The allocator's own functions. They are found with `symbols::next` and not with `dlsym`, since
// the first call may come from inside `dlerror`, whose message `dlsym` frees.
static REAL_FREE: RealFunction = RealFunction::named("free\0");
static REAL_REALLOC: RealFunction = RealFunction::named("realloc\0");
static USABLE_SIZE: RealFunction = RealFunction::named("malloc_usable_size\0");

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

/// Resolves the real function, and makes it the jump target unless [`watch`] has run.
unsafe extern "C" fn first_free(block: Block) {
    // SAFETY: `free` has that type, and this is the program's own argument.
    unsafe {
        let real: Free = REAL_FREE.expect(next);
        let _ = FREE.compare_exchange(first_free as _, real as _, Relaxed, Relaxed);
        real(block)
    }
}

/// As [`first_free`].
unsafe extern "C" fn first_realloc(block: Block, size: usize) -> Block {
    // SAFETY: `realloc` has that type, and these are the program's own arguments.
    unsafe {
        let real: Realloc = REAL_REALLOC.expect(next);
        let _ = REALLOC.compare_exchange(first_realloc as _, real as _, Relaxed, Relaxed);
        real(block, size)
    }
}

/// From now on, reports each freed block to the checker, if the allocator can tell a block's size.
pub fn watch() {
    let library = |it: &RealFunction| Object::holding(it.address(next)?).map(std::ptr::from_ref);
    if [&REAL_FREE, &REAL_REALLOC].map(library) == [library(&USABLE_SIZE); 2] {
        FREE.store(watched_free as _, SeqCst);
        REALLOC.store(watched_realloc as _, SeqCst);
    }
}

/// A block's bytes, if the checker watches any of them.
///
/// # Safety
/// The block must be null or live.
unsafe fn watched_bytes(block: Block) -> Option<Range<usize>> {
    // SAFETY: the caller's promise, and the function has that type.
    let size = (!block.is_null()).then(|| unsafe { USABLE_SIZE.expect::<UsableSize>(next)(block) });
    Some(block.addr()..block.addr() + size?).filter(|bytes| is_watched(bytes.clone()))
}

unsafe extern "C" fn watched_free(block: Block) {
    // SAFETY: this is the program's own argument, and the function has that type.
    unsafe {
        if let Some(bytes) = watched_bytes(block) {
            note_freed(bytes, Release::Free);
        }
        REAL_FREE.expect::<Free>(next)(block)
    }
}

unsafe extern "C" fn watched_realloc(block: Block, size: usize) -> Block {
    // SAFETY: these are the program's own arguments, and the function has that type.
    let (bytes, resized) =
        unsafe { (watched_bytes(block), REAL_REALLOC.expect::<Realloc>(next)(block, size)) };
    let has_failed = resized.is_null() && size != 0;
    if let Some(bytes) = bytes.filter(|_| !has_failed) {
        let kept = if resized == block { size } else { 0 };
        note_freed(bytes.start + kept..bytes.end, Release::Realloc);
    }
    resized
}
