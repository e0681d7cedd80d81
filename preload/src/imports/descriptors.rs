//! This library's calls that create or close a descriptor. Each new descriptor is
//! [internal](crate::descriptors::internal).
//!
//! None of these functions is a cancellation point.

use crate::descriptors::internal::{ChangeGuard, adopt, release};
use crate::elf::{real_function::RealFunction, symbols};
use nix::libc::{self, DIR, c_char, c_int, c_long, c_uint, msghdr, syscall};
use std::os::fd::RawFd;

/// Runs a system call that returns a descriptor.
fn create(call: impl FnOnce() -> c_long) -> c_int {
    let guard = ChangeGuard::begin();
    match call() as RawFd {
        ..0 => -1,
        made => adopt(&guard, made),
    }
}

/// Runs a system call that creates two descriptors.
///
/// # Safety
/// The call must store the descriptors in `ends`.
unsafe fn create_pair(ends: *mut [RawFd; 2], call: impl FnOnce() -> c_long) -> c_int {
    let guard = ChangeGuard::begin();
    let result = call() as c_int;
    if result == 0 {
        // SAFETY: the caller's promise.
        unsafe { *ends = (*ends).map(|end| adopt(&guard, end)) };
    }
    result
}

replacements! {
    openat | openat64(at: c_int, path: *const c_char, flags: c_int, mode: c_uint) -> c_int {
        create(|| syscall(libc::SYS_openat, at, path, flags, mode))
    }
    socket(domain: c_int, kind: c_int, protocol: c_int) -> c_int {
        create(|| syscall(libc::SYS_socket, domain, kind, protocol))
    }
    accept4(listener: c_int, address: usize, length: usize, flags: c_int) -> c_int {
        create(|| syscall(libc::SYS_accept4, listener, address, length, flags))
    }
    epoll_create1(flags: c_int) -> c_int {
        create(|| syscall(libc::SYS_epoll_create1, flags))
    }
    eventfd(value: c_uint, flags: c_int) -> c_int {
        create(|| syscall(libc::SYS_eventfd2, value, flags))
    }
    timerfd_create(clock: c_int, flags: c_int) -> c_int {
        create(|| syscall(libc::SYS_timerfd_create, clock, flags))
    }
    memfd_create(name: *const c_char, flags: c_uint) -> c_int {
        create(|| syscall(libc::SYS_memfd_create, name, flags))
    }
    socketpair(domain: c_int, kind: c_int, protocol: c_int, ends: *mut [RawFd; 2]) -> c_int {
        create_pair(ends, || syscall(libc::SYS_socketpair, domain, kind, protocol, ends))
    }
    pipe2(ends: *mut [RawFd; 2], flags: c_int) -> c_int {
        create_pair(ends, || syscall(libc::SYS_pipe2, ends, flags))
    }
    // The stream takes the descriptor only if `fdopendir` succeeds.
    opendir(path: *const c_char) -> *mut DIR {
        let dir = libc::open(path, libc::O_RDONLY | libc::O_DIRECTORY | libc::O_CLOEXEC);
        if dir < 0 {
            return std::ptr::null_mut();
        }
        let stream = libc::fdopendir(dir);
        if stream.is_null() {
            close(dir);
        }
        stream
    }
    // A call that can receive descriptors holds the `ChangeGuard`, so it must not block.
    recvmsg(socket: c_int, message: *mut msghdr, flags: c_int) -> isize {
        let guard = (flags & libc::MSG_CMSG_CLOEXEC != 0).then(ChangeGuard::begin);
        let length = syscall(libc::SYS_recvmsg, socket, message, flags) as isize;
        let (Some(guard), 0..) = (&guard, length) else { return length };
        let mut header = libc::CMSG_FIRSTHDR(message);
        while !header.is_null() {
            if ((*header).cmsg_level, (*header).cmsg_type) == (libc::SOL_SOCKET, libc::SCM_RIGHTS) {
                let count = ((*header).cmsg_len - libc::CMSG_LEN(0) as usize) / size_of::<RawFd>();
                let first = libc::CMSG_DATA(header).cast::<RawFd>();
                (0..count).for_each(|at| *first.add(at) = adopt(guard, *first.add(at)));
            }
            header = libc::CMSG_NXTHDR(message, header);
        }
        length
    }
    fcntl | fcntl64(descriptor: c_int, command: c_int, argument: usize) -> c_int {
        let call = || syscall(libc::SYS_fcntl, descriptor, command, argument);
        match command {
            libc::F_DUPFD | libc::F_DUPFD_CLOEXEC => create(call),
            _ => call() as c_int,
        }
    }
    close(descriptor: c_int) -> c_int {
        release(descriptor, || syscall(libc::SYS_close, descriptor)) as c_int
    }
    closedir(stream: *mut DIR) -> c_int {
        static REAL: RealFunction = RealFunction::named("closedir\0");
        // `closedir` frees memory, which may take pinning's lock, so it runs outside the guard.
        release(libc::dirfd(stream), || ());
        REAL.expect::<unsafe extern "C" fn(*mut DIR) -> c_int>(symbols::in_glibc)(stream)
    }
}
