//! Hooks on the functions that close, replace or list descriptors, which spare our private ones.

use super::descriptors::copied;
use super::{contained, fail};
use crate::kernel::nodes::{self, is_marked};
use crate::private::{self, Changing, is_private};
use nix::errno::Errno;
use nix::libc::{self, DIR, c_int, c_uint, dirent64};
use std::ffi::CStr;

/// Runs a call that makes `copy` a copy of `original`.
fn replace(original: c_int, copy: c_int, real: impl FnOnce() -> c_int) -> c_int {
    let changing = private::is_owner().then(Changing::begin);
    let result = match () {
        () if is_private(original) => fail(Errno::EBADF),
        // Linux too gives this for a number that is taken and not open.
        () if is_private(copy) => fail(Errno::EBUSY),
        () => real(),
    };
    drop(changing);
    copied(original, result)
}

/// Closes the program's descriptors from `first` to `last`, one stretch at a time.
fn close_all(first: u32, last: u32, close: impl Fn(u32, u32) -> Result<(), Errno>) -> c_int {
    let closed = private::for_each_gap(first, last, close);
    contained(|| nodes::remove_closed(first, last));
    closed.map_or_else(fail, |()| 0)
}

/// Whether an entry is a private descriptor's, in a listing of this process's descriptors.
///
/// # Safety
/// The entry has just been read from the stream.
#[inline]
pub unsafe fn lists_private(stream: *mut DIR, entry: *const dirent64) -> bool {
    // SAFETY: the caller's promise. An entry may be shorter than its type, so it is not borrowed.
    unsafe {
        let name = || CStr::from_ptr((&raw const (*entry).d_name).cast()).to_str().ok();
        (*entry).d_type == libc::DT_LNK
            && name().and_then(|name| name.parse().ok()).is_some_and(is_private)
            && contained(|| is_own_descriptor_folder(libc::dirfd(stream)))
    }
}

/// It does not allocate, since a `fork` child of a threaded program may be asking.
fn is_own_descriptor_folder(folder: c_int) -> bool {
    let identity = |status: libc::stat| (status.st_dev, status.st_ino);
    let own = [c"/proc/self/fd", c"/proc/thread-self/fd"].map(nix::sys::stat::stat);
    own.into_iter().flatten().any(|own| Some(identity(own)) == nodes::inode(folder))
}

hooks! { real;
    [close](fd: c_int) -> c_int {
        if !contained(|| private::may_close(fd)) {
            return fail(Errno::EBADF);
        }
        if is_marked(fd) {
            contained(|| nodes::remove(fd));
        }
        real(fd)
    }
    [close_range](first: c_uint, last: c_uint, flags: c_uint) -> c_int {
        match first > last || flags & libc::CLOSE_RANGE_CLOEXEC != 0 {
            true => real(first, last, flags),
            false => close_all(first, last, |first, last| Errno::result(real(first, last, flags)).map(drop)),
        }
    }
    [closefrom](first: c_int) -> () {
        let _ = real;
        close_all(first.max(0) as u32, u32::MAX, |first, last| private::close_between(first, last));
    }
    [dup2](fd: c_int, copy: c_int) -> c_int {
        replace(fd, copy, || real(fd, copy))
    }
    [dup3](fd: c_int, copy: c_int, flags: c_int) -> c_int {
        replace(fd, copy, || real(fd, copy, flags))
    }
}
