//! The eager-RDMA ring: a slot for each eager fragment, which a busy peer writes and this end polls.
//!
//! A fragment lies at the end of its slot, so its trailer is always in the same place, and a
//! small one shares that cache line.
//!
//! A WRITE raises no event. So before the reader sleeps it asks the writer to stop, and keeps
//! polling until the writer's reply, an ordinary SEND, has arrived.

use super::{Trailer, WORD};
use crate::comm::{Failure, Limits};
use crate::{Access, ProtectionDomain, Region, RemoteAddress};
use std::sync::atomic::Ordering::Acquire;

const CACHE_LINE: usize = 64;

/// The next slot of a ring.
#[derive(Clone, Copy, Debug, Default)]
struct RingPosition {
    /// The offsets of the end of this slot, and of the last slot.
    end: usize,
    last_end: usize,
    stride: usize,
    /// Changes each time that the ring wraps. It is never zero, which is what an unused slot holds.
    lap: u8,
}

impl RingPosition {
    fn new(limits: &Limits) -> Self {
        // The extra line keeps the trailers from all mapping to one cache set.
        let stride = limits.eager_bytes.next_multiple_of(CACHE_LINE) + CACHE_LINE;
        Self { end: stride, last_end: stride * usize::from(limits.ring_credits), stride, lap: 1 }
    }

    fn trailer_offset(self) -> usize {
        self.end - WORD
    }

    fn advance(&mut self) {
        if self.end == self.last_end {
            (self.end, self.lap) = (0, self.lap % 4 + 1);
        }
        self.end += self.stride;
    }
}

#[derive(Default)]
pub struct RingWriter {
    /// The address of the peer's ring, while the peer polls it.
    pub at: Option<RemoteAddress>,
    next: RingPosition,
}

impl RingWriter {
    pub fn new(limits: &Limits) -> Self {
        Self { at: None, next: RingPosition::new(limits) }
    }

    /// Claims the next slot of the ring `at` for a fragment of this many `bytes`, and fills in the
    /// ring's fields of its trailer `end`. Returns the address to write to.
    pub fn claim(&mut self, at: RemoteAddress, bytes: usize, end: &mut Trailer) -> RemoteAddress {
        let here = self.next;
        self.next.advance();
        *end = end.with_words((bytes / WORD - 1) as u16).with_lap(here.lap);
        at.at(here.end - bytes)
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
    pub region: Region,
    next: RingPosition,
    /// The buffer that records are copied to for parsing. A `Fragment` holds it meanwhile.
    pub room: Vec<u8>,
}

impl RingReader {
    pub fn new(pd: &ProtectionDomain, limits: &Limits) -> crate::Result<Self> {
        let (next, room) = (RingPosition::new(limits), vec![0; limits.eager_bytes - WORD]);
        let region = pd.shared_region(next.last_end, Access::REMOTE_WRITE)?;
        Ok(Self { state: RingState::Closed, region, next, room })
    }

    /// The word that begins `back` bytes before the next slot's trailer.
    #[inline]
    pub fn word(&self, back: usize) -> u64 {
        u64::from_le(self.region.word(self.next.trailer_offset() - back).load(Acquire))
    }

    /// Touches up to 32 cache lines from `back` bytes before the trailer, so that their misses
    /// overlap.
    pub fn prefetch(&self, back: usize) {
        for line in 0..(back / CACHE_LINE).min(32) {
            std::hint::black_box(self.word(back - line * CACHE_LINE));
        }
    }

    /// Copies out bytes that begin `back` before the trailer.
    #[inline]
    pub fn read(&self, back: usize, into: &mut [u8]) {
        self.region.read(self.next.trailer_offset() - back, into);
    }

    /// The trailer of the next slot, if it has been written.
    #[inline]
    pub fn peek(&self) -> Option<Trailer> {
        Some(Trailer::from_bits(self.word(0))).filter(|found| found.lap() == self.next.lap)
    }

    /// The length of the records before that trailer.
    #[inline]
    pub fn length(&self, trailer: Trailer) -> Result<usize, Failure> {
        let length = Some(usize::from(trailer.words()) * WORD).filter(|&it| it <= self.room.len());
        length.ok_or(Failure::Protocol("a fragment that is longer than its slot"))
    }

    pub fn advance(&mut self) {
        self.next.advance();
    }

    /// Copies out the slot's last `length` bytes of records, and advances. The caller must put the
    /// returned buffer back in `room`.
    #[inline]
    pub fn take(&mut self, length: usize) -> Vec<u8> {
        let mut room = std::mem::take(&mut self.room);
        self.read(length, &mut room[..length]);
        self.next.advance();
        room
    }
}
