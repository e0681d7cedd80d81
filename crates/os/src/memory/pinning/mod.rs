//! Makes a region keep the pages that it was registered with, as if they were pinned.
//!
//! An unprivileged process cannot pin pages, but it can keep them mapped. The preload passes each
//! system call that changes mappings to [`intercept`]. Before the call releases registered pages,
//! they are moved to an address that only their regions know. The device then reaches those regions
//! through a table of extents.
//!
//! An allocator makes such calls with its own locks held. So code that holds a lock here never uses
//! the heap, and every wait for a device lock has a timeout.

mod calls;
mod extents;
mod forced;
mod heap;
mod intercept;
mod interval_tree;
mod lock;
mod mapped_vec;
mod pages;
mod release;

pub use heap::{FreeWatch, is_watched, note_freed};
pub use intercept::{intercept, intercepts};
pub use release::{PageRelease, Release};

use super::guarded::Fault;
use super::transfer::{Transfer, Transferred};
use crate::process::raw_syscall::raw_syscall;
use interval_tree::Id;
use lock::CheckedLock;
use nix::errno::Errno;
use nix::libc;
use std::ops::Range;
use std::ptr::null_mut;
use std::sync::Arc;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicU8};

/// The hooks exist on x86-64 alone.
const PAGE: usize = 4096;

/// How the device reaches a region's pages.
enum Mode {}

impl Mode {
    /// At the addresses that were registered.
    const DIRECT: u8 = 0;
    /// Through the table, but a direct access may still be in progress.
    const STOPPING: u8 = 1;
    /// Through the table.
    const INDIRECT: u8 = 2;
}

/// A part of a device, such as an engine, that accesses regions at their registered addresses.
pub trait DirectAccess: Send + Sync {
    /// Waits for the accesses in progress, and makes each later one check
    /// [`Registered::is_direct`](crate::Registered::is_direct) again.
    fn stop_direct_access(&self);
}

#[derive(Default)]
struct Process {
    table: CheckedLock<intercept::Table>,
    /// Locked before `table`. Its holder must not call `malloc`: see [`must_avoid_heap`].
    engines: CheckedLock<Vec<Arc<dyn DirectAccess>>>,
    watches: CheckedLock<heap::Watches>,
}

static RECORDS_STACKS: AtomicBool = AtomicBool::new(false);

/// Points to the pointer to the [`Process`]. That pointer lies in a `MADV_WIPEONFORK` page, so a
/// `fork` child has none of its parent's regions or locks from its first instruction on.
static ROOT: AtomicPtr<AtomicPtr<Process>> = AtomicPtr::new(null_mut());

#[inline]
fn process() -> Option<&'static Process> {
    // SAFETY: each pointer is null, or to something that is never freed.
    unsafe { ROOT.load(Acquire).as_ref()?.load(Acquire).as_ref() }
}

impl Process {
    /// This process's state, created on first use. `None` unless pinning is enabled.
    fn get_or_make() -> Option<&'static Self> {
        // SAFETY: the root is never freed.
        let root = unsafe { ROOT.load(Acquire).as_ref() }?;
        if process().is_none() {
            let new = Box::into_raw(Box::<Self>::default());
            if root.compare_exchange(null_mut(), new, AcqRel, Acquire).is_err() {
                // SAFETY: nobody else has seen it.
                drop(unsafe { Box::from_raw(new) });
            }
        }
        process()
    }

    /// `None` in a `fork` child.
    fn if_ours(&self) -> Option<&'static Self> {
        process().filter(|&ours| std::ptr::eq(ours, self))
    }
}

/// Enables pinning for devices opened and memory registered from now on. With `records_stacks`,
/// each [`PageRelease`] has a backtrace.
pub fn enable(records_stacks: bool) -> Result<(), Errno> {
    if ROOT.load(Acquire).is_null() {
        let page = pages::map_anonymous(0, PAGE, libc::PROT_READ | libc::PROT_WRITE)?;
        // SAFETY: the page is ours, and nobody uses it unless it becomes the root.
        unsafe {
            let advice = [page, PAGE, libc::MADV_WIPEONFORK as usize];
            raw_syscall(libc::SYS_madvise, advice).inspect_err(|_| pages::unmap(page, PAGE))?;
            if ROOT.compare_exchange(null_mut(), page as *mut _, AcqRel, Acquire).is_err() {
                pages::unmap(page, PAGE);
            }
        }
    }
    RECORDS_STACKS.fetch_or(records_stacks, Relaxed);
    Ok(())
}

/// Whether this thread is running device code from a hook, possibly inside `malloc`. The global
/// allocator must not call `malloc` then.
#[inline]
pub fn must_avoid_heap() -> bool {
    process().is_some_and(|process| process.engines.is_held_here())
}

/// While this lives, an engine's direct accesses are stopped before any registered page moves.
pub struct Subscription {
    process: &'static Process,
    engine: Arc<dyn DirectAccess>,
}

impl Subscription {
    /// Subscribes an engine. Returns `None` unless pinning is enabled.
    pub fn new<E: DirectAccess + 'static>(engine: impl FnOnce() -> E) -> Option<Self> {
        let (process, engine): (_, Arc<dyn DirectAccess>) =
            (Process::get_or_make()?, Arc::new(engine()));
        process.engines.lock()?.push(engine.clone());
        Some(Self { process, engine })
    }
}

impl Drop for Subscription {
    fn drop(&mut self) {
        if let Some(mut engines) = self.process.if_ours().and_then(|it| it.engines.lock()) {
            engines.retain(|engine| !Arc::ptr_eq(engine, &self.engine));
        }
    }
}

/// Keeps one region's pages.
pub(super) struct Pin {
    process: &'static Process,
    first: Id,
    /// The table points to it.
    mode: Arc<AtomicU8>,
}

impl Pin {
    /// Returns `None` unless pinning is enabled.
    pub fn new(bytes: Range<usize>) -> Result<Option<Self>, Errno> {
        let Some(process) = Process::get_or_make().filter(|_| !bytes.is_empty()) else {
            return Ok(None);
        };
        let pages = bytes.start / PAGE * PAGE..bytes.end.next_multiple_of(PAGE);
        let mode = Arc::new(AtomicU8::new(Mode::DIRECT));
        // SAFETY: the pin removes the region before it drops the mode.
        let first =
            unsafe { process.table.lock().ok_or(Errno::EDEADLK)?.extents.add(pages, &mode) }?;
        Ok(Some(Self { process, first, mode }))
    }

    /// Whether the pages may be reached at the addresses that were registered.
    #[inline]
    pub fn is_direct(&self) -> bool {
        self.mode.load(SeqCst) == Mode::DIRECT
    }

    /// # Safety
    /// As for [`extents::Extents::transfer`].
    pub unsafe fn transfer(&self, address: usize, transfer: Transfer<'_>) -> Transferred {
        let table = self.table().ok_or(Fault)?;
        // SAFETY: the caller's promise.
        unsafe { table.extents.transfer(self.first, address, transfer) }
    }

    pub fn page_release(&self, bytes: Range<usize>) -> Option<PageRelease> {
        self.table()?.extents.page_release(self.first, bytes)
    }

    fn table(&self) -> Option<lock::Guard<'static, intercept::Table>> {
        self.process.if_ours()?.table.lock()
    }
}

impl Drop for Pin {
    fn drop(&mut self) {
        match self.table() {
            Some(mut table) => table.extents.remove(self.first),
            None => std::mem::forget(self.mode.clone()),
        }
    }
}
