//! Hooks on the functions that close, replace or list descriptors. They skip internal descriptors.

use super::descriptors::copied;
use crate::descriptors::internal::{self, ChangeGuard, is_internal};
use crate::kernel::nodes::{self, may_have_node};
use crate::runtime::errno::{fail, keeping_errno, status};
use nix::errno::Errno;
use nix::libc::{self, DIR, c_int, c_uint, dirent64};
use std::ffi::CStr;

/// Runs a `dup2` or `dup3` of `original` onto `copy`.
pub fn replace(original: c_int, copy: c_int, real: impl FnOnce() -> c_int) -> c_int {
    // Replacing an open descriptor may block. It needs no lock, since an open number cannot become
    // internal.
    let may_become_ours =
        !keeping_errno(|| internal::may_close(copy)) && internal::owns_descriptors();
    let guard = may_become_ours.then(ChangeGuard::exclude);
    let result = match () {
        () if is_internal(original) => fail(Errno::EBADF),
        // Linux also returns EBUSY for a number that is reserved but not open.
        () if is_internal(copy) => fail(Errno::EBUSY),
        () => real(),
    };
    drop(guard);
    copied(original, result)
}

/// Runs a call that closes one descriptor.
#[inline]
pub fn close_one(descriptor: c_int, real: impl FnOnce() -> c_int) -> c_int {
    if !keeping_errno(|| internal::may_close(descriptor)) {
        return fail(Errno::EBADF);
    }
    if may_have_node(descriptor) {
        keeping_errno(|| nodes::remove(descriptor));
    }
    real()
}

/// Runs a `close_range` on each range between internal descriptors.
pub fn close_many(first: u32, last: u32, flags: c_uint, real: impl Fn(u32, u32) -> c_int) -> c_int {
    if first > last || flags & libc::CLOSE_RANGE_CLOEXEC != 0 {
        return real(first, last);
    }
    let close = |first, last| Errno::result(real(first, last)).map(drop);
    let closed = internal::for_each_gap(first, last, close);
    keeping_errno(|| nodes::remove_closed(first, last));
    status(closed)
}

/// Whether a directory entry is an internal descriptor's link in `/proc/self/fd`.
///
/// # Safety
/// The entry has just been read from the stream.
#[inline]
pub unsafe fn lists_internal(stream: *mut DIR, entry: *const dirent64) -> bool {
    // SAFETY: the caller's promise. An entry may be shorter than its type, so it is not borrowed.
    unsafe {
        let name = || CStr::from_ptr((&raw const (*entry).d_name).cast()).to_str().ok();
        (*entry).d_type == libc::DT_LNK
            && name().and_then(|name| name.parse().ok()).is_some_and(is_internal)
            && keeping_errno(|| is_own_fd_directory(libc::dirfd(stream)))
    }
}

/// Does not allocate, since the caller may be the `fork` child of a threaded program.
fn is_own_fd_directory(dir: c_int) -> bool {
    let identity = |status: libc::stat| (status.st_dev, status.st_ino);
    let own = [c"/proc/self/fd", c"/proc/thread-self/fd"].map(nix::sys::stat::stat);
    own.into_iter().flatten().any(|own| Some(identity(own)) == internal::inode(dir))
}

hooks! { real;
    [close](fd: c_int) -> c_int {
        close_one(fd, || real(fd))
    }
    [close_range](first: c_uint, last: c_uint, flags: c_uint) -> c_int {
        close_many(first, last, flags, |first, last| real(first, last, flags))
    }
    // libc's `closefrom` has no upper bound, so it cannot skip internal descriptors.
    [closefrom](first: c_int) -> () {
        let _ = real;
        let close = |first, last| status(internal::close_between(first, last));
        close_many(first.max(0) as u32, u32::MAX, 0, close);
    }
    [dup2](fd: c_int, copy: c_int) -> c_int {
        replace(fd, copy, || real(fd, copy))
    }
    [dup3](fd: c_int, copy: c_int, flags: c_int) -> c_int {
        replace(fd, copy, || real(fd, copy, flags))
    }
}
