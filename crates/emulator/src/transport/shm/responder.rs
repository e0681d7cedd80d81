//! The responder's end of a ring.

use super::ring::{NAKS, RESPONSES, SLOT_PAYLOAD, pair};
use super::{Fragment, Route, ShmRing, Tag};
use bnxt_re_backend::Refusal;
use bnxt_re_os::Span;
use bnxt_re_os::sync::AtomicU64;
use std::sync::atomic::Ordering::{Relaxed, Release};

/// Consumes fragments in order. Consuming one without writing a NAK acknowledges it.
#[derive(Debug)]
pub struct ResponderRing {
    memory: ShmRing,
    served: u32,
    naks: u32,
}

impl ResponderRing {
    /// The responder's end of a new ring.
    pub fn new(memory: ShmRing) -> Self {
        Self { memory, served: 0, naks: 0 }
    }

    /// The ring's memory.
    #[inline]
    pub fn memory(&self) -> &ShmRing {
        &self.memory
    }

    /// Whether a fragment is waiting.
    #[inline]
    pub fn has_work(&self) -> bool {
        self.memory.holds(self.served)
    }

    /// Whether at least `count` fragments are waiting.
    #[inline]
    pub fn has_backlog(&self, count: u32) -> bool {
        self.memory.holds(self.served.wrapping_add(count - 1))
    }

    /// How many fragments have been consumed, modulo 2^32.
    #[inline]
    pub fn served(&self) -> u32 {
        self.served
    }

    /// A copy of the next fragment, and its payload unless that lies outside the ring. The response
    /// to a READ or an atomic is written to the payload.
    #[inline]
    pub fn peek(&self) -> Option<(Fragment, Option<Span<'_>>)> {
        self.peek_back(0)
    }

    /// As [`Self::peek`], `back` fragments earlier. That fragment must not be acknowledged yet.
    #[inline]
    pub fn peek_back(&self, back: u32) -> Option<(Fragment, Option<Span<'_>>)> {
        let sequence = self.served.wrapping_sub(back);
        let (fragment, pool_at) = self.memory.read(sequence)?;
        Some((fragment, self.memory.payload(sequence, pool_at, fragment.tag.length().into())))
    }

    /// Accepts up to `max` fragments, for as long as `take` returns `Some`.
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
            // `take` is inlined into each arm, and the first copy is specialised for short
            // payloads.
            if length <= SLOT_PAYLOAD {
                let payload = self.memory.payload(self.served, 0, length)?;
                take(Fragment { remaining: length, ..fragment }, payload)?;
            } else {
                take(fragment, self.memory.payload(self.served, pool_at, length)?)?;
            }
            self.accept();
        }
        Some(())
    }

    /// The next fragment's tag and route, as a hint only: the peer can still change them.
    #[inline]
    pub fn hint(&self) -> (Tag, Route) {
        self.memory.hint(self.served)
    }

    /// As [`Self::hint`], for the tag of a later fragment.
    pub fn hint_ahead(&self, ahead: u32) -> Tag {
        self.memory.hint(self.served.wrapping_add(ahead)).0
    }

    /// The next fragment's operand and compare value.
    #[inline]
    pub fn operands(&self) -> &[AtomicU64; 2] {
        self.memory.short_payload(self.served).first_chunk().expect("two of four")
    }

    /// Accepts the next fragment.
    #[inline]
    pub fn accept(&mut self) {
        self.served = self.served.wrapping_add(1);
    }

    /// Consumes the next fragment with a NAK.
    pub fn refuse(&mut self, refusal: &Refusal) {
        self.memory.write_nak(self.served, refusal);
        self.naks = self.naks.wrapping_add(1);
        self.memory.words()[NAKS].store(self.naks.into(), Relaxed);
        self.accept();
    }

    /// Publishes every response so far to the requester.
    #[inline]
    pub fn acknowledge(&self) {
        self.memory.words()[RESPONSES].store(pair(self.served, self.naks), Release);
    }
}
