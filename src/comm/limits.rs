//! The sizes of an endpoint's queues.

use super::{Error, Result};
use serde::{Deserialize, Serialize};
use std::ops::Range;

/// The sizes of each endpoint's queues. Every rank of a job must use the same values.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Limits {
    /// Bytes in an eager fragment: a multiple of 8, from 128 to 65,536. 16,384 by default.
    pub eager_bytes: usize,
    /// Bytes in a maximum-size fragment: a multiple of 8, from `eager_bytes` to 16 MiB. 65,536
    /// by default. A message of over four times this is written straight to its destination.
    pub max_bytes: usize,
    /// Eager fragments that a peer may have outstanding, from 1 to 127. 16 by default.
    pub eager_credits: u8,
    /// The same for maximum-size fragments. 8 by default.
    pub max_credits: u8,
    /// Slots in a busy peer's eager-RDMA ring, up to 127. 32 by default; 0 means no ring.
    pub ring_credits: u8,
    /// Requests outstanding on each connection, from 1 to 1,024. 64 by default.
    pub send_tokens: u16,
    /// Fragments that may be queued on each connection before sends block, at least 1. 16 by
    /// default.
    pub backlog: u16,
    /// Bytes of messages that a peer may leave unreceived before sends to it block, at least 1.
    /// Each message counts 64 more than its length. 16 MiB by default.
    pub unreceived_bytes: usize,
}

impl Default for Limits {
    fn default() -> Self {
        Self {
            eager_bytes: 16 << 10,
            max_bytes: 64 << 10,
            eager_credits: 16,
            max_credits: 8,
            ring_credits: 32,
            send_tokens: 64,
            backlog: 16,
            unreceived_bytes: 16 << 20,
        }
    }
}

impl Limits {
    /// A fragment also has a record's head and a trailer.
    const OVERHEAD: usize = 16;

    pub(super) fn largest_eager_message(&self) -> usize {
        self.eager_bytes - Self::OVERHEAD
    }

    pub(super) fn largest_fragment_message(&self) -> usize {
        self.max_bytes - Self::OVERHEAD
    }

    /// A longer message is *large*, and uses the rendezvous protocol.
    pub(super) fn rendezvous_threshold(&self) -> usize {
        4 * self.max_bytes
    }

    /// The most bytes that one coalesced operation on a window carries or fetches.
    pub(super) fn largest_coalesced(&self) -> usize {
        self.eager_bytes / 32 * 8
    }

    pub(super) fn check(&self) -> Result<()> {
        let rules = [
            ("eager_bytes", self.eager_bytes, 128..=64 << 10, 8),
            ("max_bytes", self.max_bytes, self.eager_bytes..=16 << 20, 8),
            ("eager_credits", self.eager_credits.into(), 1..=127, 1),
            ("max_credits", self.max_credits.into(), 1..=127, 1),
            ("ring_credits", self.ring_credits.into(), 0..=127, 1),
            ("send_tokens", self.send_tokens.into(), 1..=1024, 1),
            ("backlog", self.backlog.into(), 1..=u16::MAX.into(), 1),
            ("unreceived_bytes", self.unreceived_bytes, 1..=1 << 48, 1),
        ];
        for (name, value, range, unit) in rules {
            let (least, most) = (range.start(), range.end());
            let rule = match () {
                () if !range.contains(&value) => format!("from {least} to {most}"),
                () if !value.is_multiple_of(unit) => format!("a multiple of {unit}"),
                () => continue,
            };
            return Err(Error::Invalid(format!("{name} is {value}, and must be {rule}")));
        }
        Ok(())
    }
}

/// Splits `0..length` into ranges of at most `size`. A length of zero gives one empty range.
pub fn ranges(length: usize, size: usize) -> impl Iterator<Item = Range<usize>> {
    (0..length.max(1)).step_by(size).map(move |start| start..length.min(start + size))
}
