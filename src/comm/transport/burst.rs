//! Tells a stream of sends, which is worth coalescing, from latency-sensitive messages.

use std::time::{Duration, Instant};

const SAMPLE_SENDS: u32 = 8;
/// The send of each sample whose post is timed.
const TIMED_SEND: u32 = 7;
/// If a sample takes less than this, not counting copies, the cost of posting limits the sender.
const STREAM_SAMPLE_TIME: Duration = Duration::from_micros(4);
const BYTES_PER_NANOSECOND: usize = 4;

/// Measures one endpoint's bursts. A burst is the sends between two progress passes.
#[derive(Default)]
pub struct BurstDetector {
    pass: u32,
    sends: u32,
    sampled: Option<Instant>,
    is_streaming: bool,
    /// How long two recent posts took. The shorter counts, since either may have been preempted.
    post_times: [Duration; 2],
}

impl BurstDetector {
    /// Counts a send of `length` bytes, and says whether to coalesce it with later ones. The first
    /// send of a burst always leaves at once.
    pub fn should_coalesce(&mut self, pass: u32, length: usize) -> bool {
        if self.pass != pass {
            self.is_streaming &= self.sends >= 2 * SAMPLE_SENDS;
            (self.pass, self.sends) = (pass, 0);
        }
        self.sends = self.sends.saturating_add(1);
        if self.sends.is_multiple_of(SAMPLE_SENDS)
            && (!self.is_streaming || self.sends <= 2 * SAMPLE_SENDS)
        {
            self.sample(length);
        }
        self.is_streaming && self.sends > 1
    }

    /// Whether the current burst is known to be a stream, so that its sends need no counting.
    pub fn is_steady(&self, pass: u32) -> bool {
        self.pass == pass && self.is_streaming && self.sends >= 2 * SAMPLE_SENDS
    }

    /// Whether to time the post of the send that was just counted.
    pub fn wants_post_time(&self) -> bool {
        if self.is_streaming { self.sends == 1 } else { self.sends % SAMPLE_SENDS == TIMED_SEND }
    }

    pub fn note_post_time(&mut self, time: Duration) {
        self.post_times = [time, self.post_times[0]];
    }

    #[cold]
    fn sample(&mut self, length: usize) {
        let copying = Duration::from_nanos((length / BYTES_PER_NANOSECOND) as u64) * SAMPLE_SENDS;
        let now = Instant::now();
        if let Some(before) = self.sampled.replace(now).filter(|_| self.sends > SAMPLE_SENDS) {
            // Where a post is slow, as when it is a system call, it limits slower senders too.
            let posting = self.post_times[0].min(self.post_times[1]) * SAMPLE_SENDS;
            self.is_streaming = now - before < (STREAM_SAMPLE_TIME + copying).max(2 * posting);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_paced_sender_and_a_ping_pong_are_never_held_back() {
        let mut burst = BurstDetector::default();
        for _ in 0..100 {
            std::thread::sleep(Duration::from_micros(1));
            assert!(!burst.should_coalesce(0, 8));
        }
        burst.is_streaming = true;
        assert!((1..100).all(|pass| !burst.should_coalesce(pass, 8)));
    }

    #[test]
    fn a_sender_that_slow_posts_limit_is_a_stream() {
        let streams_with = |post_times: [u64; 2]| {
            let mut burst = BurstDetector::default();
            post_times.iter().for_each(|&time| burst.note_post_time(Duration::from_secs(time)));
            (0..2 * SAMPLE_SENDS).any(|_| {
                std::thread::sleep(Duration::from_micros(10));
                burst.should_coalesce(0, 8)
            })
        };
        assert_eq!([[1, 1], [0, 1], [1, 0]].map(streams_with), [true, false, false]);
    }
}
