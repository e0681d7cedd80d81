//! Makes our code look like a system call to `pthread_cancel` and to signals.
#![allow(unsafe_code)]

use crate::signals;
use bnxt_re::internals::device::block_signals;
use nix::errno::Errno;
use nix::fcntl::{FcntlArg, fcntl};
use nix::libc::{MSG_PEEK, O_NONBLOCK, c_int, c_void};
use std::os::fd::{AsRawFd, BorrowedFd};

pub use bnxt_re::internals::memory::uncancelled;

// A cancelled thread is unwound from inside this.
unsafe extern "C-unwind" {
    fn recv(socket: c_int, into: *mut c_void, length: usize, flags: c_int) -> isize;
}

/// Whether [`await_readable`] would wait.
pub fn blocks(socket: BorrowedFd<'_>) -> bool {
    fcntl(socket, FcntlArg::F_GETFL).is_ok_and(|flags| flags & O_NONBLOCK == 0)
}

/// Runs `wait` as if it slept in a `read`: a signal that would interrupt that makes a vain wait
/// fail. Left to run at once, its handler would go unnoticed, and the caller would then sleep.
pub fn interruptibly<T>(wait: impl FnOnce() -> Option<T>) -> Result<Option<T>, Errno> {
    let mask = block_signals()?;
    let found = uncancelled(wait);
    let is_interrupted = found.is_none() && signals::any_would_interrupt(&mask);
    mask.thread_set_mask()?;
    if is_interrupted { Err(Errno::EINTR) } else { Ok(found) }
}

/// Waits for a socket to be readable. O_NONBLOCK, signals and cancellation act as on a `read`.
pub fn await_readable(socket: BorrowedFd<'_>) -> Result<(), Errno> {
    let mut byte = 0_u8;
    // SAFETY: there is room for the one byte.
    Errno::result(unsafe { recv(socket.as_raw_fd(), (&raw mut byte).cast(), 1, MSG_PEEK) })
        .map(drop)
}
