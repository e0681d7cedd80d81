//! Moving the progress thread off the core of a peer that keeps waking it.
//!
//! The scheduler may wake a thread on its waker's core though another is idle. The two threads then
//! take turns there, and since only one is ever runnable, the load balancer moves neither.

use crate::backoff::AdaptiveBackoff;
use nix::sched::{sched_getaffinity, sched_setaffinity};
use nix::unistd::Pid;
use std::time::{Duration, Instant};

/// The thread moves after this many wake-ups from its own core, each this soon after the last.
const STREAK: u32 = 4;
const SOON: Duration = Duration::from_micros(200);
/// A move counts as useful if no other is needed within this time.
const LASTING: Duration = Duration::from_millis(2);

#[derive(Default)]
pub struct Migration {
    last_wake: Option<Instant>,
    streak: u32,
    /// When it last moved, until that move has been counted as useful or not.
    moved: Option<Instant>,
    backoff: AdaptiveBackoff,
}

impl Migration {
    /// Counts a wake-up that came from this thread's own core, and says whether to leave it.
    pub fn is_due(&mut self, now: Instant) -> bool {
        let is_soon = self.last_wake.replace(now).is_some_and(|last| now - last < SOON);
        self.streak = if is_soon { self.streak % STREAK + 1 } else { 1 };
        if self.streak != STREAK {
            return false;
        }
        if let Some(moved) = self.moved {
            self.backoff.note(now - moved >= LASTING);
        }
        self.moved = self.backoff.should_wait().then_some(now);
        self.moved.is_some()
    }

    /// Ends a move. One that had to wait for a busy core counts as a failure.
    pub fn arrive(&mut self, now: Instant) {
        if self.moved.replace(now).is_some_and(|left| now - left >= SOON) {
            self.backoff.note(false);
            self.moved = None;
        }
    }
}

/// Migrates to any other core that this thread may use, and then restores its affinity.
pub fn leave(core: usize) -> nix::Result<()> {
    let this_thread = Pid::from_raw(0);
    let allowed = sched_getaffinity(this_thread)?;
    let mut others = allowed;
    others.unset(core)?;
    sched_setaffinity(this_thread, &others)?;
    // An affinity that somebody else has set meanwhile is kept.
    if sched_getaffinity(this_thread)? == others {
        sched_setaffinity(this_thread, &allowed)?;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;
    use nix::sched::{CpuSet, sched_getcpu};

    /// The moves in 1,000 streaks, with these times between wake-ups, between streaks and for a move.
    fn moves(apart: Duration, rest: Duration, journey: Duration) -> usize {
        let (mut migration, start) = (Migration::default(), Instant::now());
        let times = (0..1000 * STREAK).map(|wake| start + wake * apart + wake / STREAK * rest);
        times
            .filter(|&now| migration.is_due(now).then(|| migration.arrive(now + journey)).is_some())
            .count()
    }

    #[test]
    fn it_moves_for_a_stream_and_ever_less_often_if_that_does_not_pay() {
        let none = Duration::ZERO;
        assert_eq!(moves(SOON, none, none), 0);
        assert_eq!(moves(SOON / 2, LASTING, none), 1000);
        assert!((1..15).contains(&moves(SOON / 2, none, none)));
        assert!((1..15).contains(&moves(SOON / 2, 2 * LASTING, LASTING)));
    }

    #[test]
    fn it_leaves_its_core_if_it_may_use_another_and_keeps_its_affinity() {
        let before = sched_getaffinity(Pid::from_raw(0)).unwrap();
        let cores = (0..CpuSet::count()).filter(|&core| before.is_set(core).unwrap()).count();
        // The scheduler may bring it back before it has looked.
        let has_left = |_: &u32| {
            let core = sched_getcpu().unwrap();
            leave(core).is_ok() && sched_getcpu().unwrap() != core
        };
        let departures = (0..20).filter(has_left).count();
        assert_eq!(departures > 10, cores > 1);
        assert_eq!(sched_getaffinity(Pid::from_raw(0)).unwrap(), before);
    }
}
