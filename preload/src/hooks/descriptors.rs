//! Hooks on the functions that take or make a descriptor.

use crate::descriptors::internal::is_internal;
use crate::kernel::nodes::{self, Node, may_have_node};
use crate::runtime::errno::{fail, keeping_errno, ssize};
use nix::errno::Errno;
use nix::libc::{self, c_int, dev_t, stat};
use std::os::fd::BorrowedFd;
use std::slice;

/// Larger than any command or event. A program may pass a count larger than its buffer.
const MAX_BYTES: usize = 4096;

/// Passes a `read` or `write` to the descriptor's node. `None` if libc should handle the call.
#[inline]
fn transfer(
    descriptor: c_int,
    buffer: *const u8,
    act: impl FnOnce(&dyn Node, BorrowedFd<'_>) -> Result<usize, Errno>,
) -> Option<isize> {
    if !may_have_node(descriptor) {
        return is_internal(descriptor).then(|| fail(Errno::EBADF));
    }
    let result = keeping_errno(|| {
        let node = nodes::find(descriptor)?;
        // SAFETY: a descriptor with a node is open.
        let descriptor = unsafe { BorrowedFd::borrow_raw(descriptor) };
        Some(if buffer.is_null() { Err(Errno::EFAULT) } else { act(&*node, descriptor) })
    })?;
    Some(ssize(result))
}

/// To the program, an internal descriptor is not open.
#[inline]
fn unless_internal(descriptor: c_int, call: impl FnOnce() -> c_int) -> c_int {
    if is_internal(descriptor) { fail(Errno::EBADF) } else { call() }
}

/// Takes the result of a `dup` of `original`, and gives the duplicate the same node.
#[inline]
pub fn copied(original: c_int, copy: c_int) -> c_int {
    if copy >= 0 && (may_have_node(original) || may_have_node(copy)) {
        keeping_errno(|| nodes::duplicate(original, copy));
    }
    copy
}

#[inline]
pub fn device_number(descriptor: c_int) -> Option<dev_t> {
    may_have_node(descriptor).then(|| keeping_errno(|| nodes::device_number(descriptor)))?
}

/// Takes the result of a `stat`, and reports a character device if there is a device number.
///
/// # Safety
/// `status` has been filled in if `result` is 0.
pub unsafe fn as_device(result: c_int, status: *mut stat, number: Option<dev_t>) -> c_int {
    if let (0, Some(number)) = (result, number) {
        // SAFETY: the caller's promise.
        let status = unsafe { &mut *status };
        (status.st_mode, status.st_rdev, status.st_size) = (DEVICE_MODE, number, 0);
    }
    result
}

pub const DEVICE_MODE: libc::mode_t = libc::S_IFCHR | 0o666;

hooks! { real;
    [read](fd: c_int, buffer: *mut u8, count: usize) -> isize {
        let read = |node: &dyn Node, fd: BorrowedFd<'_>| {
            let mut record = vec![0; count.min(MAX_BYTES)];
            node.read(fd, &mut record).inspect(|&length| buffer.copy_from(record.as_ptr(), length))
        };
        transfer(fd, buffer, read).unwrap_or_else(|| real(fd, buffer, count))
    }
    [__read_chk](fd: c_int, buffer: *mut u8, count: usize, room: usize) -> isize {
        match count <= room && (may_have_node(fd) || is_internal(fd)) {
            true => read(fd, buffer, count),
            false => real(fd, buffer, count, room),
        }
    }
    [write](fd: c_int, buffer: *const u8, count: usize) -> isize {
        let write = |node: &dyn Node, fd: BorrowedFd<'_>| {
            if count > MAX_BYTES {
                return Err(Errno::EINVAL);
            }
            // The command is copied, since its reply may be written to the same buffer.
            let command = slice::from_raw_parts(buffer, count).to_vec();
            node.write(fd, &command)
        };
        transfer(fd, buffer, write).unwrap_or_else(|| real(fd, buffer, count))
    }
    [dup](fd: c_int) -> c_int {
        unless_internal(fd, || copied(fd, real(fd)))
    }
    [fcntl fcntl64](fd: c_int, command: c_int, argument: usize) -> c_int {
        unless_internal(fd, || match command {
            libc::F_DUPFD | libc::F_DUPFD_CLOEXEC => copied(fd, real(fd, command, argument)),
            _ => real(fd, command, argument),
        })
    }
    [fstat fstat64](fd: c_int, status: *mut stat) -> c_int {
        unless_internal(fd, || as_device(real(fd, status), status, device_number(fd)))
    }
    [__fxstat __fxstat64](version: c_int, fd: c_int, status: *mut stat) -> c_int {
        unless_internal(fd, || as_device(real(version, fd, status), status, device_number(fd)))
    }
}
