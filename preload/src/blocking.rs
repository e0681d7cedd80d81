//! Makes our code look like a system call to `pthread_cancel` and to signals.
#![allow(unsafe_code)]

use nix::errno::Errno;
use nix::fcntl::{FcntlArg, fcntl};
use nix::libc::{self, c_int, nfds_t, pollfd};
use std::os::fd::{AsRawFd, BorrowedFd};

const PTHREAD_CANCEL_DISABLE: c_int = 1;

// A cancelled thread is unwound from inside these.
unsafe extern "C-unwind" {
    fn poll(descriptors: *mut pollfd, count: nfds_t, timeout: c_int) -> c_int;
    fn pthread_setcancelstate(state: c_int, old: *mut c_int) -> c_int;
}

/// Runs `act` to its end, though it may pass through cancellation points.
pub fn uncancelled<R>(act: impl FnOnce() -> R) -> R {
    let mut state = 0;
    // SAFETY: it only writes the old state.
    unsafe { pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &mut state) };
    let result = act();
    // SAFETY: as above.
    unsafe { pthread_setcancelstate(state, &mut state) };
    result
}

/// Waits as a `read` of an empty device would, and takes nothing from the descriptor.
pub fn await_readable(descriptor: BorrowedFd<'_>) -> Result<(), Errno> {
    if fcntl(descriptor, FcntlArg::F_GETFL)? & libc::O_NONBLOCK != 0 {
        return Err(Errno::EAGAIN);
    }
    let mut wanted = pollfd { fd: descriptor.as_raw_fd(), events: libc::POLLIN, revents: 0 };
    loop {
        // SAFETY: there is one entry.
        match Errno::result(unsafe { poll(&mut wanted, 1, -1) }) {
            // `poll` is never restarted, and does not say which signal came.
            Err(Errno::EINTR) if !(1..=libc::SIGRTMAX()).any(interrupts_reads) => {}
            Ok(_) if wanted.revents & libc::POLLNVAL != 0 => return Err(Errno::EBADF),
            result => return result.map(drop),
        }
    }
}

/// Whether the program handles a signal without `SA_RESTART`. Faults never come to a sleeper.
fn interrupts_reads(signal: c_int) -> bool {
    use libc::{SIGABRT, SIGBUS, SIGFPE, SIGILL, SIGSEGV};
    // SAFETY: all zeros is the default action, and the call only overwrites it.
    let action = unsafe {
        let mut action: libc::sigaction = std::mem::zeroed();
        libc::sigaction(signal, std::ptr::null(), &mut action);
        action
    };
    // A handler that ran once has left only its flag behind.
    let is_handled = ![libc::SIG_DFL, libc::SIG_IGN].contains(&action.sa_sigaction)
        || action.sa_flags & libc::SA_RESETHAND != 0;
    is_handled
        && action.sa_flags & libc::SA_RESTART == 0
        && ![SIGABRT, SIGBUS, SIGFPE, SIGILL, SIGSEGV].contains(&signal)
}
