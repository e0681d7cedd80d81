//! Makes this library's code look like a system call to `pthread_cancel`, signals and sanitizers.
#![allow(unsafe_code)]

use super::signals;
use bnxt_re_emulator::block_signals;
use bnxt_re_os::{self as memory, tsan};
use nix::errno::Errno;
use nix::fcntl::{FcntlArg, fcntl};
use nix::libc::{MSG_PEEK, O_NONBLOCK, c_int, c_void};
use std::os::fd::{AsRawFd, BorrowedFd};
use std::panic::{AssertUnwindSafe, catch_unwind};

// A cancelled thread is unwound from inside this.
unsafe extern "C-unwind" {
    fn recv(socket: c_int, into: *mut c_void, length: usize, flags: c_int) -> isize;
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

/// Runs a busy-poll `wait` as if it were a blocking `read`: if it finds nothing and a signal has
/// arrived, the result is EINTR. Signals are blocked meanwhile, since a handler that ran at once
/// would go unnoticed and the caller would then sleep.
pub fn interruptibly<T>(wait: impl FnOnce() -> Option<T>) -> Result<Option<T>, Errno> {
    let mask = block_signals()?;
    let found = as_system_call(wait);
    let is_interrupted = found.is_none() && signals::any_would_interrupt(&mask);
    mask.thread_set_mask()?;
    if is_interrupted { Err(Errno::EINTR) } else { Ok(found) }
}

/// Takes an event from a queue, waiting as a `read` of the kernel's descriptor would: O_NONBLOCK,
/// signals and cancellation act as they do there, and a queue that has been closed gives EIO.
///
/// `socket` must be readable while there is an event.
pub fn await_event<T>(
    socket: BorrowedFd<'_>,
    mut take: impl FnMut() -> Result<Option<T>, Errno>,
) -> Result<T, Errno> {
    loop {
        if let Some(event) = as_system_call(&mut take)? {
            tsan::note_completion();
            return Ok(event);
        }
        let mut byte = 0_u8;
        // SAFETY: there is room for the one byte.
        let peeked = unsafe { recv(socket.as_raw_fd(), (&raw mut byte).cast(), 1, MSG_PEEK) };
        if Errno::result(peeked)? == 0 {
            return Err(Errno::EIO);
        }
    }
}
