//! The responder's end of a lane.

use super::ring::{ANSWERED, REFUSALS, SLOT_PAYLOAD, pair};
use super::{Fragment, Route, ShmRing, Tag};
use bnxt_re_backend::Refusal;
use bnxt_re_os::Span;
use bnxt_re_os::sync::AtomicU64;
use std::sync::atomic::Ordering::{Relaxed, Release};

/// Takes fragments in order. One that is passed without a refusal has been accepted.
#[derive(Debug)]
pub struct ServingRing {
    memory: ShmRing,
    served: u32,
    refusals: u32,
}

impl ServingRing {
    /// The responder's end of a fresh lane.
    pub fn new(memory: ShmRing) -> Self {
        Self { memory, served: 0, refusals: 0 }
    }

    /// The lane.
    #[inline(always)]
    pub fn memory(&self) -> &ShmRing {
        &self.memory
    }

    /// Whether a fragment is waiting.
    #[inline(always)]
    pub fn has_work(&self) -> bool {
        self.memory.holds(self.served)
    }

    /// Whether at least `count` are.
    #[inline(always)]
    pub fn has_backlog(&self, count: u32) -> bool {
        self.memory.holds(self.served.wrapping_add(count - 1))
    }

    /// How many fragments have been passed, modulo 2^32.
    #[inline(always)]
    pub fn served(&self) -> u32 {
        self.served
    }

    /// A copy of the next fragment, and its payload unless that lies outside the lane. A READ
    /// or an atomic is answered by writing to the payload.
    #[inline(always)]
    pub fn peek(&self) -> Option<(Fragment, Option<Span<'_>>)> {
        self.peek_back(0)
    }

    /// The same for a fragment that has been passed, and not yet acknowledged.
    #[inline(always)]
    pub fn peek_back(&self, back: u32) -> Option<(Fragment, Option<Span<'_>>)> {
        let sequence = self.served.wrapping_sub(back);
        let (fragment, pool_at) = self.memory.read(sequence)?;
        Some((fragment, self.memory.payload(sequence, pool_at, fragment.tag.length().into())))
    }

    /// Accepts up to `max` fragments, for as long as `take` gives something for them.
    #[inline(always)]
    pub fn accept_while(
        &mut self,
        max: u32,
        mut take: impl FnMut(Fragment, Span<'_>) -> Option<()>,
    ) -> Option<()> {
        let end = self.served.wrapping_add(max);
        while self.served != end {
            let (fragment, pool_at) = self.memory.read(self.served)?;
            let length = fragment.tag.length().into();
            // Each arm gets its own copy of `take`, and the first knows that the payload is short.
            if length <= SLOT_PAYLOAD {
                take(
                    Fragment { remaining: length, ..fragment },
                    self.memory.payload(self.served, 0, length)?,
                )?;
            } else {
                take(fragment, self.memory.payload(self.served, pool_at, length)?)?;
            }
            self.accept();
        }
        Some(())
    }

    /// What the waiting fragment seems to be. The peer can still change it.
    #[inline(always)]
    pub fn glance(&self) -> (Tag, Route) {
        self.memory.glance(self.served)
    }

    /// The same for the tag of a fragment further on.
    pub fn glance_ahead(&self, ahead: u32) -> Tag {
        self.memory.glance(self.served.wrapping_add(ahead)).0
    }

    /// The next fragment's operand and compare value.
    #[inline(always)]
    pub fn operands(&self) -> &[AtomicU64; 2] {
        self.memory.short_payload(self.served).first_chunk().expect("two of four")
    }

    /// Accepts the next fragment.
    #[inline(always)]
    pub fn accept(&mut self) {
        self.served = self.served.wrapping_add(1);
    }

    /// Refuses the next fragment.
    pub fn refuse(&mut self, refusal: &Refusal) {
        self.memory.write_refusal(self.served, refusal);
        self.refusals = self.refusals.wrapping_add(1);
        self.memory.words()[REFUSALS].store(self.refusals.into(), Relaxed);
        self.accept();
    }

    /// Lets the requester see every answer so far.
    #[inline(always)]
    pub fn acknowledge(&self) {
        self.memory.words()[ANSWERED].store(pair(self.served, self.refusals), Release);
    }
}
