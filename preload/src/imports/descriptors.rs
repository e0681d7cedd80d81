//! Our own calls that make or close a descriptor. Each that we make is [private](crate::descriptors::internal).
//!
//! Each function has the contract of libc's, and none is a cancellation point.

use crate::descriptors::internal::{ChangeGuard, adopt};
use crate::elf::{real_function::RealFunction, symbols};
use nix::libc::{self, DIR, c_char, c_int, c_long, c_uint, msghdr, syscall};
use std::os::fd::RawFd;

replacements! {
    openat: b"openat" b"openat64";
    opendir: b"opendir";
    socket: b"socket";
    socketpair: b"socketpair";
    accept4: b"accept4";
    recvmsg: b"recvmsg";
    pipe2: b"pipe2";
    epoll_create1: b"epoll_create1";
    eventfd: b"eventfd";
    timerfd_create: b"timerfd_create";
    memfd_create: b"memfd_create";
    fcntl: b"fcntl" b"fcntl64";
    close: b"close";
    closedir: b"closedir";
}

/// Makes a system call that gives a descriptor.
fn create(call: impl FnOnce() -> c_long) -> c_int {
    let changing = ChangeGuard::begin();
    match call() as RawFd {
        ..0 => -1,
        made => adopt(&changing, made),
    }
}

/// Makes a system call that fills in two descriptors.
///
/// # Safety
/// `ends` is where it puts them.
unsafe fn create_pair(ends: *mut [RawFd; 2], call: impl FnOnce() -> c_long) -> c_int {
    let changing = ChangeGuard::begin();
    let result = call() as c_int;
    if result == 0 {
        // SAFETY: the caller's promise.
        unsafe { *ends = (*ends).map(|end| adopt(&changing, end)) };
    }
    result
}

/// Defines functions that are a system call which gives a descriptor.
macro_rules! creators {
    ($($name:ident($($argument:ident: $type:ty),*) = $number:ident;)*) => {$(
        pub(super) unsafe extern "C" fn $name($($argument: $type),*) -> c_int {
            // SAFETY: the system call takes the function's arguments.
            create(|| unsafe { syscall(libc::$number, $($argument),*) })
        }
    )*};
}

creators! {
    openat(at: c_int, path: *const c_char, flags: c_int, mode: c_uint) = SYS_openat;
    socket(domain: c_int, kind: c_int, protocol: c_int) = SYS_socket;
    accept4(listener: c_int, address: usize, length: usize, flags: c_int) = SYS_accept4;
    epoll_create1(flags: c_int) = SYS_epoll_create1;
    eventfd(value: c_uint, flags: c_int) = SYS_eventfd2;
    timerfd_create(clock: c_int, flags: c_int) = SYS_timerfd_create;
    memfd_create(name: *const c_char, flags: c_uint) = SYS_memfd_create;
}

unsafe extern "C" fn opendir(path: *const c_char) -> *mut DIR {
    // SAFETY: the caller's promise. The stream takes the descriptor only if it is made.
    unsafe {
        let folder = libc::open(path, libc::O_RDONLY | libc::O_DIRECTORY | libc::O_CLOEXEC);
        if folder < 0 {
            return std::ptr::null_mut();
        }
        let stream = libc::fdopendir(folder);
        if stream.is_null() {
            close(folder);
        }
        stream
    }
}

unsafe extern "C" fn socketpair(
    domain: c_int,
    kind: c_int,
    protocol: c_int,
    ends: *mut [RawFd; 2],
) -> c_int {
    // SAFETY: the caller's promise.
    unsafe { create_pair(ends, || syscall(libc::SYS_socketpair, domain, kind, protocol, ends)) }
}

unsafe extern "C" fn pipe2(ends: *mut [RawFd; 2], flags: c_int) -> c_int {
    // SAFETY: the caller's promise.
    unsafe { create_pair(ends, || syscall(libc::SYS_pipe2, ends, flags)) }
}

/// A call that can receive descriptors must not block.
unsafe extern "C" fn recvmsg(socket: c_int, message: *mut msghdr, flags: c_int) -> isize {
    // SAFETY: the caller's promise. The kernel has filled in the control messages that are walked.
    unsafe {
        let changing = (flags & libc::MSG_CMSG_CLOEXEC != 0).then(ChangeGuard::begin);
        let length = syscall(libc::SYS_recvmsg, socket, message, flags) as isize;
        let (Some(changing), 0..) = (&changing, length) else { return length };
        let mut header = libc::CMSG_FIRSTHDR(message);
        while !header.is_null() {
            if ((*header).cmsg_level, (*header).cmsg_type) == (libc::SOL_SOCKET, libc::SCM_RIGHTS) {
                let count = ((*header).cmsg_len - libc::CMSG_LEN(0) as usize) / size_of::<RawFd>();
                let first = libc::CMSG_DATA(header).cast::<RawFd>();
                (0..count).for_each(|at| *first.add(at) = adopt(changing, *first.add(at)));
            }
            header = libc::CMSG_NXTHDR(message, header);
        }
        length
    }
}

unsafe extern "C" fn fcntl(descriptor: c_int, command: c_int, argument: usize) -> c_int {
    // SAFETY: the caller's promise.
    let call = || unsafe { syscall(libc::SYS_fcntl, descriptor, command, argument) };
    match command {
        libc::F_DUPFD | libc::F_DUPFD_CLOEXEC => create(call),
        _ => call() as c_int,
    }
}

unsafe extern "C" fn close(descriptor: c_int) -> c_int {
    // SAFETY: the caller's promise.
    crate::descriptors::internal::release(descriptor, || unsafe {
        syscall(libc::SYS_close, descriptor)
    }) as c_int
}

unsafe extern "C" fn closedir(stream: *mut DIR) -> c_int {
    type Closedir = unsafe extern "C" fn(*mut DIR) -> c_int;
    static REAL: RealFunction = RealFunction::named("closedir\0");
    // SAFETY: the caller's promise, and that is the function's type.
    unsafe {
        // It frees memory, which may take pinning's lock, so it must not run during a change.
        crate::descriptors::internal::release(libc::dirfd(stream), || ());
        REAL.expect::<Closedir>(symbols::in_glibc)(stream)
    }
}
