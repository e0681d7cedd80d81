//! The consumer delays up to 2 µs to batch its reads and avoid cache-line bouncing.
//!
//! A responder that takes each fragment as it is written also takes that cache line, and the next
//! few, from the writer. Between distant cores that halves the rate.

use crate::backoff::AdaptiveBackoff;
use crate::transport::shm::{ResponderRing, Tag};
use bnxt_re_os::sync::tuning::{BATCH_LEAD, YIELD_PERIOD};
use std::time::Instant;

/// A wait counts as useful if it ends with this many fragments, and more could have come.
const WORTHWHILE: u32 = 3;
/// Longer fragments share no cache lines to speak of.
const LONGEST: u16 = 4096;

#[derive(Default)]
pub struct Batching {
    /// The link's count of served fragments at the start of the last batch.
    served_before: u32,
    backoff: AdaptiveBackoff,
}

/// The short last fragment of a long message does not count: those never form a backlog.
#[inline]
fn is_small_message(tag: Tag) -> bool {
    tag.length() <= LONGEST && (tag.first() || tag.datagram())
}

/// The backlog to wait for before a batch that starts with `next`, if any.
#[inline]
fn backlog_wanted(next: Tag, last_batch: u32) -> Option<u32> {
    let lead = match next.signalled() {
        false => BATCH_LEAD,
        // The peer is waiting for each request that it sends alone.
        true if last_batch < 2 => return None,
        // A stream of signalled requests has fewer outstanding.
        true => BATCH_LEAD / 2,
    };
    (last_batch < lead && is_small_message(next) && !next.kind().fetches()).then_some(lead)
}

impl Batching {
    /// Waits briefly before a batch that starts with `next`, if the last batch was small.
    #[inline]
    pub fn delay(&mut self, ring: &ResponderRing, next: Tag) {
        let last_batch = ring.served().wrapping_sub(self.served_before);
        self.served_before = ring.served();
        if let Some(lead) = backlog_wanted(next, last_batch)
            && !ring.has_backlog(lead)
            && self.backoff.should_wait()
        {
            self.wait(ring, lead);
        }
    }

    #[inline(never)]
    fn wait(&mut self, ring: &ResponderRing, lead: u32) {
        let start = Instant::now();
        while !ring.has_backlog(lead) && start.elapsed() < YIELD_PERIOD {
            std::hint::spin_loop();
        }
        let has_paid = ring.has_backlog(lead) || {
            let backlog = (0..lead).take_while(|&at| ring.has_backlog(at + 1)).count() as u32;
            backlog >= WORTHWHILE && !ring.hint_ahead(backlog - 1).is_awaited()
        };
        self.backoff.note(has_paid);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_whole_small_messages_are_waited_on() {
        let short = Tag::new().with_length(993).with_last(true);
        assert!(is_small_message(short.with_first(true)));
        assert!(is_small_message(short.with_datagram(true)));
        assert!(!is_small_message(short));
        assert!(!is_small_message(short.with_first(true).with_length(LONGEST + 1)));
    }

    #[test]
    fn a_request_that_may_be_awaited_is_held_up_only_in_a_stream() {
        let plain = Tag::new().with_first(true).with_length(700);
        let signalled = plain.with_signalled(true);
        assert_eq!(
            [1, 2, 16].map(|batch| backlog_wanted(signalled, batch)),
            [None, Some(16), None]
        );
        assert_eq!(
            [1, 16, 32].map(|batch| backlog_wanted(plain, batch)),
            [Some(32), Some(32), None]
        );
        assert_eq!(backlog_wanted(plain.with_kind(bnxt_re_hw::WqeType::RDMA_READ), 2), None);
    }
}
