//! Keeps SIGSEGV and SIGBUS unblocked, since the kernel kills a thread that faults with the signal
//! blocked. An access to unmapped registered memory raises them, and so does each of the stock
//! provider's doorbells.

use crate::runtime::signals::FAULTS;
use nix::libc::{self, c_int, sigset_t};

/// The set to use in place of the one that the program gave.
fn without_faults(how: c_int, set: Option<&sigset_t>) -> Option<sigset_t> {
    let mut set = *set?;
    for fault in FAULTS.into_iter().filter(|_| how != libc::SIG_UNBLOCK) {
        // SAFETY: the set is initialised.
        unsafe { libc::sigdelset(&mut set, fault) };
    }
    Some(set)
}

hooks! { real;
    [sigprocmask pthread_sigmask](how: c_int, set: *const sigset_t, old: *mut sigset_t) -> c_int {
        let without_faults = without_faults(how, set.as_ref());
        real(how, without_faults.as_ref().map_or(set, std::ptr::from_ref), old)
    }
    // These take one bit for each of the first 32 signals.
    [sigblock sigsetmask](mask: c_int) -> c_int {
        real(FAULTS.into_iter().fold(mask, |mask, fault| mask & !(1 << (fault - 1))))
    }
    [sighold](signal: c_int) -> c_int {
        if FAULTS.contains(&signal) { 0 } else { real(signal) }
    }
    [pthread_attr_setsigmask_np](attributes: *mut libc::pthread_attr_t, set: *const sigset_t) -> c_int {
        let without_faults = without_faults(libc::SIG_SETMASK, set.as_ref());
        real(attributes, without_faults.as_ref().map_or(set, std::ptr::from_ref))
    }
}
