//! Memory that a `fork` child finds zeroed.
//!
//! A child shares its parent's queues with the device, so its posts and polls must fail. They do at no
//! cost to the fast paths, because zero means "full" in a record and "unavailable" in a lock.

use bnxt_re_backend::{OsContext, Result};
use memmap2::{MmapOptions, MmapRaw};
use nix::sys::mman::{MmapAdvise, madvise};
use std::ptr::NonNull;

/// Zeroed pages.
pub struct WipedOnFork(MmapRaw);

impl WipedOnFork {
    pub fn new(len: usize) -> Result<Self> {
        let action = "map a queue's records";
        let pages = Self(MmapOptions::new().len(len).map_anon().in_order_to(action)?.into());
        // SAFETY: the range is this value's own, and only a child sees a change.
        unsafe { madvise(pages.start(), len, MmapAdvise::MADV_WIPEONFORK) }.in_order_to(action)?;
        Ok(pages)
    }

    #[inline(always)]
    pub fn start<T>(&self) -> NonNull<T> {
        // SAFETY: a mapping is not at address zero.
        unsafe { NonNull::new_unchecked(self.0.as_mut_ptr().cast()) }
    }
}
