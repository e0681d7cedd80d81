//! Decodes a memory system call into its effect on a range of pages.

use super::PAGE;
use super::release::Release;
use crate::memory::mappings::Mappings;
use crate::process::{raw_syscall::raw_syscall, valgrind};
use nix::errno::Errno;
use nix::libc::{self, c_int, c_long};
use std::mem::MaybeUninit;
use std::ops::Range;

const MADV_GUARD_INSTALL: c_int = 102;

/// A system call, as the program made it.
#[derive(Clone, Copy)]
pub struct Call {
    pub number: c_long,
    pub arguments: [usize; 6],
}

/// What a call does to pages if it succeeds.
#[derive(Clone)]
pub enum Effect {
    /// The pages leave the address space.
    Unmap(Release),
    /// `MADV_DONTNEED`: private pages are discarded, and shared ones only need to be faulted in
    /// again.
    Discard,
    /// `MADV_REMOVE`: a hole is punched in the file.
    Remove,
    /// `MADV_FREE`: Linux may discard the pages later, unless they are pinned.
    LazyFree,
    /// The pages get this protection.
    Protect(c_int),
    /// The pages move to the address that the call returns. Those in `unmapped` leave the address
    /// space.
    Remap { unmapped: [Range<usize>; 2] },
}

/// The pages of a range, or none if the kernel would refuse it.
fn pages(start: usize, len: usize) -> Option<Range<usize>> {
    let end = start.checked_add(len)?.checked_next_multiple_of(PAGE)?;
    (start.is_multiple_of(PAGE) && end <= 1 << 56).then_some(start..end)
}

/// An `msync` that writes nothing on Linux. It fails with ENOMEM for a hole, and EBUSY for a locked
/// page.
fn probe(start: usize, len: usize) -> Result<usize, Errno> {
    let flags = (libc::MS_ASYNC | libc::MS_INVALIDATE) as usize;
    // SAFETY: as above.
    valgrind::unreported(|| unsafe { raw_syscall(libc::SYS_msync, [start, len, flags]) })
}

/// Whether any of these pages is locked, as by `mlock`.
pub fn any_is_locked(pages: &Range<usize>) -> bool {
    probe(pages.start, pages.len()) == Err(Errno::EBUSY)
}

impl Call {
    /// Whether a call of this number can have an effect.
    #[inline]
    pub fn is_known(number: c_long) -> bool {
        use libc::{SYS_brk, SYS_madvise, SYS_mmap, SYS_mprotect, SYS_mremap, SYS_munmap};
        [SYS_mmap, SYS_munmap, SYS_mremap, SYS_madvise, SYS_mprotect, SYS_brk].contains(&number)
            || [libc::SYS_shmat, libc::SYS_shmdt].contains(&number)
    }

    /// The pages that the call acts on, and how. `None` if it cannot affect a region.
    pub fn effect(&self) -> Option<(Range<usize>, Effect)> {
        let [start, len, third, fourth, fifth, _] = self.arguments;
        let has = |flags: usize, flag: c_int| flags as c_int & flag != 0;
        Some(match self.number {
            libc::SYS_munmap => (pages(start, len)?, Effect::Unmap(Release::Munmap)),
            libc::SYS_mmap
                if has(fourth, libc::MAP_FIXED) && !has(fourth, libc::MAP_FIXED_NOREPLACE) =>
            {
                (pages(start, len)?, Effect::Unmap(Release::Mmap))
            }
            libc::SYS_mprotect => (pages(start, len)?, Effect::Protect(third as c_int)),
            libc::SYS_madvise => (pages(start, len)?, advice(third as c_int)?),
            libc::SYS_mremap => {
                let old = pages(start, len)?;
                let new_end = pages(start, third).filter(|new| !new.is_empty())?.end.min(old.end);
                let replaced = match has(fourth, libc::MREMAP_FIXED) {
                    true => pages(fifth, third)?,
                    false => 0..0,
                };
                let stays = third <= len
                    && !has(fourth, libc::MREMAP_FIXED | libc::MREMAP_DONTUNMAP)
                    || !has(fourth, libc::MREMAP_MAYMOVE);
                let moved = start..if stays { start } else { new_end };
                (moved, Effect::Remap { unmapped: [new_end..old.end, replaced] })
            }
            libc::SYS_brk => (trimmed_by_brk(start)?, Effect::Unmap(Release::Brk)),
            libc::SYS_shmat if has(third, libc::SHM_REMAP) => {
                let start = if has(third, libc::SHM_RND) { len / PAGE * PAGE } else { len };
                (pages(start, segment_size(self.arguments[0])?)?, Effect::Unmap(Release::Shmat))
            }
            libc::SYS_shmdt => (attached_segment(start)?, Effect::Unmap(Release::Shmdt)),
            _ => return None,
        })
    }

