//! Oversubscription: a thread whose polls find nothing yields its core, and learns from the yield's
//! length how many others want it.

use super::neighbours::{self, CpuBoundNeighbours};
use crate::cq::notification;
use std::sync::atomic::{AtomicU32, AtomicUsize, Ordering::Relaxed};
use std::time::{Duration, Instant};

/// The empty polls between two yields. They take a few microseconds, which is longer than a round
/// trip.
pub const POLL_BUDGET: u32 = 512;
/// The smallest budget, for when the last yield showed that another thread wants this core.
const MIN_POLL_BUDGET: u32 = 8;
/// A yield that takes longer than this has let another thread run.
const BARE_YIELD: Duration = Duration::from_nanos(1200);
/// One that takes longer than this has let many run.
const SEVERE_MICROS: u32 = 500;
const LONGEST_TICK_MILLIS: u32 = 16;
/// A signal handler may leave a yield for good, so the watchdog waits only this many ticks for one.
const GRACE_TICKS: u32 = 8;

/// What the yields of an engine's pollers have shown. Racing threads may lose an update.
pub struct Oversubscription {
    poll_budget: AtomicU32,
    /// The longest recent yield.
    micros_away: AtomicU32,
    /// While a poll is yielding, the ticks for which polling mode will still not expire.
    grace_ticks: AtomicU32,
    /// The engine's count of links at the last yield.
    links: AtomicUsize,
}

impl Oversubscription {
    pub fn new() -> Self {
        let (micros_away, grace_ticks, links) = Default::default();
        Self { poll_budget: POLL_BUDGET.into(), micros_away, grace_ticks, links }
    }

    #[inline]
    pub fn poll_budget(&self) -> u32 {
        self.poll_budget.load(Relaxed)
    }

    pub fn is_severe(&self) -> bool {
        self.micros_away.load(Relaxed) > SEVERE_MICROS
    }

    /// Whether a poll is waiting to get its core back, and so will look again. Each call uses up a
    /// grace tick.
    pub fn is_yielding(&self) -> bool {
        self.grace_ticks.fetch_update(Relaxed, Relaxed, |left| left.checked_sub(1)).is_ok()
    }

    /// The watchdog's period: how long a program that polls all it can may go without a poll.
    pub fn tick_millis(&self) -> u8 {
        (2 * (self.micros_away.load(Relaxed) / 1000)).clamp(1, LONGEST_TICK_MILLIS) as u8
    }

    /// Halves the longest recent yield, since the program has stopped polling.
    pub fn decay(&self) {
        self.micros_away.store(self.micros_away.load(Relaxed) / 2, Relaxed);
    }

    /// Yields, and gives the time that this took.
    pub fn yield_core(&self, neighbours: &CpuBoundNeighbours) -> Duration {
        notification::notify_now();
        let start = Instant::now();
        std::thread::yield_now();
        let away = start.elapsed();
        neighbours.note_yield(start, away, self.links.load(Relaxed));
        away
    }

    /// Yields the core, and says whether another thread took it.
    pub fn yield_to_others(
        &self,
        links: usize,
        neighbours: &CpuBoundNeighbours,
        on_return: impl FnOnce(),
    ) -> bool {
        self.links.store(links, Relaxed);
        if neighbours::skip_yield() {
            self.poll_budget.store(POLL_BUDGET, Relaxed);
            return false;
        }
        self.grace_ticks.store(GRACE_TICKS, Relaxed);
        let away = self.yield_core(neighbours);
        on_return();
        self.grace_ticks.store(0, Relaxed);
        let before = self.micros_away.load(Relaxed);
        let micros = away.as_micros().min(1000 * u128::from(LONGEST_TICK_MILLIS)) as u32;
        self.micros_away.store(micros.max(before - before.div_ceil(16)), Relaxed);
        // The scheduler does not always switch when it could, so one quick return proves little.
        let longer = (self.poll_budget() * 5 / 4).min(POLL_BUDGET);
        let is_oversubscribed = away > BARE_YIELD;
        // One look at a link for each microsecond of the yield adds about 1% to it. A peer on this
        // core soon yields back, but a CPU-bound neighbour keeps the core, and must not be given it
        // at every message.
        let in_proportion = (micros / links.max(1) as u32).clamp(MIN_POLL_BUDGET, POLL_BUDGET);
        self.poll_budget.store(if is_oversubscribed { in_proportion } else { longer }, Relaxed);
        is_oversubscribed
    }
}
