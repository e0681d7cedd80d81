//! The table of the program's descriptors that are emulated. A [`Node`] implements each one.
//!
//! Every `read`, `write` and `close` checks the table, so an ordinary descriptor costs one load and
//! no lock.

#![allow(unsafe_code)]

use crate::descriptors::internal::{inode, owns_descriptors, publish, redirect};
use crate::descriptors::set::DescriptorSet;
use crate::runtime::system_call::as_system_call;
use bnxt_re_os::{ForkGeneration, lock};
use nix::errno::Errno;
use nix::libc::{self, dev_t};
use std::any::Any;
use std::cell::Cell;
use std::collections::BTreeMap;
use std::mem::ManuallyDrop;
use std::os::fd::{BorrowedFd, IntoRawFd, OwnedFd, RawFd};
use std::sync::{Arc, Mutex, MutexGuard, Once};

/// An emulated file, like the kernel's `file_operations`. It is dropped when the last duplicate of
/// its descriptor is closed.
pub trait Node: Any + Send + Sync {
    /// A `write()` of these bytes. `descriptor` is the one written to (for its O_NONBLOCK flag).
    fn write(&self, _descriptor: BorrowedFd<'_>, _bytes: &[u8]) -> Result<usize, Errno> {
        Err(Errno::EINVAL)
    }

    /// A `read()`.
    fn read(&self, _descriptor: BorrowedFd<'_>, _into: &mut [u8]) -> Result<usize, Errno> {
        Err(Errno::EINVAL)
    }

    /// The node may outlive the program's first descriptor, which has been duplicated, is about to be
    /// closed, or unless `is_open` is gone already.
    fn stop_using_number(&self, _is_open: bool) {}
}

#[derive(Clone)]
struct OpenFile {
    node: Arc<dyn Node>,
    /// Detects that the descriptor was closed without a hook, as by `fclose`, and then reused.
    inode: Option<(dev_t, libc::ino_t)>,
    /// The character device that `fstat` is to report.
    device_number: Option<dev_t>,
    fork_generation: ForkGeneration,
}

type Table = BTreeMap<RawFd, OpenFile>;

static WITH_NODE: DescriptorSet = DescriptorSet::new();
static TABLE: Mutex<Table> = Mutex::new(BTreeMap::new());

thread_local! {
    static HELD_OVER_FORK: Cell<Option<ManuallyDrop<MutexGuard<'static, Table>>>> =
        const { Cell::new(None) };
}

/// A lock-free test with rare false positives and no false negatives.
#[inline]
pub fn may_have_node(descriptor: RawFd) -> bool {
    WITH_NODE.contains(descriptor) || DescriptorSet::is_beyond(descriptor)
}

fn table() -> MutexGuard<'static, Table> {
    lock(&TABLE)
}

extern "C" fn before_fork() {
    HELD_OVER_FORK.set(Some(ManuallyDrop::new(table())));
}

extern "C" fn after_fork() {
    drop(HELD_OVER_FORK.take().map(ManuallyDrop::into_inner));
}

/// Sets or clears a descriptor's entry, and drops the old one outside the lock.
fn replace(descriptor: RawFd, entry: Option<OpenFile>) {
    if !owns_descriptors() {
        return;
    }
    as_system_call(|| {
        let mut table = table();
        let old = match entry {
            Some(entry) => {
                WITH_NODE.insert(descriptor);
                table.insert(descriptor, entry)
            }
            None => {
                WITH_NODE.remove(descriptor);
                table.remove(&descriptor)
            }
        };
        drop(table);
        // An inherited node is leaked: its locks may be held by threads that the child does not
        // have.
        match old {
            Some(old) if old.fork_generation.is_inherited() => std::mem::forget(old),
            Some(old) => old.node.stop_using_number(false),
            None => {}
        }
    });
}

fn entry(descriptor: RawFd) -> Option<OpenFile> {
    if !may_have_node(descriptor) {
        return None;
    }
    let is_current = |entry: &OpenFile| entry.inode == inode(descriptor);
    let found = table().get(&descriptor).map(|entry| is_current(entry).then(|| entry.clone()))?;
    if found.is_none() {
        replace(descriptor, None);
    }
    found
}

/// Gives the program a real descriptor whose reads and writes go to `node`, until it and its
/// dups are closed.
pub fn install(descriptor: OwnedFd, node: Arc<dyn Node>) -> RawFd {
    let descriptor = publish(descriptor).into_raw_fd();
    attach(descriptor, node);
    descriptor
}

/// As [`install`], for a descriptor that has been published.
pub fn attach(descriptor: RawFd, node: Arc<dyn Node>) {
    static WATCH_FORKS: Once = Once::new();
    WATCH_FORKS.call_once(|| {
        // SAFETY: the handlers only take and release the table lock.
        unsafe { libc::pthread_atfork(Some(before_fork), Some(after_fork), Some(after_fork)) };
    });
    let (inode, fork_generation) = (inode(descriptor), ForkGeneration::current());
    replace(descriptor, Some(OpenFile { node, inode, device_number: None, fork_generation }));
}

/// Makes a node's descriptor a duplicate of `file`, with a new node. The number and flags stay.
pub fn renew(descriptor: RawFd, file: BorrowedFd<'_>, node: Arc<dyn Node>) -> Result<(), Errno> {
    let old = entry(descriptor).ok_or(Errno::EBADF)?;
    // The lock keeps other threads from comparing inodes while the entry is out of date.
    let mut table = table();
    redirect(descriptor, file)?;
    let (inode, fork_generation) = (inode(descriptor), ForkGeneration::current());
    let new = OpenFile { node, inode, fork_generation, ..old };
    // The old node is an inherited one, and is never dropped.
    std::mem::forget(table.insert(descriptor, new));
    Ok(())
}

/// The node behind a descriptor.
pub fn find(descriptor: RawFd) -> Option<Arc<dyn Node>> {
    entry(descriptor).map(|entry| entry.node)
}

/// The node behind a descriptor, if it is a `T`.
pub fn find_as<T: Node>(descriptor: RawFd) -> Option<Arc<T>> {
    (find(descriptor)? as Arc<dyn Any + Send + Sync>).downcast().ok()
}

/// The entry of a descriptor that is open now, and whose node may outlive it.
fn detached_entry(descriptor: RawFd) -> Option<OpenFile> {
    entry(descriptor).inspect(|entry| {
        if owns_descriptors() && !entry.fork_generation.is_inherited() {
            as_system_call(|| entry.node.stop_using_number(true));
        }
    })
}

/// Precedes the closing of a descriptor.
pub fn remove(descriptor: RawFd) {
    if detached_entry(descriptor).is_some() {
        replace(descriptor, None);
    }
}

/// Drops the nodes of the descriptors from `first` to `last` that have been closed.
pub fn remove_closed(first: u32, last: u32) {
    if owns_descriptors() {
        WITH_NODE.within(first, last).for_each(|descriptor| drop(entry(descriptor)));
    }
}

/// Records that `copy` is now a duplicate of `original`.
pub fn duplicate(original: RawFd, copy: RawFd) {
    replace(copy, detached_entry(original));
}

pub fn device_number(descriptor: RawFd) -> Option<dev_t> {
    entry(descriptor)?.device_number
}

pub fn set_device_number(descriptor: RawFd, number: dev_t) {
    table().entry(descriptor).and_modify(|entry| entry.device_number = Some(number));
}
