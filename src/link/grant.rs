//! Grants: a responder's leave for a requester to use a shared region directly.
//!
//! The requester marks the grant in use, then checks that it is live. The responder ends it,
//! then checks whether it is in use. If the requester is stopped in mid-copy, the responder
//! moves to a copy of the pages that it is in, and says so.

use super::Lane;
use super::lane::{
    GRANT_ABANDONED, GRANT_IN_USE, GRANT_LIVE, GRANT_PACKETS, GRANT_PART, GRANTS, halves, pair,
};
use crate::control::{Access, Key, QpNum};
use crate::memory::Barrier;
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
pub struct GrantOffer {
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
    pub lopsided: bool,
}

impl Ticket {
    #[inline(always)]
    fn place(self) -> usize {
        usize::from(self.place) % GRANTS
    }

    #[inline(always)]
    fn mark(self) -> u64 {
        pair(self.generation, self.key.0)
    }

    /// Requester: whether the grant has not ended.
    #[inline(always)]
    pub fn is_live(self, lane: &Lane) -> bool {
        lane.words()[GRANT_LIVE + self.place()].load(Relaxed) == self.generation.into()
    }

    /// Requester: begins a use of `len` bytes from `at` in the region, unless the grant has ended.
    #[inline(always)]
    pub fn enter(self, lane: &Lane, barrier: Barrier, at: u64, len: u64) -> Option<Pass<'_>> {
        lane.words()[GRANT_PART].store(at, Relaxed);
        lane.words()[GRANT_PART + 1].store(len, Relaxed);
        lane.words()[GRANT_IN_USE].store(self.mark(), Release);
        let pass = Pass { ticket: self, lane, barrier };
        barrier.light();
        self.is_live(lane).then_some(pass)
    }
}

/// A use of a grant, which ends when this is dropped.
#[derive(Debug)]
pub struct Pass<'a> {
    ticket: Ticket,
    lane: &'a Lane,
    barrier: Barrier,
}

impl Pass<'_> {
    /// Ends a use that stood in for `packets`. False if the memory was left behind meanwhile,
    /// so that the owner may not have seen it.
    #[inline(always)]
    pub fn finish(self, packets: u32) -> bool {
        let words = self.lane.words();
        let count = &words[GRANT_PACKETS + self.ticket.place()];
        count.store(count.load(Relaxed).wrapping_add(packets.into()), Relaxed);
        self.barrier.light();
        words[GRANT_ABANDONED].load(Relaxed) != self.ticket.mark()
    }
}

impl Drop for Pass<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        self.lane.words()[GRANT_IN_USE].store(0, Release);
    }
}

/// The responder's side of a lane's grants.
#[derive(Debug)]
pub struct GrantIssuer {
    lane: Lane,
    /// Reused late, since a use of an ended grant may yet add to its place's count.
    free_places: VecDeque<u8>,
    generation: u32,
}

impl GrantIssuer {
    /// An issuer with no grants.
    pub fn new(lane: Lane) -> Self {
        Self { lane, free_places: (0..GRANTS).map(|place| place as u8).collect(), generation: 0 }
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
        self.lane.words()[GRANT_LIVE + ticket.place()].store(ticket.generation.into(), Relaxed);
        Some(ticket)
    }

    /// Ends a grant. A use that has begun may go on: see [`Self::is_using`].
    pub fn revoke(&mut self, ticket: Ticket) {
        self.lane.words()[GRANT_LIVE + ticket.place()].store(0, Relaxed);
        self.free_places.push_back(ticket.place);
    }

    /// A running count of the packets that a grant has stood in for.
    pub fn packets(&self, ticket: Ticket) -> u32 {
        self.lane.words()[GRANT_PACKETS + ticket.place()].load(Relaxed) as u32
    }

    /// After a revocation and a heavy barrier: whether the requester is still in the region.
    pub fn is_using(lane: &Lane, key: Key) -> bool {
        halves(lane.words()[GRANT_IN_USE].load(Acquire)).1 == key.0
    }

    /// Tells the requester that its use of the region will not count, and gives the offset and
    /// the length that it claims. A heavy barrier must come between this and their copy.
    pub fn abandon(lane: &Lane, key: Key) -> Option<[u64; 2]> {
        let mark = lane.words()[GRANT_IN_USE].load(Acquire);
        (halves(mark).1 == key.0).then(|| {
            lane.words()[GRANT_ABANDONED].store(mark, Relaxed);
            // If these are a later use's, this one is over.
            [GRANT_PART, GRANT_PART + 1].map(|word| lane.words()[word].load(Relaxed))
        })
    }
}
