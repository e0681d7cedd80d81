//! The eager-RDMA ring: slots of one cache line, which a busy peer writes and this end polls.
//!
//! A WRITE wakes nobody. So before the reader sleeps it asks the writer to stop, and polls until
//! the writer's answer, an ordinary SEND, has come.

use super::wire::{Trailer, WORD};
use crate::{Access, ProtectionDomain, Region, RemoteAddress};
use std::sync::atomic::Ordering::{Acquire, Relaxed};

const SLOT: usize = 64;
/// The most bytes of records in a slot.
pub const RING_RECORDS: usize = SLOT - WORD;

/// The records of one slot.
pub type Slot = [u64; RING_RECORDS / WORD];

/// A place in a ring.
#[derive(Clone, Copy, Debug)]
struct Cursor {
    slot: u8,
    slots: u8,
    /// Never zero, which an unused slot holds.
    lap: u16,
}

impl Cursor {
    fn new(slots: u8) -> Self {
        Self { slot: 0, slots, lap: 1 }
    }

    #[inline(always)]
    fn trailer_offset(self) -> usize {
        usize::from(self.slot) * SLOT + RING_RECORDS
    }

    #[inline(always)]
    fn advance(&mut self) {
        self.slot += 1;
        if self.slot == self.slots {
            (self.slot, self.lap) = (0, self.lap % 4096 + 1);
        }
    }
}

pub struct RingWriter {
    /// Where the ring is, while it is polled.
    pub at: Option<RemoteAddress>,
    next: Cursor,
}

impl RingWriter {
    pub fn new(slots: u8) -> Self {
        Self { at: None, next: Cursor::new(slots) }
    }

    /// Takes the next slot for `bytes` of records: their offset, and the trailer to follow them.
    #[inline(always)]
    pub fn claim(&mut self, bytes: usize, trailer: Trailer) -> (usize, Trailer) {
        let here = self.next;
        self.next.advance();
        let trailer = trailer.with_words((bytes / WORD) as u8).with_lap(here.lap);
        (here.trailer_offset() - bytes, trailer)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RingState {
    Closed,
    Open,
    /// The writer has been asked to stop.
    Closing,
}

pub struct RingReader {
    pub state: RingState,
    region: Region,
    next: Cursor,
}

impl RingReader {
    pub fn new(pd: &ProtectionDomain, slots: u8) -> crate::Result<Self> {
        let region = pd.shared_region(usize::from(slots) * SLOT, Access::REMOTE_WRITE)?;
        Ok(Self { state: RingState::Closed, region, next: Cursor::new(slots) })
    }

    pub fn address(&self) -> RemoteAddress {
        self.region.remote()
    }

    /// The trailer of the next slot, if it has been written.
    #[inline(always)]
    pub fn peek(&self) -> Option<Trailer> {
        let word = self.region.word(self.next.trailer_offset()).load(Acquire);
        Some(Trailer::from_bits(u64::from_le(word))).filter(|found| found.lap() == self.next.lap)
    }

    /// Copies out the records before that trailer, and gives their length.
    #[inline(always)]
    pub fn take(&mut self, trailer: Trailer) -> (Slot, usize) {
        let (words, end) = (usize::from(trailer.words()), self.next.trailer_offset());
        let word = |at| match at < words {
            true => self.region.word(end - (words - at) * WORD).load(Relaxed),
            false => 0,
        };
        let records = std::array::from_fn(word);
        self.next.advance();
        (records, words * WORD)
    }
}
