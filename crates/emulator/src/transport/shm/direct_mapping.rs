//! Grants: a responder's leave for a requester to use a shared region directly.
//!
//! The requester marks the grant in use, then checks that it is live. The responder ends it,
//! then checks whether it is in use, and for which bytes.

use super::ShmRing;
use super::ring::{GRANT_PACKETS, GRANT_PART, MAPPING_IN_USE, MAPPING_LIVE, MAPPINGS, pair};
use bnxt_re_backend::{Access, Key, QpNum};
use bnxt_re_os::sync::fence;
use bnxt_re_os::{Barrier, Guard};
use serde::{Deserialize, Serialize};
use std::collections::VecDeque;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

/// Names a grant on its lane.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Ticket {
    place: u8,
    generation: u32,
    /// The region's key.
    pub key: Key,
}

/// What a grant covers.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct MappingOffer {
    /// Its name.
    pub ticket: Ticket,
    /// The QP that may use it.
    pub requester: QpNum,
    /// The QP that it stands in for.
    pub responder: QpNum,
    /// What both the region and that QP allow.
    pub access: Access,
    /// The region's first address.
    pub start: u64,
    /// Bytes in the region.
    pub length: u64,
    /// Where the region starts in its memfd.
    pub offset: u64,
    /// Whether the responder will pay for the requester's fences.
    pub asymmetric: bool,
}

impl Ticket {
    #[inline(always)]
    fn place(self) -> usize {
        usize::from(self.place) % MAPPINGS
    }

    #[inline(always)]
    fn mark(self) -> u64 {
        pair(self.generation, self.key.0)
    }

    /// Requester: whether the grant has not ended.
    #[inline(always)]
    pub fn is_live(self, ring: &ShmRing) -> bool {
        ring.words()[MAPPING_LIVE + self.place()].load(Relaxed) == self.generation.into()
    }

    /// Responder: ends the grant, unless its place has passed to another. A use that has begun
    /// may go on: see [`Self::is_in_use`].
    pub fn end(self, ring: &ShmRing) {
        let live = &ring.words()[MAPPING_LIVE + self.place()];
        let _ = live.compare_exchange(self.generation.into(), 0, Relaxed, Relaxed);
    }

    /// Responder, after the end and a heavy barrier: whether the requester is still in a use.
    pub fn is_in_use(self, ring: &ShmRing) -> bool {
        ring.words()[MAPPING_IN_USE].load(Acquire) == self.mark()
    }

    /// As [`Self::is_in_use`], with the offset and the length that the use copies.
    pub fn part_in_use(self, ring: &ShmRing) -> Option<[u64; 2]> {
        // If these are a later use's, this one is over.
        let part = || [GRANT_PART, GRANT_PART + 1].map(|word| ring.words()[word].load(Acquire));
        self.is_in_use(ring).then(part)
    }

    /// Requester: begins a use that copies `len` bytes from `at` in the region, unless the grant
    /// has ended.
    #[inline(always)]
    pub fn enter(self, ring: &ShmRing, barrier: Barrier, at: u64, len: u64) -> Option<Pass<'_>> {
        ring.words()[GRANT_PART].store(at, Release);
        ring.words()[GRANT_PART + 1].store(len, Release);
        ring.words()[MAPPING_IN_USE].store(self.mark(), Release);
        let pass = Pass { ticket: self, ring };
        barrier.light();
        self.is_live(ring).then_some(pass)
    }
}

/// A use of a grant, which ends when this is dropped.
#[derive(Debug)]
pub struct Pass<'a> {
    ticket: Ticket,
    ring: &'a ShmRing,
}

impl Pass<'_> {
    /// What holds for as long as the grant is live.
    #[inline(always)]
    pub fn guard(&self) -> Guard<'_> {
        let word = &self.ring.words()[MAPPING_LIVE + self.ticket.place()];
        Guard { word, value: self.ticket.generation.into() }
    }

    /// Whether what has been read was the owner's memory: it moves only after the grant's end.
    #[inline(always)]
    pub fn has_read_in_time(&self) -> bool {
        // This also orders the bytes that were read before any later, fenced request.
        fence(Acquire);
        self.ticket.is_live(self.ring)
    }

    /// Ends a use that stood in for `packets`.
    #[inline(always)]
    pub fn finish(self, packets: u32) {
        let count = &self.ring.words()[GRANT_PACKETS + self.ticket.place()];
        count.store(count.load(Relaxed).wrapping_add(packets.into()), Relaxed);
    }
}

impl Drop for Pass<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        self.ring.words()[MAPPING_IN_USE].store(0, Release);
    }
}

/// The responder's side of a lane's grants.
#[derive(Debug)]
pub struct MappingIssuer {
    ring: ShmRing,
    /// Reused late, since a use of an ended grant may yet add to its place's count.
    free_places: VecDeque<u8>,
    generation: u32,
}

impl MappingIssuer {
    /// An issuer with no grants.
    pub fn new(ring: ShmRing) -> Self {
        Self { ring, free_places: (0..MAPPINGS).map(|place| place as u8).collect(), generation: 0 }
    }

    /// Whether another grant can be issued.
    #[inline]
    pub fn has_room(&self) -> bool {
        !self.free_places.is_empty()
    }

    /// Makes a grant live.
    pub fn issue(&mut self, key: Key) -> Option<Ticket> {
        self.generation = self.generation.wrapping_add(1).max(1);
        let ticket =
            Ticket { place: self.free_places.pop_front()?, generation: self.generation, key };
        self.ring.words()[MAPPING_LIVE + ticket.place()].store(ticket.generation.into(), Relaxed);
        Some(ticket)
    }

    /// [Ends](Ticket::end) a grant, and frees its place.
    pub fn revoke(&mut self, ticket: Ticket) {
        ticket.end(&self.ring);
        self.free_places.push_back(ticket.place);
    }

    /// A running count of the packets that a grant has stood in for.
    pub fn packets(&self, ticket: Ticket) -> u32 {
        self.ring.words()[GRANT_PACKETS + ticket.place()].load(Relaxed) as u32
    }
}
