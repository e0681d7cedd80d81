//! Sharing a core: a thread that polls in vain yields it, and learns how many others want it.

use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::time::{Duration, Instant};

/// Empty polls between idle spells: a few microseconds, so longer than a round trip.
const POLLS_PER_SPELL: u32 = 512;
/// The same, when the last spell showed that another thread wants this core.
const POLLS_PER_SPELL_WHEN_CROWDED: u32 = 8;
/// A yield that takes longer than this has let another thread run.
const BARE_YIELD: Duration = Duration::from_nanos(1200);
/// One that takes longer than this has let many run.
const SEVERE_MICROS: u32 = 500;
const LONGEST_TICK_MILLIS: u32 = 16;

/// What the yields of an engine's pollers have shown. Racing ones may lose an update.
pub struct Crowding {
    polls_per_spell: AtomicU32,
    /// The longest recent yield.
    micros_away: AtomicU32,
    giving_way: AtomicU32,
}

impl Crowding {
    pub fn new() -> Self {
        let (micros_away, giving_way) = Default::default();
        Self { polls_per_spell: POLLS_PER_SPELL.into(), micros_away, giving_way }
    }

    #[inline(always)]
    pub fn polls_per_spell(&self) -> u32 {
        self.polls_per_spell.load(Relaxed)
    }

    pub fn is_severe(&self) -> bool {
        self.micros_away.load(Relaxed) > SEVERE_MICROS
    }

    /// Whether a poll is waiting for its core, and so is sure to look again.
    pub fn is_giving_way(&self) -> bool {
        self.giving_way.load(Relaxed) != 0
    }

    /// How long a program that polls all it can may go without a poll.
    pub fn tick_millis(&self) -> u8 {
        (2 * (self.micros_away.load(Relaxed) / 1000)).clamp(1, LONGEST_TICK_MILLIS) as u8
    }

    /// Counts the long yields for less, since the program has stopped polling.
    pub fn fade(&self) {
        self.micros_away.store(self.micros_away.load(Relaxed) / 2, Relaxed);
    }

    /// Yields the core, and says whether another thread took it.
    pub fn give_way(&self, on_return: impl FnOnce()) -> bool {
        let start = Instant::now();
        self.giving_way.fetch_add(1, Relaxed);
        std::thread::yield_now();
        on_return();
        self.giving_way.fetch_sub(1, Relaxed);
        let (away, before) = (start.elapsed(), self.micros_away.load(Relaxed));
        let micros = away.as_micros().min(1000 * u128::from(LONGEST_TICK_MILLIS)) as u32;
        self.micros_away.store(micros.max(before - before.div_ceil(16)), Relaxed);
        // The scheduler does not always switch when it could, so one quick return proves little.
        let longer = (self.polls_per_spell() * 5 / 4).min(POLLS_PER_SPELL);
        let is_crowded = away > BARE_YIELD;
        self.polls_per_spell
            .store(if is_crowded { POLLS_PER_SPELL_WHEN_CROWDED } else { longer }, Relaxed);
        is_crowded
    }
}
