//! Tracks `free` of posted buffers, for the checker. Their pages usually stay mapped.

use super::interval_tree::{Id, IntervalTree, Overlaps};
use super::release::{PageRelease, Release, Stacks};
use super::{Process, process};
use crate::process::call_stack::CallStack;
use std::ops::Range;

/// The watched buffers, and the call that freed each.
#[derive(Default)]
pub(super) struct Watches {
    tree: IntervalTree<Option<Release>>,
    stacks: Stacks,
}

/// Detects whether the program frees any part of an address range.
pub struct FreeWatch {
    process: &'static Process,
    id: Id,
}

impl FreeWatch {
    /// Starts watching. Returns `None` if nothing hooks `free`.
    pub fn new(bytes: Range<usize>) -> Option<Self> {
        let process = process()?;
        Some(Self { process, id: process.watches.lock()?.tree.insert(bytes, None).ok()? })
    }

    /// How the program freed the range, if it has.
    pub fn page_release(&self) -> Option<PageRelease> {
        let watches = self.process.if_ours()?.watches.lock()?;
        Some(PageRelease { release: watches.tree[self.id]?, stack: watches.stacks.get(self.id) })
    }
}

impl Drop for FreeWatch {
    fn drop(&mut self) {
        if let Some(mut watches) = self.process.if_ours().and_then(|it| it.watches.lock()) {
            watches.tree.remove(self.id);
        }
    }
}

/// Whether the checker wants to know if any of these bytes are freed.
pub fn is_watched(bytes: Range<usize>) -> bool {
    let watches = process().and_then(|process| process.watches.lock());
    watches.is_some_and(|watches| watches.tree.overlapping(bytes).next().is_some())
}

/// Records that this thread is freeing `bytes`.
pub fn note_freed(bytes: Range<usize>, release: Release) {
    let (stack, mut overlaps) = (CallStack::capture(), Overlaps::of(bytes));
    let Some(mut watches) = process().and_then(|process| process.watches.lock()) else { return };
    while let Some(id) = overlaps.next(&watches.tree) {
        if watches.tree[id].is_none() {
            watches.tree[id] = Some(release);
            watches.stacks.set(id, &stack);
        }
    }
}
