//! Direct mappings: a responder's permission for a requester to access a shared region itself.
//!
//! Revocation is a Dekker-style handshake. The requester marks the mapping in use, then checks that
//! it is live. The responder revokes it, then checks whether it is in use, and for which bytes.

use super::ShmRing;
use super::ring::{MAPPING_IN_USE, MAPPING_LIVE, MAPPING_PACKETS, MAPPING_RANGE, MAPPINGS, pair};
use bnxt_re_backend::{Access, Key, QpNum};
use bnxt_re_os::sync::fence;
use bnxt_re_os::{Barrier, Guard};
use serde::{Deserialize, Serialize};
use std::collections::VecDeque;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

/// Identifies one direct mapping, or one permission for cross-memory writes, on its link.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct MappingHandle {
    index: u8,
    generation: u32,
    /// The region's key.
    pub key: Key,
}

/// The terms of a direct mapping.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct MappingOffer {
    /// Identifies the mapping, for revocation.
    pub handle: MappingHandle,
    /// The QP that may use it.
    pub requester: QpNum,
    /// The responder's QP.
    pub responder: QpNum,
    /// The rights that both the region and the responder's QP allow.
    pub access: Access,
    /// The region's first address.
    pub start: u64,
    /// Bytes in the region.
    pub length: u64,
    /// Where the region starts in its memfd.
    pub offset: u64,
    /// Whether the responder uses `membarrier` to revoke, so that the requester needs no fence.
    pub asymmetric: bool,
}

impl MappingHandle {
    fn index(self) -> usize {
        usize::from(self.index) % MAPPINGS
    }

    fn id(self) -> u64 {
        pair(self.generation, self.key.0)
    }

    /// Requester: whether the mapping has not been revoked.
    #[inline]
    pub fn is_live(self, ring: &ShmRing) -> bool {
        ring.words()[MAPPING_LIVE + self.index()].load(Relaxed) == self.generation.into()
    }

    /// Responder: revokes the mapping, unless its index has been reused. An access that has begun
    /// may continue: see [`Self::is_in_use`].
    pub fn end(self, ring: &ShmRing) {
        let live = &ring.words()[MAPPING_LIVE + self.index()];
        let _ = live.compare_exchange(self.generation.into(), 0, Relaxed, Relaxed);
    }

    /// Responder, after revoking and a heavy fence: whether the requester is still in an access.
    pub fn is_in_use(self, ring: &ShmRing) -> bool {
        ring.words()[MAPPING_IN_USE].load(Acquire) == self.id()
    }

    /// As [`Self::is_in_use`], with the access's offset and length.
    pub fn part_in_use(self, ring: &ShmRing) -> Option<[u64; 2]> {
        // If these belong to a later access, the one under this handle has finished.
        let part =
            || [MAPPING_RANGE, MAPPING_RANGE + 1].map(|word| ring.words()[word].load(Acquire));
        self.is_in_use(ring).then(part)
    }

    /// Requester: begins an access to `len` bytes from `at` in the region, unless the mapping has
    /// been revoked.
    #[inline]
    pub fn enter(
        self,
        ring: &ShmRing,
        barrier: Barrier,
        at: u64,
        len: u64,
    ) -> Option<MappingAccess<'_>> {
        ring.words()[MAPPING_RANGE].store(at, Release);
        ring.words()[MAPPING_RANGE + 1].store(len, Release);
        ring.words()[MAPPING_IN_USE].store(self.id(), Release);
        let pass = MappingAccess { handle: self, ring };
        barrier.light();
        self.is_live(ring).then_some(pass)
    }
}

/// An access through a direct mapping. It ends when this is dropped.
#[derive(Debug)]
pub struct MappingAccess<'a> {
    handle: MappingHandle,
    ring: &'a ShmRing,
}

impl MappingAccess<'_> {
    /// The `rseq` guard, which holds for as long as the mapping is live.
    #[inline]
    pub fn guard(&self) -> Guard<'_> {
        let word = &self.ring.words()[MAPPING_LIVE + self.handle.index()];
        Guard { word, value: self.handle.generation.into() }
    }

    /// After a READ's copy: whether the mapping is still live. If so, the bytes were the owner's,
    /// since the owner remaps its memory only after revoking.
    #[inline]
    pub fn is_still_live(&self) -> bool {
        // This also orders the bytes that were read before any later, fenced request.
        fence(Acquire);
        self.handle.is_live(self.ring)
    }

    /// Ends the access, and counts the `packets` (PSNs) that it would have taken on the wire.
    #[inline]
    pub fn finish(self, packets: u32) {
        let count = &self.ring.words()[MAPPING_PACKETS + self.handle.index()];
        count.store(count.load(Relaxed).wrapping_add(packets.into()), Relaxed);
    }
}

impl Drop for MappingAccess<'_> {
    #[inline]
    fn drop(&mut self) {
        self.ring.words()[MAPPING_IN_USE].store(0, Release);
    }
}

/// The responder's table of a link's direct mappings.
#[derive(Debug)]
pub struct MappingTable {
    ring: ShmRing,
    /// Reused oldest first, since an access under a revoked mapping may still add to its index's
    /// count.
    free_indices: VecDeque<u8>,
    generation: u32,
}

impl MappingTable {
    /// An empty table.
    pub fn new(ring: ShmRing) -> Self {
        Self { ring, free_indices: (0..MAPPINGS).map(|index| index as u8).collect(), generation: 0 }
    }

    /// Whether another handle can be issued.
    #[inline]
    pub fn has_room(&self) -> bool {
        !self.free_indices.is_empty()
    }

    /// Issues a live handle for `key`, unless the table is full.
    pub fn issue(&mut self, key: Key) -> Option<MappingHandle> {
        self.generation = self.generation.wrapping_add(1).max(1);
        let handle = MappingHandle {
            index: self.free_indices.pop_front()?,
            generation: self.generation,
            key,
        };
        self.ring.words()[MAPPING_LIVE + handle.index()].store(handle.generation.into(), Relaxed);
        Some(handle)
    }

    /// [Revokes](MappingHandle::end) a mapping, and frees its index.
    pub fn revoke(&mut self, handle: MappingHandle) {
        handle.end(&self.ring);
        self.free_indices.push_back(handle.index);
    }

    /// A running count of the packets that accesses under this handle's index would have taken.
    pub fn packets(&self, handle: MappingHandle) -> u32 {
        self.ring.words()[MAPPING_PACKETS + handle.index()].load(Relaxed) as u32
    }
}
