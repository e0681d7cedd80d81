//! Sharing a core: a thread that polls in vain yields it, and learns how many others want it.

use super::bells;
use super::hogs::{self, Hogs};
use std::sync::atomic::{AtomicU32, AtomicUsize, Ordering::Relaxed};
use std::time::{Duration, Instant};

/// Empty polls between idle spells: a few microseconds, so longer than a round trip.
pub const POLLS_PER_SPELL: u32 = 512;
/// The fewest, when the last spell showed that another thread wants this core.
const LEAST_POLLS_PER_SPELL: u32 = 8;
/// A yield that takes longer than this has let another thread run.
const BARE_YIELD: Duration = Duration::from_nanos(1200);
/// One that takes longer than this has let many run.
const SEVERE_MICROS: u32 = 500;
const LONGEST_TICK_MILLIS: u32 = 16;
/// A signal may take a thread away from a yield for good, so none is waited for longer than this.
const EXCUSED_TICKS: u32 = 8;

/// What the yields of an engine's pollers have shown. Racing ones may lose an update.
pub struct Crowding {
    polls_per_spell: AtomicU32,
    /// The longest recent yield.
    micros_away: AtomicU32,
    /// While a poll is giving way, the ticks for which its lease will still hold.
    excuses: AtomicU32,
    /// The engine's lanes at the last spell.
    lanes: AtomicUsize,
}

impl Crowding {
    pub fn new() -> Self {
        let (micros_away, excuses, lanes) = Default::default();
        Self { polls_per_spell: POLLS_PER_SPELL.into(), micros_away, excuses, lanes }
    }

    #[inline(always)]
    pub fn polls_per_spell(&self) -> u32 {
        self.polls_per_spell.load(Relaxed)
    }

    pub fn is_severe(&self) -> bool {
        self.micros_away.load(Relaxed) > SEVERE_MICROS
    }

    /// Whether a poll is waiting for its core, and so will look again.
    pub fn excuses_a_tick(&self) -> bool {
        self.excuses.fetch_update(Relaxed, Relaxed, |left| left.checked_sub(1)).is_ok()
    }

    /// How long a program that polls all it can may go without a poll.
    pub fn tick_millis(&self) -> u8 {
        (2 * (self.micros_away.load(Relaxed) / 1000)).clamp(1, LONGEST_TICK_MILLIS) as u8
    }

    /// Counts the long yields for less, since the program has stopped polling.
    pub fn fade(&self) {
        self.micros_away.store(self.micros_away.load(Relaxed) / 2, Relaxed);
    }

    /// Yields, and gives the time that it was away.
    pub fn yield_core(&self, hogs: &Hogs) -> Duration {
        bells::ring_owed();
        let start = Instant::now();
        std::thread::yield_now();
        let away = start.elapsed();
        hogs.note_yield(start, away, self.lanes.load(Relaxed));
        away
    }

    /// Yields the core, and says whether another thread took it.
    pub fn give_way(&self, lanes: usize, hogs: &Hogs, on_return: impl FnOnce()) -> bool {
        self.lanes.store(lanes, Relaxed);
        if hogs::spare_spell() {
            self.polls_per_spell.store(POLLS_PER_SPELL, Relaxed);
            return false;
        }
        self.excuses.store(EXCUSED_TICKS, Relaxed);
        let away = self.yield_core(hogs);
        on_return();
        self.excuses.store(0, Relaxed);
        let before = self.micros_away.load(Relaxed);
        let micros = away.as_micros().min(1000 * u128::from(LONGEST_TICK_MILLIS)) as u32;
        self.micros_away.store(micros.max(before - before.div_ceil(16)), Relaxed);
        // The scheduler does not always switch when it could, so one quick return proves little.
        let longer = (self.polls_per_spell() * 5 / 4).min(POLLS_PER_SPELL);
        let is_crowded = away > BARE_YIELD;
        // A look at a lane for each microsecond adds a hundredth. A peer on this core is soon back,
        // but a thread that only computes keeps it, and must not be given it at every message.
        let in_proportion =
            (micros / lanes.max(1) as u32).clamp(LEAST_POLLS_PER_SPELL, POLLS_PER_SPELL);
        self.polls_per_spell.store(if is_crowded { in_proportion } else { longer }, Relaxed);
        is_crowded
    }
}
