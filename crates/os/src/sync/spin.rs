//! Each thread's adaptive spin budget, for every wait that can end in a sleep.

use super::tuning::{MAX_SPIN, MAX_YIELD_PAUSE, PROBE_PERIOD, STREAK, TICK, YIELD_PERIOD};
use std::cell::Cell;
use std::time::{Duration, Instant};

thread_local! {
    /// It is empty during a spin, so that a nested one only looks once.
    static BUDGET: Cell<Option<SpinBudget>> = const { Cell::new(Some(SpinBudget::FULL)) };
    /// During the look that follows a long yield, the peers that have sent something.
    static READY_PEERS: Cell<Option<usize>> = const { Cell::new(None) };
}

/// Calls `look` at least once, until it finds something, this thread's budget is spent or `deadline`
/// passes. Its argument is true at first and then once in each [`YIELD_PERIOD`], for costly checks.
pub fn spin<T>(deadline: Option<Instant>, mut look: impl FnMut(bool) -> Option<T>) -> Option<T> {
    let mut taken = Taken(BUDGET.take());
    look(true).or_else(|| taken.0.as_mut().filter(|_| !cfg!(loom))?.spin(deadline, look))
}

/// Runs `act` with no budget, for a thread that holds a lock or has spun already.
pub fn without_spinning<T>(act: impl FnOnce() -> T) -> T {
    let _taken = Taken(BUDGET.take());
    act()
}

/// Whether this thread is inside [`spin`], which does the yielding.
pub fn is_spinning() -> bool {
    BUDGET.get().is_none()
}

/// Tells a spin how many peers have sent something, if it is asking. They share the cost of its last
/// yield, since each of them would otherwise have had to wake this thread.
pub fn note_ready_peers(count: impl FnOnce() -> usize) {
    READY_PEERS.set(READY_PEERS.get().map(|known| known + count()));
}

/// How long the last yield of this thread's spins took.
pub fn last_yield() -> Duration {
    BUDGET.get().map_or(Duration::ZERO, |budget| budget.last_yield)
}

/// Puts the thread's budget back, even after a panic.
struct Taken(Option<SpinBudget>);

impl Drop for Taken {
    fn drop(&mut self) {
        BUDGET.set(self.0);
    }
}

/// Grows when a spin finds what it waits for, and halves when it does not.
#[derive(Clone, Copy)]
struct SpinBudget {
    budget: Duration,
    waits_since_probe: u8,
    /// The most peers that were ready after a recent yield.
    peers: u32,
    last_yield: Duration,
    /// When yields resume after a CPU-bound neighbour, and how long that pause is. A thread that
    /// sleeps instead of yielding preempts that neighbour when it is woken.
    yield_pause: Option<(Instant, Duration)>,
}

impl SpinBudget {
    const FULL: Self = Self {
        budget: MAX_SPIN,
        waits_since_probe: 0,
        peers: 0,
        last_yield: Duration::ZERO,
        yield_pause: None,
    };

    /// The time for which the next wait spins.
    fn next_budget(&mut self) -> Duration {
        if self.budget >= YIELD_PERIOD {
            return self.budget;
        }
        self.waits_since_probe = (self.waits_since_probe + 1) % PROBE_PERIOD;
        if self.waits_since_probe == 0 { MAX_SPIN } else { Duration::ZERO }
    }

    /// Growth is slower than decay, so a thread whose waits fail by turns soon spins only for as
    /// long as its quick ones take.
    fn note_outcome(&mut self, found_after: Option<Duration>) {
        self.budget = match found_after {
            Some(spent) => (self.budget + self.budget / 8).max(2 * spent + YIELD_PERIOD),
            None => self.budget / 2,
        }
        .min(MAX_SPIN);
    }

    /// Gives the yield's cost for each peer that it has spared a wake-up.
    fn note_yield(&mut self, start: Instant, away: Duration, ready_peers: usize) -> Duration {
        let decayed = self.peers - self.peers.div_ceil(STREAK.into());
        self.peers = decayed.max(ready_peers as u32);
        let cost = away / self.peers.max(1);
        if cost > TICK {
            // A peer that is starting up looks like a neighbour too, so the first pause is short.
            let recent = self.yield_pause.filter(|&(resumed, pause)| start < resumed + pause);
            let pause = recent.map_or(TICK, |(_, pause)| 4 * pause).min(MAX_YIELD_PAUSE);
            self.yield_pause = Some((start + away + pause, pause));
        }
        cost
    }

