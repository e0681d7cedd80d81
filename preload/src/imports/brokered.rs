//! Routes this library's calls on files and sockets through the [broker](crate::broker), once there
//! is one.
//!
//! Paths that the broker does not serve go straight to the kernel.

use super::descriptors;
use crate::broker::{FABRIC, Location, Operation, broker, call_broker, request_descriptor};
use crate::runtime::errno::{fail, status};
use nix::errno::Errno;
use nix::libc::{self, AT_FDCWD, c_char, c_int, c_long, c_uint, sockaddr, socklen_t, syscall};
use nix::sys::socket::{SockaddrLike, UnixAddr, getsockopt, sockopt};
use std::ffi::CStr;
use std::os::fd::{AsRawFd, BorrowedFd, IntoRawFd};
use std::os::unix::ffi::OsStrExt;

type Path = *const c_char;

/// # Safety
/// `path` is null or a C string, which outlives the result.
unsafe fn location<'a>(path: Path) -> Option<Location<'a>> {
    let broker = broker().filter(|_| !path.is_null())?;
    // SAFETY: the caller's promise.
    broker.find(unsafe { CStr::from_ptr(path) }.to_bytes())
}

/// Runs a call of the `fstatat` kind, on the broker's descriptor if it serves the path.
///
/// # Safety
/// As for [`location`].
unsafe fn describe(at: c_int, path: Path, call: impl Fn(c_int, Path, c_int) -> c_long) -> c_int {
    // SAFETY: the caller's promise.
    let location = unsafe { location(path) };
    match location
        .and_then(|location| request_descriptor(Operation::Open, libc::O_PATH, &[location]))
    {
        Some(file) => status(file.and_then(|file| {
            Errno::result(call(file.as_raw_fd(), c"".as_ptr(), libc::AT_EMPTY_PATH))
        })),
        None => call(at, path, 0) as c_int,
    }
}

/// Asks the broker to bind or connect a socket, if the address is in the fabric's directory.
///
/// # Safety
/// The socket is open, and the address has that length.
unsafe fn in_fabric(
    operation: Operation,
    socket: c_int,
    address: *const sockaddr,
    length: socklen_t,
) -> Option<c_int> {
    let broker = broker()?;
    // SAFETY: the caller's promise.
    let (socket, address) =
        unsafe { (BorrowedFd::borrow_raw(socket), UnixAddr::from_raw(address, Some(length))?) };
    let path = address.path()?;
    // A fabric names its sockets this way when its own path is too long for `sun_path`.
    let location = match path.starts_with("/proc/thread-self/fd") {
        true => Location { root: FABRIC, path: path.file_name()?.as_bytes() },
        false => broker.find(path.as_os_str().as_bytes())?,
    };
    call_broker(operation, 0, &[location], Some(socket)).map(status)
}

replacements! {
    open | open64(path: Path, flags: c_int, mode: c_uint) -> c_int {
        match location(path).and_then(|location| request_descriptor(Operation::Open, flags, &[location])) {
            Some(file) => file.map_or_else(fail, IntoRawFd::into_raw_fd),
            None => descriptors::openat(AT_FDCWD, path, flags, mode),
        }
    }
    statx(at: c_int, path: Path, flags: c_int, mask: c_uint, into: usize) -> c_int {
        describe(at, path, |at, path, more| syscall(libc::SYS_statx, at, path, flags | more, mask, into))
    }
    stat | stat64(path: Path, into: *mut libc::stat) -> c_int {
        describe(AT_FDCWD, path, |at, path, flags| libc::fstatat(at, path, into, flags).into())
    }
    mkdir(path: Path, mode: libc::mode_t) -> c_int {
        let reply = location(path).and_then(|location| call_broker(Operation::Mkdir, 0, &[location], None));
        reply.map_or_else(|| libc::mkdirat(AT_FDCWD, path, mode), status)
    }
    unlink(path: Path) -> c_int {
        let reply = location(path).and_then(|location| call_broker(Operation::Unlink, 0, &[location], None));
        reply.map_or_else(|| libc::unlinkat(AT_FDCWD, path, 0), status)
    }
    rename(from: Path, to: Path) -> c_int {
        let locations = location(from).zip(location(to));
        let reply = locations.and_then(|(from, to)| call_broker(Operation::Rename, 0, &[from, to], None));
        reply.map_or_else(|| libc::renameat(AT_FDCWD, from, AT_FDCWD, to), status)
    }
    bind(socket: c_int, address: *const sockaddr, length: socklen_t) -> c_int {
        in_fabric(Operation::Listen, socket, address, length)
            .unwrap_or_else(|| syscall(libc::SYS_bind, socket, address, length) as c_int)
    }
    connect(socket: c_int, address: *const sockaddr, length: socklen_t) -> c_int {
        in_fabric(Operation::Connect, socket, address, length)
            .unwrap_or_else(|| syscall(libc::SYS_connect, socket, address, length) as c_int)
    }
    // A second `listen` would replace the broker's credentials (`SO_PEERCRED`) with this process's.
    listen(socket: c_int, backlog: c_int) -> c_int {
        let listens = || getsockopt(&BorrowedFd::borrow_raw(socket), sockopt::AcceptConn);
        match broker().is_some() && listens() == Ok(true) {
            true => 0,
            false => syscall(libc::SYS_listen, socket, backlog) as c_int,
        }
    }
}
