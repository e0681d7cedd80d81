//! The constants that decide when a thread spins, yields or sleeps.

use std::time::Duration;

/// The longest spin. Waking a thread on an idle core takes up to 50 µs, so this outlasts the reply
/// of a peer that was asleep. Linux's haltpoll uses 200 µs.
pub const MAX_SPIN: Duration = Duration::from_micros(100);

/// A spinning thread yields this often. That is longer than a round trip, so a peer on another core
/// answers first. It is also about what a yield costs if the core changes hands.
pub const YIELD_PERIOD: Duration = Duration::from_micros(2);

/// The scheduler's shortest time slice. Polling mode lasts this long without a poll, and a yield
/// that takes longer has met a CPU-bound neighbour.
pub const TICK: Duration = Duration::from_millis(1);

/// The longest that polling mode lasts without a poll, however oversubscribed the core is. It is a
/// quarter of the usual local ACK timeout.
pub const MAX_TICK: Duration = Duration::from_millis(16);

/// The longest pause in yielding to a CPU-bound neighbour, which then costs about 1% of the time.
pub const MAX_YIELD_PAUSE: Duration = Duration::from_millis(256);

/// Events of one kind that justify a change of mode which costs a few system calls to undo. A recent
/// maximum decays over as many.
pub const STREAK: u8 = 16;

/// Useful polls that begin polling mode, if no CQ has been armed. With many more, the progress thread
/// wakes first. It can then keep the CQ from ever being empty, and contend with every post.
pub const FIRST_POLLS: u8 = 2;

/// A wait that has stopped paying is still tried once in this many times, in case it pays again.
/// That adds under 1% of its cost.
pub const PROBE_PERIOD: u8 = 128;

/// Looks at a ring between two reads of the clock, which takes as long as a few looks.
pub const LOOKS_PER_CLOCK: u32 = 32;

/// The backlog for which a consumer waits, to stay off the cache lines that the producer is writing.
/// With any more, a stream with the usual 128 requests outstanding would stall.
pub const BATCH_LEAD: u32 = 32;

/// How long an ACK to another host waits for a reply to carry it. A pass through the kernel's UDP
/// stack takes a third of this.
pub const ACK_DELAY: Duration = Duration::from_micros(10);