    fn may_yield(&self, now: Instant) -> bool {
        self.yield_pause.is_none_or(|(resumed, _)| now >= resumed)
    }

    fn spin<T>(
        &mut self,
        deadline: Option<Instant>,
        mut look: impl FnMut(bool) -> Option<T>,
    ) -> Option<T> {
        let (budget, mut now) = (self.next_budget(), Instant::now());
        // Threads that share a core and have all begun to sleep would otherwise never stop.
        let mut owes_yield = self.may_yield(now);
        let (mut spent, mut next_yield) = (Duration::ZERO, YIELD_PERIOD.min(budget));
        let mut is_first = true;
        while spent < budget || owes_yield {
            if deadline.is_some_and(|deadline| now >= deadline) {
                return None;
            }
            // A look comes before the first yield, so that a waiter is in polling mode by then. If
            // the last yield let another thread run, that may be the one which is awaited.
            let is_due = !std::mem::take(&mut is_first)
                && (spent >= next_yield || self.last_yield > YIELD_PERIOD);
            let (start, yields) = (now, is_due && self.may_yield(now));
            if yields {
                std::thread::yield_now();
                (now, owes_yield) = (Instant::now(), false);
                self.last_yield = now - start;
                READY_PEERS.set((self.last_yield > YIELD_PERIOD).then_some(0));
            }
            let found = look(is_due);
            if yields {
                // Among many runnable threads, spinners take the share of the one that they await.
                spent += self.note_yield(start, now - start, READY_PEERS.take().unwrap_or(0));
            }
            if found.is_some() {
                self.note_outcome((spent < MAX_SPIN).then_some(spent));
                return found;
            }
            if is_due {
                next_yield = spent + YIELD_PERIOD;
            }
            let start = std::mem::replace(&mut now, Instant::now());
            spent += now - start;
        }
        self.note_outcome(None);
        None
    }
}

#[cfg(all(test, not(loom)))]
mod tests {
    use super::*;

    /// The total spin of 6,400 waits, whose results come after each of these times in turn.
    fn spun(arrivals: &[Duration]) -> (Duration, usize) {
        let (mut spin, mut total, mut found) = (SpinBudget::FULL, Duration::ZERO, 0);
        for &arrival in arrivals.iter().cycle().take(6400) {
            let budget = spin.next_budget();
            spin.note_outcome((arrival < budget).then_some(arrival));
            (total, found) = (total + arrival.min(budget), found + usize::from(arrival < budget));
        }
        (total, found)
    }

    #[test]
    fn quick_results_are_all_spun_for_and_slow_ones_cost_little() {
        let [quick, steady, slow] = [1, 20, 1000].map(Duration::from_micros);
        assert_eq!(spun(&[steady]).1, 6400);
        assert!(spun(&[slow]).0 < 6400 * quick);
        let (total, found) = spun(&[quick, slow]);
        assert!(found == 3200 && total < 6400 * 3 * quick, "{total:?}, {found}");
    }

    #[test]
    fn a_budget_that_has_run_out_comes_back() {
        let mut spin = SpinBudget::FULL;
        (0..20).for_each(|_| spin.note_outcome(None));
        assert_eq!((1..=u8::MAX).find(|_| spin.next_budget() == MAX_SPIN), Some(PROBE_PERIOD));
        spin.note_outcome(Some(MAX_SPIN / 2));
        assert_eq!(spin.next_budget(), MAX_SPIN);
    }

    #[test]
    fn yields_pause_for_longer_while_a_neighbour_stays() {
        let (mut spin, slice, start) = (SpinBudget::FULL, 3 * TICK, Instant::now());
        let mut pause_after = |rest| {
            spin.note_yield(spin.yield_pause.map_or(start, |it| it.0) + rest, slice, 1);
            spin.yield_pause.unwrap().1.as_millis()
        };
        assert_eq!([Duration::ZERO; 6].map(&mut pause_after), [1, 4, 16, 64, 256, 256]);
        assert_eq!(pause_after(MAX_YIELD_PAUSE), 1);
    }

    #[test]
    fn a_long_yield_to_many_peers_is_not_taken_for_a_neighbour() {
        let (mut spin, slice, now) = (SpinBudget::FULL, 3 * TICK, Instant::now());
        assert_eq!(spin.note_yield(now, slice, 60), slice / 60);
        assert_eq!(spin.note_yield(now, slice, 1), slice / 56);
        assert!(spin.may_yield(now));
        (0..40).for_each(|_| _ = spin.note_yield(now, slice, 1));
        assert!(!spin.may_yield(now));
    }
}
