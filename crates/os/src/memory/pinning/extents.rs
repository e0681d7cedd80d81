//! The table of where each region's pages are now.

use super::interval_tree::{Id, IntervalTree, Overlaps};
use super::pages::unmap;
use super::release::{PageRelease, Release, Stacks};
use super::{Mode, forced};
use crate::memory::transfer::{Transfer, Transferred};
use crate::memory::{guarded::Fault, span::Span};
use crate::process::call_stack::CallStack;
use nix::errno::Errno;
use nix::libc::{PROT_READ, PROT_WRITE, c_int};
use std::ops::Range;
use std::ptr::NonNull;
use std::sync::atomic::{AtomicU8, Ordering::SeqCst};

const ALL_RIGHTS: c_int = PROT_READ | PROT_WRITE;
/// Lost pages are indexed at this offset from their registered address, where nothing can be
/// mapped.
const LOST: usize = 1 << 63;

/// Who owns the mapping that holds some pages.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Holder {
    Program,
    /// We do. The mapping is removed with the last region that needs it.
    Regions,
    /// The pages could not be kept, so an access fails.
    Nobody,
}

/// Contiguous pages of one region.
#[derive(Clone, Copy)]
struct Extent {
    /// The first page's address at registration.
    origin: usize,
    holder: Holder,
    /// The protection that the program last set with `mprotect`.
    rights: c_int,
    /// The call that moved the pages from their registered address.
    release: Option<Release>,
    /// A region's extents form a linked list, ordered by `origin`.
    first: Option<Id>,
    next: Option<Id>,
    mode: NonNull<AtomicU8>,
}

// SAFETY: the pointer is to an atomic.
unsafe impl Send for Extent {}

/// The extents of all regions, by their present addresses.
#[derive(Default)]
pub struct Extents {
    tree: IntervalTree<Extent>,
    stacks: Stacks,
}

impl Extents {
    /// Adds a region, and returns its first extent.
    ///
    /// # Safety
    /// `mode` must live until the region is removed.
    pub unsafe fn add(&mut self, pages: Range<usize>, mode: &AtomicU8) -> Result<Id, Errno> {
        let extent = Extent {
            origin: pages.start,
            holder: Holder::Program,
            rights: ALL_RIGHTS,
            release: None,
            first: None,
            next: None,
            mode: mode.into(),
        };
        self.tree.insert(pages, extent).inspect(|&id| self.tree[id].first = Some(id))
    }

    /// Removes a region, and unmaps the pages that were kept for it alone.
    pub fn remove(&mut self, first: Id) {
        let mut next = Some(first);
        while let Some(id) = next {
            let (extent, mut rest) = (self.tree[id], self.tree.range(id));
            self.tree.remove(id);
            while extent.holder == Holder::Regions && !rest.is_empty() {
                let needed = self.first_run(rest.clone()).unwrap_or(rest.end..rest.end);
                if needed.start != rest.start {
                    // SAFETY: the mapping is ours, and no extent has this part.
                    unsafe { unmap(rest.start, needed.start - rest.start) };
                }
                rest.start = needed.end;
            }
            next = extent.next;
        }
    }

    /// The lowest part of `range` that regions cover with no gap.
    pub fn first_run(&self, range: Range<usize>) -> Option<Range<usize>> {
        self.tree.first_run(range)
    }

    /// The modes of the regions that have pages in `range`.
    pub fn modes(&self, range: Range<usize>) -> impl Iterator<Item = &AtomicU8> {
        self.tree.overlapping(range).map(|id| self.mode(id))
    }

    fn mode(&self, id: Id) -> &AtomicU8 {
        // SAFETY: it lives as long as its extents.
        unsafe { self.tree[id].mode.as_ref() }
    }

    fn list(&self, first: Option<Id>) -> impl Iterator<Item = (Id, &Extent)> {
        std::iter::successors(first, |&id| self.tree[id].next).map(|id| (id, &self.tree[id]))
    }

    /// Restores direct access to each region in `range` whose pages are all back as registered.
    pub fn resume_direct_access(&self, range: Range<usize>) {
        let is_intact = |extent: &Extent| extent.release.is_none() && extent.rights == ALL_RIGHTS;
        for id in self.tree.overlapping(range) {
            if self.list(self.tree[id].first).all(|(_, extent)| is_intact(extent)) {
                let _ =
                    self.mode(id).compare_exchange(Mode::INDIRECT, Mode::DIRECT, SeqCst, SeqCst);
            }
        }
    }

