//! Hooks on the functions that set a signal's handler. glibc's own calls to `sigaction` pass no
//! hook, so each function needs one.

use super::Failure;
use crate::signals::{action, wish_for};
use nix::libc::{self, SIG_ERR, SIG_IGN, c_int, sighandler_t};

const SIG_HOLD: sighandler_t = 2;

impl Failure for sighandler_t {
    const FAILURE: Self = SIG_ERR;
}

/// Sets the handler of a signal that we have taken over, and gives the one before.
fn replace(signal: c_int, handler: sighandler_t, flags: c_int) -> Option<sighandler_t> {
    let wish = wish_for(signal).filter(|_| handler != SIG_ERR)?;
    Some(wish.exchange(Some(action(handler, flags))).sa_sigaction)
}

hooks! { real;
    [sigaction](signal: c_int, new: *const libc::sigaction, old: *mut libc::sigaction) -> c_int {
        let Some(wish) = wish_for(signal) else { return real(signal, new, old) };
        let before = wish.exchange(new.as_ref().copied());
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
        match wish_for(signal).filter(|_| handler == SIG_HOLD) {
            // A fault is never blocked.
            Some(wish) => wish.exchange(None).sa_sigaction,
            None => replace(signal, handler, 0).unwrap_or_else(|| real(signal, handler)),
        }
    }
    [sigignore](signal: c_int) -> c_int {
        replace(signal, SIG_IGN, 0).map_or_else(|| real(signal), |_| 0)
    }
}
