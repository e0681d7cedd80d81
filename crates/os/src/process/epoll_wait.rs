//! `epoll_pwait` on behalf of the program, as a cancellation point.

use nix::errno::Errno;
use nix::libc::{c_int, sigset_t};
use nix::sys::epoll::EpollEvent;
use nix::sys::signal::SigSet;
use std::os::fd::RawFd;

// A cancelled thread is unwound from inside this.
unsafe extern "C-unwind" {
    fn epoll_pwait(
        epoll: c_int,
        events: *mut EpollEvent,
        room: c_int,
        millis: c_int,
        mask: Option<&sigset_t>,
    ) -> c_int;
}

/// Waits for `millis`, or for ever if that is negative, under `mask` if there is one.
pub fn cancellable_epoll_wait<'a, const N: usize>(
    epoll: RawFd,
    events: &'a mut [EpollEvent; N],
    millis: c_int,
    mask: Option<&SigSet>,
) -> nix::Result<&'a [EpollEvent]> {
    let mask = mask.map(SigSet::as_ref);
    // SAFETY: there is room for that many events, and `EpollEvent` wraps `epoll_event`.
    let count = unsafe { epoll_pwait(epoll, events.as_mut_ptr(), N as c_int, millis, mask) };
    Ok(&events[..Errno::result(count)? as usize])
}
