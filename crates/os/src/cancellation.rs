//! Shielding the device from `pthread_cancel`. Its work runs in the program's threads, where a
//! card's would pass no cancellation point.

use std::ffi::c_int;

const PTHREAD_CANCEL_DISABLE: c_int = 1;

unsafe extern "C-unwind" {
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
