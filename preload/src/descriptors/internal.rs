//! Internal descriptors: those that this library uses and the program does not know of.
//!
//! A real NIC needs none, so a program may close or `dup2` over any number that it has not been
//! given. Internal descriptors are moved to high numbers, and the hooks report them as not open.

#![allow(unsafe_code)]

use super::set::DescriptorSet;
use bnxt_re_os::uncancelled;
use nix::errno::Errno;
use nix::libc::{self, F_DUPFD_CLOEXEC, F_GETFD, SYS_close, SYS_fcntl, syscall};
use nix::sys::eventfd::{EfdFlags, EventFd};
use nix::sys::resource::{Resource, getrlimit};
use nix::sys::statfs::{PROC_SUPER_MAGIC, fstatfs};
use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd, RawFd};
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicU32, AtomicU64, AtomicUsize};
use std::time::Duration;

/// The kernel's table grows to the highest number in use, and each `fork` copies it.
const HIGHEST_PLACEMENT: u64 = 4096;

static INTERNAL: DescriptorSet = DescriptorSet::new();
/// The process whose descriptor table [`INTERNAL`] describes.
static OWNER: AtomicU32 = AtomicU32::new(0);
/// The thread that holds the [`ChangeGuard`], or zero.
static CHANGING_THREAD: AtomicUsize = AtomicUsize::new(0);
/// A sequence count: the number of calls of [`ChangeGuard::begin`].
static CHANGES: AtomicU64 = AtomicU64::new(0);

pub fn watch_forks() {
    extern "C" fn take_over() {
        OWNER.store(std::process::id(), Relaxed);
        CHANGING_THREAD.store(0, SeqCst);
    }
    take_over();
    // SAFETY: the handler only stores to atomics.
    unsafe { libc::pthread_atfork(None, None, Some(take_over)) };
}

/// False in a `vfork` child, which shares this library's memory but has its own descriptor table.
pub fn owns_descriptors() -> bool {
    OWNER.load(Relaxed) == std::process::id()
}

/// The device and inode numbers that identify an open file.
pub fn inode(descriptor: RawFd) -> Option<(libc::dev_t, libc::ino_t)> {
    // SAFETY: `fstat` only fails on a number that is not open. -1 cannot be borrowed.
    let file = (descriptor >= 0).then(|| unsafe { BorrowedFd::borrow_raw(descriptor) })?;
    nix::sys::stat::fstat(file).ok().map(|status| (status.st_dev, status.st_ino))
}

fn this_thread() -> usize {
    // SAFETY: `pthread_self` has no preconditions.
    unsafe { libc::pthread_self() as usize }
}

/// Waits until no thread holds the [`ChangeGuard`]. Returns false if that would deadlock: in a
/// signal handler that interrupted the holder, or in a child that ran no `fork` handler.
fn await_change() -> bool {
    loop {
        match CHANGING_THREAD.load(SeqCst) {
            0 => return true,
            thread if thread == this_thread() || !owns_descriptors() => return false,
            // A yield would not let a thread of lower priority run.
            _ => uncancelled(|| std::thread::sleep(Duration::from_micros(10))),
        }
    }
}

/// A lock on the set of internal descriptors. It is held from the creation of a descriptor until
/// [`adopt`], so that the program cannot close or replace the descriptor in between.
pub struct ChangeGuard {
    is_outermost: bool,
}

impl ChangeGuard {
    pub fn begin() -> Self {
        let guard = Self::exclude();
        CHANGES.fetch_add(1, SeqCst);
        guard
    }

    /// Takes the lock for one of the program's calls. [`CHANGES`] stays the same, so a program that
    /// never uses the device makes no extra system call in [`may_close`].
    pub fn exclude() -> Self {
        let errno = Errno::last_raw();
        let is_outermost = loop {
            if CHANGING_THREAD.compare_exchange(0, this_thread(), SeqCst, SeqCst).is_ok() {
                break true;
            }
            if !await_change() {
                break false;
            }
        };
        Errno::set_raw(errno);
        Self { is_outermost }
    }
}

impl Drop for ChangeGuard {
    fn drop(&mut self) {
        if self.is_outermost {
            CHANGING_THREAD.store(0, SeqCst);
        }
    }
}

/// Duplicates a descriptor to the lowest free number that is at least `least`.
fn copy(descriptor: RawFd, least: RawFd) -> Option<RawFd> {
    // SAFETY: the call takes no pointer.
    let copy = unsafe { syscall(SYS_fcntl, descriptor, F_DUPFD_CLOEXEC, least) };
    (copy >= 0).then_some(copy as RawFd)
}

/// Moves a descriptor to a high number, if one is free. The number stays below half of
/// `RLIMIT_NOFILE`, since the emulator takes a higher one to mean that descriptors are running out.
fn move_up(descriptor: RawFd) -> RawFd {
    // SAFETY: the closure gets only the original or the duplicate, whichever is not kept.
    let close = |unwanted: RawFd| unsafe { syscall(SYS_close, unwanted) };
    let half = getrlimit(Resource::RLIMIT_NOFILE).map_or(0, |(soft, _)| soft / 2);
    let mut least = (half.min(HIGHEST_PLACEMENT) * 3 / 4) as RawFd;
    while least > descriptor {
        match copy(descriptor, least) {
            Some(moved) if (moved as u64) < half => {
                close(descriptor);
                return moved;
            }
            Some(too_high) => _ = close(too_high),
            None => {}
        }
        least /= 2;
    }
    descriptor
}

/// Makes a new descriptor internal, and returns its new number.
pub fn adopt(_: &ChangeGuard, descriptor: RawFd) -> RawFd {
    let descriptor = move_up(descriptor);
    INTERNAL.insert(descriptor);
    descriptor
}

