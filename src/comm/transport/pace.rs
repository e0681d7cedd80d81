//! Telling a stream of sends, which is worth coalescing, from messages that somebody waits for.

use std::time::{Duration, Instant};

const SAMPLE: u32 = 8;
/// A sample this quick, besides its copying, is limited by the cost of sending.
const QUICK: Duration = Duration::from_micros(4);
const BYTES_PER_NANOSECOND: usize = 4;

/// Watches one endpoint's bursts: the sends between two turns of the engine.
#[derive(Default)]
pub struct Pace {
    turn: u32,
    sends: u32,
    sampled: Option<Instant>,
    is_streaming: bool,
}

impl Pace {
    /// Counts a send of `length` bytes, and says whether it should wait for others. A burst's
    /// first never does.
    #[inline(always)]
    pub fn holds_back(&mut self, turn: u32, length: usize) -> bool {
        if self.turn != turn {
            self.is_streaming &= self.sends >= 2 * SAMPLE;
            (self.turn, self.sends) = (turn, 0);
        }
        self.sends = self.sends.saturating_add(1);
        if self.sends.is_multiple_of(SAMPLE) && (!self.is_streaming || self.sends <= 2 * SAMPLE) {
            self.sample(length);
        }
        self.is_streaming && self.sends > 1
    }

    /// Whether this burst has been found to be a stream, so that its sends need no counting.
    #[inline(always)]
    pub fn is_steady(&self, turn: u32) -> bool {
        self.turn == turn && self.is_streaming && self.sends >= 2 * SAMPLE
    }

    #[cold]
    fn sample(&mut self, length: usize) {
        let copying = Duration::from_nanos((length / BYTES_PER_NANOSECOND) as u64) * SAMPLE;
        let now = Instant::now();
        if let Some(before) = self.sampled.replace(now).filter(|_| self.sends > SAMPLE) {
            self.is_streaming = now - before < QUICK + copying;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_paced_sender_and_a_ping_pong_are_never_held_back() {
        let mut pace = Pace::default();
        for _ in 0..100 {
            std::thread::sleep(Duration::from_micros(1));
            assert!(!pace.holds_back(0, 8));
        }
        pace.is_streaming = true;
        assert!((1..100).all(|turn| !pace.holds_back(turn, 8)));
    }
}