    /// Whether Linux will refuse the call, in the cases where preparing for it would do harm:
    /// moving pages unlocks them, and a `brk` below the heap would move live blocks away.
    pub fn will_be_refused(&self, pages: &Range<usize>) -> bool {
        match self.number {
            libc::SYS_madvise if self.arguments[2] as c_int != libc::MADV_DONTNEED_LOCKED => {
                any_is_locked(pages)
            }
            libc::SYS_brk => probe(pages.start, PAGE) == Err(Errno::ENOMEM),
            _ => false,
        }
    }

    /// Whether a call with this result has had its effect.
    pub fn took_effect(&self, result: Result<usize, Errno>) -> bool {
        match self.number {
            libc::SYS_brk => result == Ok(self.arguments[0]),
            // `madvise` reports a hole only after acting on all the mapped pages.
            libc::SYS_madvise => matches!(result, Ok(_) | Err(Errno::ENOMEM)),
            _ => result.is_ok(),
        }
    }

    /// # Safety
    /// As for [`raw_syscall`].
    pub unsafe fn make(&self) -> Result<usize, Errno> {
        // SAFETY: the caller's promise.
        unsafe { raw_syscall(self.number, self.arguments) }
    }
}

fn advice(advice: c_int) -> Option<Effect> {
    match advice {
        libc::MADV_DONTNEED | libc::MADV_DONTNEED_LOCKED => Some(Effect::Discard),
        libc::MADV_REMOVE => Some(Effect::Remove),
        libc::MADV_FREE => Some(Effect::LazyFree),
        MADV_GUARD_INSTALL => Some(Effect::Unmap(Release::Madvise)),
        _ => None,
    }
}

fn trimmed_by_brk(new: usize) -> Option<Range<usize>> {
    let start = new.checked_next_multiple_of(PAGE).filter(|&start| start != 0)?;
    // SAFETY: it only asks where the break is.
    let old = unsafe { raw_syscall(libc::SYS_brk, [0]) }.ok()?;
    pages(start, old.checked_sub(start)?)
}

fn segment_size(id: usize) -> Option<usize> {
    let mut status = MaybeUninit::<libc::shmid_ds>::zeroed();
    let arguments = [id, libc::IPC_STAT as usize, status.as_mut_ptr() as usize];
    // SAFETY: the kernel fills in the structure, for which any bytes are valid.
    unsafe { raw_syscall(libc::SYS_shmctl, arguments).ok().map(|_| status.assume_init().shm_segsz) }
}

/// The mappings that `shmdt` removes: each is of one segment, at its own offset from `start`.
fn attached_segment(start: usize) -> Option<Range<usize>> {
    let mut parts = Mappings::from(start).ok()?.take_while(|mapping| {
        mapping.is_shared && mapping.range.start.checked_sub(start) == Some(mapping.offset)
    });
    let first = parts.next()?;
    let last = parts.take_while(|part| part.inode == first.inode).last();
    Some(first.range.start..last.map_or(first.range.end, |last| last.range.end))
}
