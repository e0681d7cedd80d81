//! The layout of a lane's memory.
//!
//! A header, whose words each have a cache line and one writer (presence words apart), then a
//! ring of 64-byte slots, then a pool for payloads that do not fit a slot.

use super::{Fragment, NeedWakeup, Route, Tag};
use bnxt_re_backend::{Key, Refusal};
use bnxt_re_os::sync::AtomicU64;
use bnxt_re_os::{Span, WordArray, Words, map_sealed, sealed_file};
use std::fs::File;
use std::io;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

/// Bytes in each fragment of a long message: a whole number of packets at any MTU.
pub const FRAGMENT_BYTES: u32 = 32 << 10;
/// A message's last fragment may be this long, so that its last word is never split.
pub const MAX_FRAGMENT_BYTES: u32 = FRAGMENT_BYTES + Span::MAX_TAIL as u32;

pub(super) const SLOTS: u32 = if cfg!(loom) { 2 } else { 512 };
/// With twice this, long streams on an EPYC often fell to the speed of memory, and stayed there.
pub(super) const POOL_BYTES: u32 = if cfg!(loom) { 0 } else { 512 << 10 };
pub(super) const MAPPINGS: usize = if cfg!(loom) { 2 } else { 256 };
/// Payload bytes that travel in the slot itself.
pub const SLOT_PAYLOAD: u32 = 32;

/// Two cache lines, since processors fetch them in pairs.
const APART: usize = if cfg!(loom) { 3 } else { 16 };
/// Responder: fragments answered, and in the high half how many of them it refused.
pub(super) const ANSWERED: usize = 0;
const RESPONDER_NEED_WAKEUP: usize = APART;
const REQUESTER_NEED_WAKEUP: usize = 2 * APART;
/// Requester: the grant that it is using now.
pub(super) const MAPPING_IN_USE: usize = 3 * APART;
/// Requester: the offset and the length of what it is using in that grant's region.
pub(super) const GRANT_PART: usize = MAPPING_IN_USE + 1;
/// Responder: a copy of its count of refusals, in a line that is free to watch as it seldom moves.
pub(super) const REFUSALS: usize = 4 * APART;
/// Requester: the two pieces that it is writing through an inlet. The responder may spoil them.
pub(super) const CROSS_MEMORY_LIST: usize = 5 * APART;
/// Requester: the thread that is doing so.
pub(super) const CROSS_MEMORY_THREAD: usize = CROSS_MEMORY_LIST + 4;
/// Requester: the WRITEs that inlets have taken, and in the high half their bytes.
pub(super) const CROSS_MEMORY_COUNT: usize = CROSS_MEMORY_THREAD + 1;
/// Requester: a copy of the bytes that it is writing through an inlet.
pub(super) const CROSS_MEMORY_DATA: usize = CROSS_MEMORY_LIST + if cfg!(loom) { 0 } else { APART };
/// The longest WRITE that takes an inlet: one packet at any MTU.
pub(super) const CROSS_MEMORY_BYTES: usize = if cfg!(loom) { 0 } else { 256 };
/// Responder: the generation of each live grant.
pub(super) const MAPPING_LIVE: usize = CROSS_MEMORY_DATA + CROSS_MEMORY_BYTES / 8;
/// Requester: the packets that each grant has stood in for.
pub(super) const GRANT_PACKETS: usize = MAPPING_LIVE + MAPPINGS;
const FIRST_SLOT: usize = GRANT_PACKETS + MAPPINGS;
const SLOT_WORDS: usize = 8;
/// A short payload starts here. A fragment that short ends its message, so it needs neither of
/// the things that this word otherwise holds: the bytes that remain, and a place in the pool.
const PAYLOAD_WORD: usize = 4;
const POOL: usize = FIRST_SLOT + SLOTS as usize * SLOT_WORDS;
/// A payload never wraps: the last one of a lap runs on past the pool's end.
const POOL_OVERHANG: usize = if cfg!(loom) { 0 } else { 2 * FRAGMENT_BYTES as usize };
pub(crate) const WORDS: usize = POOL + (POOL_BYTES as usize + POOL_OVERHANG) / 8;

