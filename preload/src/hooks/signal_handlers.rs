//! Hooks on the functions that set a signal's handler. glibc's internal calls to `sigaction` bypass
//! its hook, so each function needs one.

use crate::runtime::signals::{action, program_action};
use nix::libc::{self, SIG_ERR, SIG_IGN, c_int, sighandler_t};

const SIG_HOLD: sighandler_t = 2;

/// Records the program's handler for SIGSEGV or SIGBUS, and returns the previous one. `None` if
/// libc should handle the call.
fn replace(signal: c_int, handler: sighandler_t, flags: c_int) -> Option<sighandler_t> {
    let saved = program_action(signal).filter(|_| handler != SIG_ERR)?;
    Some(saved.exchange(Some(action(handler, flags))).sa_sigaction)
}

hooks! { real;
    [sigaction](signal: c_int, new: *const libc::sigaction, old: *mut libc::sigaction) -> c_int {
        let Some(saved) = program_action(signal) else { return real(signal, new, old) };
        let before = saved.exchange(new.as_ref().copied());
        if !old.is_null() {
            old.write(before);
        }
        0
    }
    [signal bsd_signal ssignal](number: c_int, handler: sighandler_t) -> sighandler_t {
        replace(number, handler, libc::SA_RESTART).unwrap_or_else(|| real(number, handler))
    }
    // The header makes `signal` one of these in a strict dialect, such as `-std=c11`.
    [sysv_signal __sysv_signal](signal: c_int, handler: sighandler_t) -> sighandler_t {
        let flags = libc::SA_RESETHAND | libc::SA_NODEFER;
        replace(signal, handler, flags).unwrap_or_else(|| real(signal, handler))
    }
    [sigset](signal: c_int, handler: sighandler_t) -> sighandler_t {
        match program_action(signal).filter(|_| handler == SIG_HOLD) {
            // SIGSEGV and SIGBUS are never blocked.
            Some(saved) => saved.exchange(None).sa_sigaction,
            None => replace(signal, handler, 0).unwrap_or_else(|| real(signal, handler)),
        }
    }
    [sigignore](signal: c_int) -> c_int {
        replace(signal, SIG_IGN, 0).map_or_else(|| real(signal), |_| 0)
    }
}
