//! Protection from `pthread_cancel`. The emulator runs in the program's threads, and must not add
//! cancellation points that a real NIC's driver would not have.

use std::ffi::c_int;

const PTHREAD_CANCEL_DISABLE: c_int = 1;

unsafe extern "C-unwind" {
    fn pthread_setcancelstate(state: c_int, old: *mut c_int) -> c_int;
}

/// Runs `act` with thread cancellation disabled.
pub fn uncancelled<R>(act: impl FnOnce() -> R) -> R {
    let mut state = 0;
    // SAFETY: it only writes the old state.
    unsafe { pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &mut state) };
    let result = act();
    // SAFETY: as above.
    unsafe { pthread_setcancelstate(state, &mut state) };
    result
}
