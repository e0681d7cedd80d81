//! Moving pages to an address that only their regions know, and back.

use super::PAGE;
use super::forced;
use crate::memory::{span::Span, transfer::Transfer};
use crate::process::raw_syscall::raw_syscall;
use nix::errno::Errno;
use nix::libc::{
    self, MREMAP_DONTUNMAP, MREMAP_FIXED, MREMAP_MAYMOVE, PROT_READ, PROT_WRITE, c_int,
};
use std::ops::Range;

/// Saved pages go between one and two times this distance below the program's mappings, so that
/// they fill no hole that the program means to map again. Sanitizers have shadow memory that far.
const DISTANCE: usize = 128 << 30;

pub fn map_anonymous(hint: usize, len: usize, rights: c_int) -> Result<usize, Errno> {
    let flags = (libc::MAP_PRIVATE | libc::MAP_ANONYMOUS) as usize;
    // SAFETY: it replaces nothing.
    unsafe { raw_syscall(libc::SYS_mmap, [hint, len, rights as usize, flags, usize::MAX]) }
}

/// # Safety
/// Nothing may use the pages again.
pub unsafe fn unmap(start: usize, len: usize) {
    // SAFETY: the caller's promise.
    let _ = unsafe { raw_syscall(libc::SYS_munmap, [start, len]) };
}

/// Gives a mapping all the rights that its file allows.
///
/// # Safety
/// The mapping must be one that this module made.
pub unsafe fn unprotect(start: usize, len: usize) {
    [PROT_READ | PROT_WRITE, PROT_READ].into_iter().any(|rights| {
        // SAFETY: the caller's promise.
        unsafe { raw_syscall(libc::SYS_mprotect, [start, len, rights as usize]) }.is_ok()
    });
}

/// How pages are kept.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Method {
    /// `MREMAP_DONTUNMAP` moves them and leaves an empty mapping. It needs Linux 5.7, or 5.13 for a
    /// file.
    Move,
    /// A shared mapping is duplicated.
    Alias,
    /// Their bytes are copied.
    Copy,
}

/// Pages that were saved before the call that releases them.
#[derive(Clone, Copy)]
pub struct SavedPages {
    pub from: usize,
    pub len: usize,
    pub to: usize,
    method: Method,
}

impl SavedPages {
    /// Keeps the pages for good, because the call succeeded.
    ///
    /// # Safety
    /// Only one of this and [`Self::undo`] may be called, once.
    pub unsafe fn commit(self) {
        // SAFETY: the mapping is ours. The advice only leaves it out of a `fork` child.
        unsafe {
            unprotect(self.to, self.len);
            _ = raw_syscall(libc::SYS_madvise, [self.to, self.len, libc::MADV_DONTFORK as usize]);
        }
    }

    /// Returns the pages to the program, because the call failed.
    ///
    /// # Safety
    /// As for [`Self::commit`].
    pub unsafe fn undo(self) {
        let Self { from, len, to, method } = self;
        let flags = (MREMAP_MAYMOVE | MREMAP_FIXED) as usize;
        // SAFETY: the pages go back where they were, and no extent refers to their new address.
        unsafe {
            match method {
                Method::Move => _ = raw_syscall(libc::SYS_mremap, [to, len, len, flags, from]),
                Method::Alias | Method::Copy => unmap(to, len),
            }
        }
    }
}

/// Chooses addresses for kept pages.
#[derive(Default)]
pub struct AddressPicker {
    /// The offset, below the start of our area, of the last address chosen.
    depth: usize,
}

impl AddressPicker {
    /// Keeps part of one mapping by the first of `methods` that works, outside `avoided`.
    ///
    /// # Safety
    /// The program must have asked to give up the pages.
    pub unsafe fn keep(
        &mut self,
        pages: Range<usize>,
        methods: &[Method],
        avoided: &[Range<usize>],
    ) -> Option<SavedPages> {
        let (from, len) = (pages.start, pages.len());
        methods.iter().find_map(|&method| {
            let rights = if method == Method::Copy { PROT_READ | PROT_WRITE } else { 0 };
            let to = self.reserve(len, rights, avoided)?;
            // SAFETY: the caller's promise, and the destination is ours.
            unsafe {
                let remap = |old_len, flags| {
                    let flags = (flags | MREMAP_MAYMOVE | MREMAP_FIXED) as usize;
                    raw_syscall(libc::SYS_mremap, [from, old_len, len, flags, to]).is_ok()
                };
                let is_saved = match method {
                    Method::Move => remap(len, MREMAP_DONTUNMAP),
                    Method::Alias => remap(0, 0),
                    Method::Copy => {
                        let read = Transfer::Read(Span::from_raw(to as *mut u8, len));
                        forced::through_proc(from, read).is_ok()
                            || read.on(Span::from_raw(from as *mut u8, len)).is_ok()
                    }
                };
                if !is_saved {
                    unmap(to, len);
                }
                is_saved.then_some(SavedPages { from, len, to, method })
            }
        })
    }

    /// Maps a destination outside `avoided`. If the hint is in use the kernel picks another
    /// address, which may be a hole in `avoided`, so this retries.
    fn reserve(&mut self, len: usize, rights: c_int, avoided: &[Range<usize>]) -> Option<usize> {
        // Under valgrind the program's mappings are low, and the room is above them.
        let mappings = (libc::munmap as *const () as usize).max(2 * DISTANCE);
        (0..16).find_map(|attempt| {
            self.depth = (self.depth + len + (attempt << 30)) % DISTANCE;
            let hint = (mappings - DISTANCE - self.depth) / PAGE * PAGE;
            let start = map_anonymous(hint, len, rights).ok()?;
            if avoided.iter().any(|range| range.start < start + len && start < range.end) {
                // SAFETY: it has just been mapped.
                unsafe { unmap(start, len) };
                return None;
            }
            Some(start)
        })
    }
}
