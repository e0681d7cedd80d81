//! Hooks on the functions that set a signal's handler. glibc's internal calls to `sigaction` bypass
//! its hook, so each function needs one.

use crate::runtime::handlers::changing_action;
use crate::runtime::signals::{action, program_action};
use nix::libc::{self, SIG_ERR, SIG_IGN, c_int, sighandler_t};

const SIG_HOLD: sighandler_t = 2;

/// Sets a handler, and returns the previous one. For SIGSEGV and SIGBUS it is only recorded, and for
/// other signals `real` sets it.
fn replace(
    signal: c_int,
    handler: sighandler_t,
    flags: c_int,
    real: impl FnOnce() -> sighandler_t,
) -> sighandler_t {
    match program_action(signal).filter(|_| handler != SIG_ERR) {
        Some(saved) => saved.exchange(Some(action(handler, flags))).sa_sigaction,
        None => changing_action(signal, real),
    }
}

hooks! { real;
    [sigaction](signal: c_int, new: *const libc::sigaction, old: *mut libc::sigaction) -> c_int {
        let Some(saved) = program_action(signal) else {
            return changing_action(signal, || real(signal, new, old));
        };
        let before = saved.exchange(new.as_ref().copied());
        if !old.is_null() {
            old.write(before);
        }
        0
    }
    [signal bsd_signal ssignal](number: c_int, handler: sighandler_t) -> sighandler_t {
        replace(number, handler, libc::SA_RESTART, || real(number, handler))
    }
    // The header makes `signal` one of these in a strict dialect, such as `-std=c11`.
    [sysv_signal __sysv_signal](signal: c_int, handler: sighandler_t) -> sighandler_t {
        let flags = libc::SA_RESETHAND | libc::SA_NODEFER;
        replace(signal, handler, flags, || real(signal, handler))
    }
    [sigset](signal: c_int, handler: sighandler_t) -> sighandler_t {
        match program_action(signal).filter(|_| handler == SIG_HOLD) {
            // SIGSEGV and SIGBUS are never blocked.
            Some(saved) => saved.exchange(None).sa_sigaction,
            None => replace(signal, handler, 0, || real(signal, handler)),
        }
    }
    [sigignore](signal: c_int) -> c_int {
        let ignore = || if real(signal) == 0 { SIG_IGN } else { SIG_ERR };
        -c_int::from(replace(signal, SIG_IGN, 0, ignore) == SIG_ERR)
    }
}
