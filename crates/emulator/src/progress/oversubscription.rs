//! Oversubscription: a thread whose polls find nothing cannot sleep, so it yields its core. The
//! yield's length shows how many others want that core.

use crate::cq::notification;
use bnxt_re_os::sync::tuning::{MAX_SPIN, MAX_TICK, STREAK, TICK, YIELD_PERIOD};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

/// What the yields of an engine's pollers have shown, in nanoseconds. Racing threads may lose an
/// update.
#[derive(Default)]
pub struct Oversubscription {
    yield_period: AtomicU64,
    /// The longest recent yield.
    away: AtomicU64,
}

impl Oversubscription {
    /// How long polls may find nothing before the next yield.
    pub fn yield_period(&self) -> Duration {
        Duration::from_nanos(self.yield_period.load(Relaxed))
    }

    /// The watchdog's period. Each thread that shares the core has a watchdog too, so the period
    /// grows with the yields, and the ticks' total cost does not.
    pub fn tick(&self) -> Duration {
        let away = Duration::from_nanos(self.away.load(Relaxed));
        TICK.mul_f32(away.div_duration_f32(MAX_SPIN)).clamp(TICK, MAX_TICK)
    }

    pub fn note_yield(&self, away: Duration) {
        let before = self.away.load(Relaxed);
        let decayed = before - before / u64::from(STREAK);
        self.away.store((away.min(MAX_TICK).as_nanos() as u64).max(decayed), Relaxed);
    }

    /// Yields the core, and says whether another thread took it.
    pub fn yield_to_others(&self) -> bool {
        let away = yield_core();
        self.note_yield(away);
        // A peer on this core soon yields back. A CPU-bound neighbour keeps the core, and must not be
        // given it at every message.
        let period = match away > YIELD_PERIOD {
            true => YIELD_PERIOD.mul_f32(away.div_duration_f32(TICK)),
            false => self.yield_period() + YIELD_PERIOD / 4,
        };
        self.yield_period.store(period.min(MAX_SPIN / 4).as_nanos() as u64, Relaxed);
        away > YIELD_PERIOD
    }
}

/// Yields, and gives the time that this took.
pub fn yield_core() -> Duration {
    notification::notify_now();
    let start = Instant::now();
    std::thread::yield_now();
    start.elapsed()
}
