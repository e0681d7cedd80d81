//! Makes this library's code look like a system call to `pthread_cancel`, signals and sanitizers.
#![allow(unsafe_code)]

use bnxt_re_os::{self as memory, tsan};
use nix::errno::Errno;
use nix::fcntl::{FcntlArg, fcntl};
use nix::libc::{MSG_PEEK, O_NONBLOCK, c_int, c_void};
use std::os::fd::{AsRawFd, BorrowedFd};
use std::panic::{AssertUnwindSafe, catch_unwind};

// A cancelled thread is unwound from inside these.
unsafe extern "C-unwind" {
    fn recv(socket: c_int, into: *mut c_void, length: usize, flags: c_int) -> isize;
    pub safe fn pthread_testcancel();
}

on_load!(tsan::attach());

/// Runs what would be the kernel's or the device's part of a call. A panic aborts.
#[inline]
pub fn as_system_call<R>(act: impl FnOnce() -> R) -> R {
    tsan::note_request();
    let outcome = memory::as_system_call(|| catch_unwind(AssertUnwindSafe(act)));
    outcome.unwrap_or_else(|_| std::process::abort())
}

/// Whether the descriptor lacks `O_NONBLOCK`, so that [`await_event`] would block.
pub fn is_blocking(socket: BorrowedFd<'_>) -> bool {
    fcntl(socket, FcntlArg::F_GETFL).is_ok_and(|flags| flags & O_NONBLOCK == 0)
}

/// Takes an event, and calls `wait` whenever there is none. That is to block as a `read` of the
/// kernel's descriptor would.
pub fn await_event<T>(
    mut wait: impl FnMut() -> Result<(), Errno>,
    mut take: impl FnMut() -> Result<Option<T>, Errno>,
) -> Result<T, Errno> {
    loop {
        if let Some(event) = as_system_call(&mut take)? {
            tsan::note_completion();
            return Ok(event);
        }
        wait()?;
    }
}

/// Waits until a socket is readable. `O_NONBLOCK`, signals and cancellation act as on a `read`.
pub fn await_datagram(socket: BorrowedFd<'_>) -> Result<(), Errno> {
    let mut byte = 0_u8;
    // SAFETY: there is room for the one byte.
    let peeked = unsafe { recv(socket.as_raw_fd(), (&raw mut byte).cast(), 1, MSG_PEEK) };
    if Errno::result(peeked)? == 0 { Err(Errno::EIO) } else { Ok(()) }
}