    /// Records that the pages in `from` now start at `to`, which lies outside `from`, or are lost.
    pub fn relocate(
        &mut self,
        from: Range<usize>,
        to: usize,
        holder: Holder,
        release: Release,
        stack: &CallStack,
    ) {
        let mut overlaps = self.isolate(from.clone());
        while let Some(id) = overlaps.next(&self.tree) {
            let (old, extent) = (self.tree.range(id), self.tree[id]);
            let start = match holder {
                Holder::Nobody => LOST + extent.origin,
                _ => to + (old.start - from.start),
            };
            self.tree.set_range(id, start..start + old.len());
            if extent.holder == Holder::Program {
                let is_back = holder == Holder::Program && start == extent.origin;
                self.tree[id].release = (!is_back).then_some(release);
                self.stacks.set(id, stack);
            }
            self.tree[id].holder = holder;
            if holder == Holder::Regions {
                self.tree[id].rights = ALL_RIGHTS;
            }
        }
    }

    pub fn protect(&mut self, range: Range<usize>, protection: c_int) {
        // No architecture here has pages that can only be written.
        let rights = if protection & PROT_WRITE != 0 { ALL_RIGHTS } else { protection & PROT_READ };
        if self.tree.overlapping(range.clone()).any(|id| self.tree[id].rights != rights) {
            let mut overlaps = self.isolate(range);
            while let Some(id) = overlaps.next(&self.tree) {
                self.tree[id].rights = rights;
            }
        }
    }

    /// Splits the extents that cross an end of `range`, and starts a search for those within it.
    fn isolate(&mut self, range: Range<usize>) -> Overlaps {
        for at in [range.start, range.end] {
            let mut before = Overlaps::of(at.saturating_sub(1)..at);
            while let Some(id) = before.next(&self.tree) {
                if self.tree.range(id).end > at {
                    self.split(id, at);
                }
            }
        }
        Overlaps::of(range)
    }

    fn split(&mut self, id: Id, at: usize) {
        let (range, extent) = (self.tree.range(id), self.tree[id]);
        let upper = Extent { origin: extent.origin + (at - range.start), ..extent };
        if let Ok(upper) = self.tree.insert(at..range.end, upper) {
            self.tree.set_range(id, range.start..at);
            self.tree[id].next = Some(upper);
            self.stacks.set(upper, &self.stacks.get(id));
        } else {
            // Out of memory for the split. Mark the extent lost: failed requests are better than
            // stray writes.
            self.tree.set_range(id, LOST + extent.origin..LOST + extent.origin + range.len());
            self.tree[id] = Extent { holder: Holder::Nobody, rights: 0, ..extent };
        }
    }

    /// The extents of a region that hold any of `bytes`, given as registered addresses.
    fn covering(&self, first: Id, bytes: Range<usize>) -> impl Iterator<Item = (Id, &Extent)> {
        self.list(Some(first))
            .skip_while(move |&(id, it)| it.origin + self.tree.range(id).len() <= bytes.start)
            .take_while(move |(_, extent)| extent.origin < bytes.end)
    }

    /// Performs a transfer on a region's bytes from the registered address `address`.
    ///
    /// # Safety
    /// As for [`crate::Registered::foreign`], and the region must have those bytes.
    pub unsafe fn transfer(
        &self,
        first: Id,
        mut address: usize,
        transfer: Transfer<'_>,
    ) -> Transferred {
        let needed = match transfer {
            Transfer::Read(_) => PROT_READ,
            Transfer::Atomic(_) if !address.is_multiple_of(8) => return Ok(None),
            _ => PROT_WRITE,
        };
        let (mut rest, mut result) = (Some(transfer), Some(0));
        for (id, extent) in self.covering(first, address..address + transfer.len()) {
            let (Some(transfer), pages) = (rest, self.tree.range(id)) else { break };
            let at = pages.start + (address - extent.origin);
            let part;
            (part, rest) = transfer.split(pages.end - at);
            // SAFETY: the caller's promise, and `&self` keeps the pages where they are.
            result = unsafe {
                match extent.holder {
                    Holder::Nobody => Err(Fault),
                    _ if extent.rights & needed == 0 => forced::transfer(at, part),
                    _ => part.on(Span::from_raw(at as *mut u8, part.len())),
                }
            }?;
            address += part.len();
        }
        Ok(result)
    }

    /// How the program released any of `bytes`, if it has.
    pub fn page_release(&self, first: Id, bytes: Range<usize>) -> Option<PageRelease> {
        self.covering(first, bytes).find_map(|(id, extent)| {
            Some(PageRelease { release: extent.release?, stack: self.stacks.get(id) })
        })
    }
}