/// One end's mapping of a lane. The peer may write anything anywhere in it.
#[derive(Clone, Debug)]
pub struct ShmRing(WordArray<WORDS>);

impl ShmRing {
    /// Makes a lane, and the file for the responder to map.
    pub fn create() -> io::Result<(Self, File)> {
        let file = sealed_file("bnxt-re-lane", 8 * WORDS)?;
        Ok((Self::attach(&file)?, file))
    }

    /// Maps a requester's lane.
    pub fn attach(file: &File) -> io::Result<Self> {
        Self::over(Words::over(map_sealed(file)?))
    }

    fn over(words: Words) -> io::Result<Self> {
        WordArray::new(words)
            .map(Self)
            .ok_or_else(|| io::Error::other("the lane has the wrong size"))
    }

    /// A lane that only this process maps.
    pub fn private() -> io::Result<Self> {
        Self::over(Words::private(WORDS)?)
    }

    /// The whole lane.
    #[inline(always)]
    pub fn words(&self) -> &[AtomicU64; WORDS] {
        self.0.group(0)
    }

    /// Whether the responder needs waking for a request.
    #[inline(always)]
    pub fn responder(&self) -> NeedWakeup<'_> {
        NeedWakeup::new(&self.words()[RESPONDER_NEED_WAKEUP])
    }

    /// Whether the requester needs waking for an answer.
    #[inline(always)]
    pub fn requester(&self) -> NeedWakeup<'_> {
        NeedWakeup::new(&self.words()[REQUESTER_NEED_WAKEUP])
    }

    /// The first word of the slot of fragment number `sequence`.
    #[inline(always)]
    pub fn slot_at(sequence: u32) -> usize {
        FIRST_SLOT + (sequence % SLOTS) as usize * SLOT_WORDS
    }

    #[inline(always)]
    fn slot(&self, sequence: u32) -> &[AtomicU64; SLOT_WORDS] {
        self.words()[Self::slot_at(sequence)..][..SLOT_WORDS].try_into().expect("a whole slot")
    }

    #[inline(always)]
    pub(super) fn prefetch_slot_for_write(&self, sequence: u32) {
        self.0.prefetch_for_write(Self::slot_at(sequence));
    }

    #[inline(always)]
    pub(super) fn prefetch_pool_for_write(&self, pool_at: u32, length: u32) {
        let first = POOL + pool_at as usize / 8;
        (0..length as usize / 64).for_each(|line| self.0.prefetch_for_write(first + 8 * line));
    }

    #[inline(always)]
    pub(super) fn prefetch_slot(&self, sequence: u32) {
        self.0.prefetch(Self::slot_at(sequence));
    }

    /// Where the page ends that holds the byte before `pool_at`, for pages of 4 KiB.
    pub(super) fn end_of_pool_page(pool_at: u32) -> u32 {
        (8 * POOL as u32 + pool_at).next_multiple_of(4096) - 8 * POOL as u32
    }

    /// A fragment's payload: in its slot if it fits, or else at `pool_at`.
    #[inline(always)]
    pub(super) fn payload(&self, sequence: u32, pool_at: u32, length: u32) -> Option<Span<'_>> {
        let at = match length <= SLOT_PAYLOAD {
            true => 8 * (Self::slot_at(sequence) + PAYLOAD_WORD),
            false => 8 * POOL + pool_at as usize,
        };
        self.0.bytes().get(at, length as usize)
    }

    /// Room for `length` bytes on their way through an inlet.
    pub(super) fn cross_memory_data(&self, length: usize) -> Option<Span<'_>> {
        self.0.bytes().get(8 * CROSS_MEMORY_DATA, CROSS_MEMORY_BYTES)?.get(0, length)
    }

    /// The words of a short payload. An atomic's are its operand, which the answer replaces,
    /// and its compare value.
    #[inline(always)]
    pub(super) fn short_payload(&self, sequence: u32) -> &[AtomicU64; 4] {
        self.slot(sequence)[PAYLOAD_WORD..].try_into().expect("four words")
    }

    /// Writes a fragment. Its first word, which holds its number, goes last.
    #[inline(always)]
    pub(super) fn write(&self, sequence: u32, fragment: &Fragment, pool_at: u32) {
        let slot = self.slot(sequence);
        slot[1].store(fragment.route.into_bits(), Relaxed);
        slot[2].store(pair(fragment.immediate, fragment.key.0), Relaxed);
        slot[3].store(fragment.address, Relaxed);
        if fragment.remaining > SLOT_PAYLOAD {
            slot[PAYLOAD_WORD].store(pair(fragment.remaining, pool_at), Relaxed);
        }
        slot[0].store(pair(sequence.wrapping_add(1), fragment.tag.into_bits()), Release);
    }

    /// Whether fragment number `sequence` has come.
    #[inline(always)]
    pub(super) fn holds(&self, sequence: u32) -> bool {
        self.slot(sequence)[0].load(Relaxed) as u32 == sequence.wrapping_add(1)
    }

    #[inline(always)]
    pub(super) fn glance(&self, sequence: u32) -> (Tag, Route) {
        let [first, route, ..] = self.slot(sequence);
        (Tag::from_bits(halves(first.load(Relaxed)).1), Route::from_bits(route.load(Relaxed)))
    }

    /// Copies out fragment number `sequence` and its place in the pool, if it has come.
    #[inline(always)]
    pub(super) fn read(&self, sequence: u32) -> Option<(Fragment, u32)> {
        let slot = self.slot(sequence);
        let (stamp, tag) = halves(slot[0].load(Acquire));
        if stamp != sequence.wrapping_add(1) {
            return None;
        }
        let (immediate, key) = halves(slot[2].load(Relaxed));
        let (tag, route) = (Tag::from_bits(tag), Route::from_bits(slot[1].load(Relaxed)));
        let address = slot[3].load(Relaxed);
        let (remaining, pool_at) = match u32::from(tag.length()) {
            length @ ..=SLOT_PAYLOAD => (length, 0),
            _ => halves(slot[PAYLOAD_WORD].load(Relaxed)),
        };
        Some((Fragment { tag, route, immediate, key: Key(key), address, remaining }, pool_at))
    }

    /// Replaces a fragment with the reason for refusing it.
    pub(super) fn write_refusal(&self, sequence: u32, refusal: &Refusal) {
        let mut words = [0u64; SLOT_WORDS - 1];
        postcard::to_slice(refusal, zerocopy::IntoBytes::as_mut_bytes(&mut words))
            .expect("every refusal fits");
        let slot = self.slot(sequence);
        slot[1..].iter().zip(words).for_each(|(word, value)| word.store(value, Relaxed));
        slot[0].store(
            pair(sequence.wrapping_add(1), Tag::new().with_refused(true).into_bits()),
            Relaxed,
        );
    }

    /// Why an answered fragment was refused, if it was.
    pub(super) fn read_refusal(&self, sequence: u32) -> Option<Refusal> {
        let slot = self.slot(sequence);
        Tag::from_bits(halves(slot[0].load(Relaxed)).1).refused().then(|| {
            let words: [u64; SLOT_WORDS - 1] = std::array::from_fn(|at| slot[at + 1].load(Relaxed));
            postcard::from_bytes(zerocopy::IntoBytes::as_bytes(&words))
                .unwrap_or(Refusal::Malformed)
        })
    }
}

#[inline(always)]
pub(super) fn pair(low: u32, high: u32) -> u64 {
    u64::from(low) | u64::from(high) << 32
}

#[inline(always)]
pub(super) fn halves(word: u64) -> (u32, u32) {
    (word as u32, (word >> 32) as u32)
}

#[cfg(all(test, not(loom)))]
mod tests {
    use super::*;
    use bnxt_re_backend::{KeyFault, KeyRefusal};

    #[test]
    fn the_widest_refusal_fits_a_slot() {
        let fault = KeyFault::Bounds { start: u64::MAX, length: u64::MAX };
        let widest = KeyRefusal { key: Key(u32::MAX), address: u64::MAX, length: u64::MAX, fault };
        let ring = ShmRing::private().unwrap();
        assert_eq!(ring.read_refusal(7), None);
        ring.write_refusal(7, &Refusal::ReceiveKey(widest));
        assert_eq!(ring.read_refusal(7), Some(Refusal::ReceiveKey(widest)));
    }
}
