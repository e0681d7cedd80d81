//! Moving pages to an address that only their regions know, and back.

use super::PAGE;
use super::forced;
use crate::{Span, Transfer, raw_syscall};
use nix::errno::Errno;
use nix::libc::{
    self, MREMAP_DONTUNMAP, MREMAP_FIXED, MREMAP_MAYMOVE, PROT_READ, PROT_WRITE, c_int,
};
use std::ops::Range;

/// Kept pages lie between once and twice this far below the program's mappings, where they fill no
/// hole that it means to map again. Sanitizers have shadow memory for that much.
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

/// Gives a mapping of ours all the rights that its file allows.
pub fn unprotect(start: usize, len: usize) {
    [PROT_READ | PROT_WRITE, PROT_READ].into_iter().any(|rights| {
        // SAFETY: it takes no right away.
        unsafe { raw_syscall(libc::SYS_mprotect, [start, len, rights as usize]) }.is_ok()
    });
}

/// How pages are kept.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Method {
    /// They move, and leave an empty mapping behind. It needs Linux 5.7, or 5.13 for a file.
    Move,
    /// A shared mapping is duplicated.
    Alias,
    /// Their bytes are copied.
    Copy,
}

/// Pages that have been set aside, before the call that takes them from the program.
#[derive(Clone, Copy)]
pub struct Kept {
    pub from: usize,
    pub len: usize,
    pub to: usize,
    method: Method,
}

impl Kept {
    /// The call has succeeded.
    pub fn commit(self) {
        unprotect(self.to, self.len);
        // SAFETY: it only leaves our mapping out of a child.
        let _ = unsafe {
            raw_syscall(libc::SYS_madvise, [self.to, self.len, libc::MADV_DONTFORK as usize])
        };
    }

    /// The call has failed, so the program still has the pages.
    pub fn undo(self) {
        let Self { from, len, to, method } = self;
        let flags = (MREMAP_MAYMOVE | MREMAP_FIXED) as usize;
        // SAFETY: the pages go back where they were, and no region has heard of their new place.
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
pub struct Placer {
    /// How far below the start of our area the last choice lay.
    depth: usize,
}

impl Placer {
    /// Keeps part of one mapping by the first of `methods` that works, outside `avoided`.
    ///
    /// # Safety
    /// The program must have asked to give up the pages.
    pub unsafe fn keep(
        &mut self,
        pages: Range<usize>,
        methods: &[Method],
        avoided: &[Range<usize>],
    ) -> Option<Kept> {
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
                let is_kept = match method {
                    Method::Move => remap(len, MREMAP_DONTUNMAP),
                    Method::Alias => remap(0, 0),
                    Method::Copy => {
                        let read = Transfer::Read(Span::from_raw(to as *mut u8, len));
                        forced::through_proc(from, read).is_ok()
                            || read.on(Span::from_raw(from as *mut u8, len)).is_ok()
                    }
                };
                if !is_kept {
                    unmap(to, len);
                }
                is_kept.then_some(Kept { from, len, to, method })
            }
        })
    }

    /// The kernel takes another address if the hint is in use, which may be a hole in `avoided`.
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
