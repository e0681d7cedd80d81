//! Stalls a thread at an arbitrary instruction, as a busy machine may.
#![allow(unsafe_code)]

use nix::sys::signal::{
    SaFlags, SigAction, SigEvent, SigHandler, SigSet, SigevNotify, Signal, sigaction,
};
use nix::sys::timer::{Expiration, Timer, TimerSetTimeFlags};
use nix::time::ClockId;
use std::time::Duration;

extern "C" fn stall(_: i32) {
    let errno = nix::Error::last_raw();
    std::thread::sleep(Duration::from_millis(4));
    nix::Error::set_raw(errno);
}

/// Stalls this thread once within a millisecond, unless the result is dropped first.
pub fn stall_soon(rng: &mut fastrand::Rng) -> Timer {
    let action = SigAction::new(SigHandler::Handler(stall), SaFlags::SA_RESTART, SigSet::empty());
    // SAFETY: the handler only sleeps.
    unsafe { sigaction(Signal::SIGUSR1, &action) }.unwrap();
    let thread_id = nix::unistd::gettid().as_raw();
    let target = SigevNotify::SigevThreadId { signal: Signal::SIGUSR1, thread_id, si_value: 0 };
    let mut timer = Timer::new(ClockId::CLOCK_MONOTONIC, SigEvent::new(target)).unwrap();
    let delay = Duration::from_micros(rng.u64(1..1000));
    timer.set(Expiration::OneShot(delay.into()), TimerSetTimeFlags::empty()).unwrap();
    timer
}