/// Runs one of this library's calls that closes a descriptor, internal or not.
pub fn release<R>(descriptor: RawFd, close: impl FnOnce() -> R) -> R {
    let guard = INTERNAL.contains(descriptor).then(ChangeGuard::begin);
    let result = close();
    if guard.is_some() {
        INTERNAL.remove(descriptor);
    }
    result
}

/// Makes a descriptor visible to the program. It gets the lowest free number, as from the kernel.
pub fn publish(descriptor: OwnedFd) -> OwnedFd {
    let (_guard, number) = (ChangeGuard::begin(), descriptor.as_raw_fd());
    if !INTERNAL.contains(number) {
        return descriptor;
    }
    // SAFETY: the copy is new, and nothing else owns it.
    let lowest = copy(number, 0).map(|copy| unsafe { OwnedFd::from_raw_fd(copy) });
    lowest.filter(|lowest| lowest.as_raw_fd() < number).unwrap_or_else(|| {
        INTERNAL.remove(number);
        descriptor
    })
}

/// Makes a published descriptor a duplicate of `file`, and keeps its `O_NONBLOCK` flag.
pub fn redirect(published: RawFd, file: BorrowedFd<'_>) -> Result<(), Errno> {
    let file = file.as_raw_fd();
    // SAFETY: no call takes a pointer, and the number stays open.
    unsafe {
        let flags = Errno::result(libc::fcntl(published, libc::F_GETFL))?;
        Errno::result(libc::fcntl(file, libc::F_SETFL, flags))?;
        Errno::result(libc::dup3(file, published, libc::O_CLOEXEC)).map(drop)
    }
}

/// Whether a descriptor that the program has passed to a call is internal.
#[inline]
pub fn is_internal(descriptor: RawFd) -> bool {
    INTERNAL.contains(descriptor) && is_still_internal(descriptor)
}

/// Checks again after any change in progress: a number just closed may be the program's already.
#[cold]
fn is_still_internal(descriptor: RawFd) -> bool {
    await_change();
    INTERNAL.contains(descriptor) && owns_descriptors()
}

/// Whether the program may close a descriptor: it is not internal, and cannot become so before the
/// `close`. No lock is held over that call, which may block or be cancelled.
pub fn may_close(descriptor: RawFd) -> bool {
    loop {
        let changes = CHANGES.load(SeqCst);
        if changes == 0 {
            return true;
        }
        let is_settled = await_change();
        // SAFETY: the call takes no pointer.
        let is_open = unsafe { syscall(SYS_fcntl, descriptor, F_GETFD) } >= 0;
        let is_visible = is_open && !is_internal(descriptor);
        if !is_settled || CHANGES.load(SeqCst) == changes {
            return is_visible;
        }
    }
}

/// Replaces each open `/proc/PID/mem` of a peer with an eventfd, on which `pread` and `pwrite`
/// fail. The kernel checks the right to those files only at `open`, so they would outlast a drop of
/// root.
pub fn disable_peer_memory() -> Result<(), Errno> {
    if !owns_descriptors() {
        return Ok(());
    }
    let _guard = ChangeGuard::exclude();
    for ours in INTERNAL.within(0, u32::MAX) {
        // SAFETY: no internal descriptor is closed under the guard, and `dup3` keeps the number
        // open.
        unsafe {
            let is_in_proc = fstatfs(BorrowedFd::borrow_raw(ours))
                .is_ok_and(|found| found.filesystem_type() == PROC_SUPER_MAGIC);
            // This library opens no other file of `/proc` for writing.
            if is_in_proc && libc::fcntl(ours, libc::F_GETFL) & libc::O_ACCMODE == libc::O_RDWR {
                let inert = EventFd::from_flags(EfdFlags::EFD_CLOEXEC)?;
                Errno::result(libc::dup3(inert.as_raw_fd(), ours, libc::O_CLOEXEC))?;
            }
        }
    }
    Ok(())
}

/// Calls `act` on each range of the numbers from `first` to `last` that has no internal descriptor.
pub fn for_each_gap(
    first: u32,
    last: u32,
    act: impl Fn(u32, u32) -> nix::Result<()>,
) -> nix::Result<()> {
    if !owns_descriptors() {
        return act(first, last);
    }
    let _guard = ChangeGuard::exclude();
    for_each_range_except(first, last, INTERNAL.within(first, last), act)
}

/// Calls `act` on each range of the numbers from `first` to `last` that lies between those in
/// `kept`, which must ascend.
pub fn for_each_range_except(
    mut first: u32,
    last: u32,
    kept: impl Iterator<Item = RawFd>,
    act: impl Fn(u32, u32) -> nix::Result<()>,
) -> nix::Result<()> {
    for kept in kept.map(|kept| kept as u32) {
        if first < kept {
            act(first, kept - 1)?;
        }
        first = kept + 1;
    }
    if first <= last { act(first, last) } else { Ok(()) }
}

/// Closes every descriptor from `first` to `last`, with `close_range` where that is allowed.
///
/// # Safety
/// The caller must own the descriptors.
pub unsafe fn close_between(first: u32, last: u32) -> Result<(), Errno> {
    // SAFETY: the caller's promise.
    unsafe {
        if syscall(libc::SYS_close_range, first, last, 0) != 0 {
            let end = getrlimit(Resource::RLIMIT_NOFILE)?.1.min(u64::from(last) + 1);
            (first.into()..end).for_each(|descriptor| _ = syscall(SYS_close, descriptor));
        }
    }
    Ok(())
}
