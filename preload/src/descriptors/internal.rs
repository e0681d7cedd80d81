//! The descriptors that we use and the program does not know of.
//!
//! A card needs none, so a program may close or replace any number that it has not been given.
//! Ours are moved to high numbers, out of its way, and the hooks show them as not open.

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
/// The process whose descriptors our tables describe.
static OWNER: AtomicU32 = AtomicU32::new(0);
/// The thread that is [`ChangeGuard`], or zero.
static CHANGING_THREAD: AtomicUsize = AtomicUsize::new(0);
/// How many changes have been begun.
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

/// A `vfork` child shares our tables, and has descriptors of its own.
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
    // SAFETY: it has no preconditions.
    unsafe { libc::pthread_self() as usize }
}

/// Waits until no thread is [`ChangeGuard`]. False if that would be for ever: in a signal handler
/// that has interrupted the change, or in a child that no `fork` handler has run in.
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

/// Excludes other changes to what is private. A new descriptor is not so until it is adopted, and
/// the program must not close or replace it meanwhile.
pub struct ChangeGuard {
    is_outermost: bool,
}

impl ChangeGuard {
    pub fn begin() -> Self {
        let changing = Self::exclude();
        CHANGES.fetch_add(1, SeqCst);
        changing
    }

    /// For a call of the program's, which changes nothing of ours. It is not counted, so a program
    /// that never uses the device makes no system call that it did not ask for.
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

/// A copy of a descriptor, with the lowest free number from `least` up.
fn copy(descriptor: RawFd, least: RawFd) -> Option<RawFd> {
    // SAFETY: the call takes no pointer.
    let copy = unsafe { syscall(SYS_fcntl, descriptor, F_DUPFD_CLOEXEC, least) };
    (copy >= 0).then_some(copy as RawFd)
}

/// Moves a descriptor up if there is room. It stays in the lower half of the permitted numbers,
/// since the device takes one in the upper half as a sign that they are running out.
fn move_up(descriptor: RawFd) -> RawFd {
    // SAFETY: it is given only the descriptor or the copy, whichever is not kept.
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

/// Makes a new descriptor private, and gives its number from now on.
pub fn adopt(_: &ChangeGuard, descriptor: RawFd) -> RawFd {
    let descriptor = move_up(descriptor);
    INTERNAL.insert(descriptor);
    descriptor
}

/// Runs a call of ours that closes a descriptor, private or not.
pub fn release<R>(descriptor: RawFd, close: impl FnOnce() -> R) -> R {
    let changing = INTERNAL.contains(descriptor).then(ChangeGuard::begin);
    let result = close();
    if changing.is_some() {
        INTERNAL.remove(descriptor);
    }
    result
}

/// Makes a descriptor the program's. As from the kernel, it gets the lowest free number.
pub fn publish(descriptor: OwnedFd) -> OwnedFd {
    let (_changing, number) = (ChangeGuard::begin(), descriptor.as_raw_fd());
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

/// Makes a descriptor that we gave the program a copy of `file`, which takes its `O_NONBLOCK`.
pub fn redirect(published: RawFd, file: BorrowedFd<'_>) -> Result<(), Errno> {
    let file = file.as_raw_fd();
    // SAFETY: no call takes a pointer, and the number stays open.
    unsafe {
        let flags = Errno::result(libc::fcntl(published, libc::F_GETFL))?;
        Errno::result(libc::fcntl(file, libc::F_SETFL, flags))?;
        Errno::result(libc::dup3(file, published, libc::O_CLOEXEC)).map(drop)
    }
}

/// Whether a number that the program has used is one of ours.
#[inline]
pub fn is_internal(descriptor: RawFd) -> bool {
    INTERNAL.contains(descriptor) && is_still_internal(descriptor)
}

/// One that we have just closed may be the program's already.
#[cold]
fn is_still_internal(descriptor: RawFd) -> bool {
    await_change();
    INTERNAL.contains(descriptor) && owns_descriptors()
}

/// Whether the program may close a number: it is not ours, and cannot become so before the call.
/// No lock is held over that call, which may block or be cancelled.
pub fn may_close(descriptor: RawFd) -> bool {
    loop {
        let changes = CHANGES.load(SeqCst);
        if changes == 0 {
            return true;
        }
        let is_settled = await_change();
        // SAFETY: the call takes no pointer.
        let is_open = unsafe { syscall(SYS_fcntl, descriptor, F_GETFD) } >= 0;
        let is_the_programs = is_open && !is_internal(descriptor);
        if !is_settled || CHANGES.load(SeqCst) == changes {
            return is_the_programs;
        }
    }
}

/// Puts a file that refuses every read and write at an offset in the place of each peer's memory
/// that we have open. The kernel checked our right to those only when they were opened.
pub fn disable_peer_memory() -> Result<(), Errno> {
    if !owns_descriptors() {
        return Ok(());
    }
    let _changing = ChangeGuard::exclude();
    for ours in INTERNAL.within(0, u32::MAX) {
        // SAFETY: a private descriptor is not closed during a change, and its number stays open.
        unsafe {
            let is_in_proc = fstatfs(BorrowedFd::borrow_raw(ours))
                .is_ok_and(|found| found.filesystem_type() == PROC_SUPER_MAGIC);
            // We write to no other file there.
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
    let _changing = ChangeGuard::exclude();
    for_each_range_except(first, last, INTERNAL.within(first, last), act)
}

/// Calls `act` on each range of the numbers from `first` to `last` that lies between those in `kept`,
/// which must ascend.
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
/// They are the caller's to close.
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
