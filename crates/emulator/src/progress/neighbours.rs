//! Detecting a CPU-bound neighbour: a thread on the same core that keeps a whole time slice after
//! each yield.
//!
//! A program that only polls must yield all the same, or a peer on its core would wait as long. One
//! that can sleep does better to sleep, since the scheduler lets a waking thread in at once.

use bnxt_re_os::sync::{Mutex, lock};
use std::cell::Cell;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU32, AtomicU64};
use std::time::{Duration, Instant};

/// A yield is long if it outlasts both the shortest time slice and what the peers on all links
/// could take.
const SHORTEST_SLICE: Duration = Duration::from_millis(1);
const PER_LINK: Duration = Duration::from_micros(200);
/// A neighbour makes most yields long. One long yield after this many short ones is ignored.
const SHORT_RUN: u32 = 8;
/// For how long a neighbour is remembered. A peer that is starting up looks like one too, so the
/// time is short at first, and grows each time that a neighbour reappears soon after it.
const SHORTEST_MEMORY: Duration = Duration::from_millis(4);
const LONGEST_MEMORY: Duration = Duration::from_millis(256);
const GROWTH: u32 = 4;
const SOON: Duration = Duration::from_millis(50);

/// More lock waits than a thread that sleeps makes between two armings. A thread that makes more is
/// only polling.
const SPARED_WAITS: u32 = 128;

thread_local! {
    /// How many more waits for an engine's lock this thread makes without yielding.
    static SPARED: Cell<u32> = const { Cell::new(0) };
}

/// What a NIC's yields have shown. Racing threads may lose an update.
pub struct CpuBoundNeighbours {
    epoch: Instant,
    /// Nanoseconds from the epoch until the last neighbour is forgotten, or zero once it has been.
    until: AtomicU64,
    /// Yields since the last long one.
    short_yields: AtomicU32,
    /// When a neighbour was last seen, and for how long it was to be remembered.
    last: Mutex<(Instant, Duration)>,
}

impl CpuBoundNeighbours {
    pub fn new(epoch: Instant) -> Self {
        Self {
            epoch,
            until: 0.into(),
            short_yields: SHORT_RUN.into(),
            last: Mutex::new((epoch, Duration::ZERO)),
        }
    }

    /// Records a yield that began at `start`, by an engine with this many links.
    pub fn note_yield(&self, start: Instant, away: Duration, links: usize) {
        let since_long = self.short_yields.load(Relaxed);
        let is_long = away > SHORTEST_SLICE.max(PER_LINK * links as u32);
        self.short_yields.store(if is_long { 0 } else { since_long.saturating_add(1) }, Relaxed);
        if is_long && since_long < SHORT_RUN {
            let (met, memory) = &mut *lock(&self.last);
            *memory = match (start - *met).checked_sub(*memory) {
                None => *memory,
                Some(since) if since < SOON => {
                    (*memory * GROWTH).clamp(SHORTEST_MEMORY, LONGEST_MEMORY)
                }
                Some(_) => SHORTEST_MEMORY,
            };
            *met = start + away;
            self.until.store((*met + *memory - self.epoch).as_nanos() as u64, Relaxed);
        }
    }

    /// Whether a neighbour has lately had the core.
    pub fn is_present(&self, now: impl FnOnce() -> Instant) -> bool {
        let until = self.until.load(Relaxed);
        let is_over = until != 0 && now() - self.epoch >= Duration::from_nanos(until);
        if is_over {
            self.until.store(0, Relaxed);
        }
        until != 0 && !is_over
    }

    /// The same, for a thread that is able to sleep. If so, the thread skips its next yields.
    pub fn should_sleep_instead(&self, now: impl FnOnce() -> Instant) -> bool {
        let is_present = self.is_present(now);
        SPARED.set(if is_present { SPARED_WAITS } else { 0 });
        is_present
    }
}

/// Whether this thread skips the yield that ends its poll budget. It will not skip the next.
pub fn skip_yield() -> bool {
    SPARED.take() != 0
}

/// Whether this thread skips a yield to the holder of an engine's lock.
pub fn skip_lock_yield() -> bool {
    SPARED.replace(SPARED.get().saturating_sub(1)) != 0
}

#[cfg(all(test, not(loom)))]
mod tests {
    use super::*;

    const SLICE: Duration = Duration::from_millis(3);

    /// How many milliseconds each of these yields is remembered for. Each comes `rest` after that.
    fn memories<const N: usize>(away: Duration, links: usize, rest: Duration) -> [u32; N] {
        let mut now = Instant::now();
        let neighbours = CpuBoundNeighbours::new(now);
        [(); N].map(|()| {
            neighbours.note_yield(now, away, links);
            let after = |millis: u32| now + away + Duration::from_millis(millis.into());
            let millis = (0..).find(|&millis| !neighbours.is_present(|| after(millis))).unwrap();
            now = after(millis) + rest;
            millis
        })
    }

    #[test]
    fn a_neighbour_that_keeps_coming_back_is_remembered_for_longer() {
        assert_eq!(memories(SLICE, 2, SLICE), [0, 4, 16, 64, 256, 256]);
        assert_eq!(memories(SLICE, 2, SOON), [0, 4, 4]);
    }

    #[test]
    fn peers_are_no_neighbour_and_a_slow_start_is_soon_forgotten() {
        assert_eq!(memories(SLICE, 126, SLICE), [0, 0]);
        assert_eq!(memories(SHORTEST_SLICE, 0, SLICE), [0, 0]);
        let (start, away) = (Instant::now(), 20 * SLICE);
        let neighbours = CpuBoundNeighbours::new(start);
        (0..5).for_each(|nth| neighbours.note_yield(start + nth * away, away, 2));
        assert!(!neighbours.is_present(|| start + 5 * away + SHORTEST_MEMORY));
    }

    #[test]
    fn long_yields_among_many_short_ones_are_no_neighbour() {
        let start = Instant::now();
        let neighbours = CpuBoundNeighbours::new(start);
        for short in [SHORT_RUN, SHORT_RUN, SHORT_RUN - 1] {
            (0..short).for_each(|_| neighbours.note_yield(start, PER_LINK, 2));
            neighbours.note_yield(start, SLICE, 2);
            assert_eq!(neighbours.is_present(|| start + SLICE), short < SHORT_RUN);
        }
    }

    #[test]
    fn only_a_sleeper_beside_a_neighbour_skips_yields_and_not_for_long() {
        let start = Instant::now();
        let neighbours = CpuBoundNeighbours::new(start);
        assert!(!neighbours.should_sleep_instead(|| start) && !skip_yield());
        (0..2).for_each(|_| neighbours.note_yield(start, SLICE, 2));
        assert!(!skip_yield() && !skip_lock_yield());
        assert!(neighbours.should_sleep_instead(|| start + SLICE));
        assert!(!std::thread::spawn(skip_yield).join().unwrap());
        assert_eq!([skip_yield(), skip_yield()], [true, false]);
        assert!(neighbours.should_sleep_instead(|| start + SLICE));
        assert_eq!((0..1000).take_while(|_| skip_lock_yield()).count(), SPARED_WAITS as usize);
    }
}
