//! The timer that calls the progress thread back while the program runs the engines.

use bnxt_re_backend::{OsContext, Result};
use nix::sys::timerfd::{ClockId, Expiration, TimerFd, TimerFlags, TimerSetTimeFlags};
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

/// A one-shot timer. Starting it wakes no thread, so entering polling mode is cheap.
pub struct Watchdog {
    timer: TimerFd,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    /// The end of the present tick, which firing early does not move.
    tick_end: Option<Instant>,
    is_fired: bool,
}

impl Watchdog {
    pub fn new() -> Result<Self> {
        let flags = TimerFlags::TFD_CLOEXEC | TimerFlags::TFD_NONBLOCK;
        let timer = TimerFd::new(ClockId::CLOCK_MONOTONIC, flags).in_order_to("make a timer")?;
        Ok(Self { timer, state: Mutex::default() })
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Sets the timer as `state` says. That also clears an expiry.
    fn apply(&self, state: &State) {
        // A zero delay stops the timer.
        let soonest = Duration::from_nanos(1);
        let delay = match state.tick_end {
            _ if state.is_fired => soonest,
            Some(end) => end.saturating_duration_since(Instant::now()).max(soonest),
            None => Duration::ZERO,
        };
        // It fails only if the program has closed our descriptors.
        _ = self.timer.set(Expiration::OneShot(delay.into()), TimerSetTimeFlags::empty());
    }

    /// Starts a tick, unless one is running.
    pub fn start(&self, tick: Duration) {
        let mut state = self.state();
        if state.tick_end.is_none() {
            state.tick_end = Some(Instant::now() + tick);
            self.apply(&state);
        }
    }

    /// Abandons the tick, if `is_needless` says so under the timer's lock.
    pub fn stop_if(&self, is_needless: impl FnOnce() -> bool) {
        let mut state = self.state();
        if state.tick_end.take_if(|_| is_needless()).is_some() {
            self.apply(&state);
        }
    }

    /// Wakes the progress thread now. Unlike an engine's waker, this reaches no other thread.
    pub fn fire(&self) {
        let mut state = self.state();
        state.is_fired = true;
        self.apply(&state);
    }

    /// Clears an expiry, and says whether the tick has ended.
    pub fn acknowledge(&self) -> bool {
        let mut state = self.state();
        let has_ended = state.tick_end.take_if(|end| Instant::now() >= *end).is_some();
        state.is_fired = false;
        self.apply(&state);
        has_ended
    }
}

impl AsFd for Watchdog {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.timer.as_fd()
    }
}

#[cfg(all(test, not(loom)))]
mod tests {
    use super::*;

    #[test]
    fn a_tick_ends_on_time_however_often_the_timer_is_fired() {
        let (watchdog, tick, start) =
            (Watchdog::new().unwrap(), Duration::from_millis(5), Instant::now());
        loop {
            watchdog.start(tick);
            watchdog.fire();
            if watchdog.acknowledge() {
                break assert!(start.elapsed() >= tick);
            }
            assert!(start.elapsed() < Duration::from_secs(10), "the tick has never ended");
        }
    }
}
