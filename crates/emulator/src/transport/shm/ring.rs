//! The layout of a link's shared-memory ring.
//!
//! First comes a header, whose fields each have their own cache line and one writer (except for the
//! need-wakeup flags). Then come the 64-byte slots, and a pool for payloads that do not fit in a
//! slot. Each header constant below starts with the side that writes it.

use super::{Fragment, NeedWakeup, Route, Tag};
use crate::fabric::member::LINK_FORMAT;
use bnxt_re_backend::{Key, Refusal};
use bnxt_re_os::sync::AtomicU64;
use bnxt_re_os::{Span, WordArray, Words, sealed_file};
use std::fs::File;
use std::io;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

/// Bytes in each fragment of a long message: a whole number of packets at any MTU.
pub const FRAGMENT_BYTES: u32 = 32 << 10;
/// A message's last fragment may be this long, so that its last word is never split.
pub const MAX_FRAGMENT_BYTES: u32 = FRAGMENT_BYTES + Span::MAX_TAIL as u32;

pub(super) const SLOTS: u32 = if cfg!(loom) { 2 } else { 512 };
/// With twice this size, long streams on an EPYC often dropped to DRAM speed and stayed there.
pub(super) const POOL_BYTES: u32 = if cfg!(loom) { 0 } else { 512 << 10 };
pub(super) const MAPPINGS: usize = if cfg!(loom) { 2 } else { 256 };
/// Payload bytes that travel in the slot itself.
pub const SLOT_PAYLOAD: u32 = 32;

/// The words between header fields: two cache lines, since processors fetch them in pairs.
const FIELD_STRIDE: usize = if cfg!(loom) { 3 } else { 16 };
/// Responder: fragments processed, and in the high half how many of them got a NAK.
pub(super) const RESPONSES: usize = 0;
const RESPONDER_NEED_WAKEUP: usize = FIELD_STRIDE;
const REQUESTER_NEED_WAKEUP: usize = 2 * FIELD_STRIDE;
/// Requester: the direct mapping that it is using now.
pub(super) const MAPPING_IN_USE: usize = 3 * FIELD_STRIDE;
/// Requester: the offset and length of that access, within the region.
pub(super) const MAPPING_RANGE: usize = MAPPING_IN_USE + 1;
/// Responder: a copy of the NAK count, in a line that seldom changes and so is cheap to poll.
pub(super) const NAKS: usize = 4 * FIELD_STRIDE;
/// Requester: the two `iovec`s of a cross-memory write. The responder may invalidate them.
pub(super) const CROSS_MEMORY_LIST: usize = 5 * FIELD_STRIDE;
/// Requester: the id of the thread that is making that write.
pub(super) const CROSS_MEMORY_THREAD: usize = CROSS_MEMORY_LIST + 4;
/// Requester: cross-memory writes made, and in the high half their bytes.
pub(super) const CROSS_MEMORY_COUNT: usize = CROSS_MEMORY_THREAD + 1;
/// Requester: a copy of the data of that write.
pub(super) const CROSS_MEMORY_DATA: usize =
    CROSS_MEMORY_LIST + if cfg!(loom) { 0 } else { FIELD_STRIDE };
/// The longest cross-memory write: one packet at any MTU.
pub(super) const CROSS_MEMORY_BYTES: usize = if cfg!(loom) { 0 } else { 256 };
/// Responder: the generation of each live direct mapping.
pub(super) const MAPPING_LIVE: usize = CROSS_MEMORY_DATA + CROSS_MEMORY_BYTES / 8;
/// Requester: for each direct mapping, the packets that its accesses would have taken.
pub(super) const MAPPING_PACKETS: usize = MAPPING_LIVE + MAPPINGS;
const FIRST_SLOT: usize = MAPPING_PACKETS + MAPPINGS;
const SLOT_WORDS: usize = 8;
/// Where a short payload starts in its slot. For a longer one, this word holds the bytes remaining
/// and the pool offset. A short fragment ends its message, so it needs neither.
const PAYLOAD_WORD: usize = 4;
const POOL: usize = FIRST_SLOT + SLOTS as usize * SLOT_WORDS;
/// A payload never wraps: the last one of a lap runs on past the pool's end.
const POOL_OVERHANG: usize = if cfg!(loom) { 0 } else { 2 * FRAGMENT_BYTES as usize };
const WORDS: usize = POOL + (POOL_BYTES as usize + POOL_OVERHANG) / 8;
// A ring of another size needs a new link format.
const _: () = assert!(cfg!(loom) || LINK_FORMAT == 8 && WORDS == 78_464);

/// One end's mapping of a ring. The peer may write anything anywhere in it.
#[derive(Clone, Debug)]
pub struct ShmRing(WordArray<WORDS>);

impl ShmRing {
    /// Creates a ring, and the memfd for the responder to map.
    pub fn create() -> io::Result<(Self, File)> {
        let file = sealed_file("bnxt-re-link", 8 * WORDS)?;
        Ok((Self::attach(&file)?, file))
    }

    /// Maps a requester's ring.
    pub fn attach(file: &File) -> io::Result<Self> {
        Self::over(Words::in_sealed_file(file)?)
    }

    fn over(words: Words) -> io::Result<Self> {
        WordArray::new(words)
            .map(Self)
            .ok_or_else(|| io::Error::other("the link's ring has the wrong size"))
    }

    /// A ring that only this process maps.
    pub fn private() -> io::Result<Self> {
        Self::over(Words::private(WORDS)?)
    }

    /// All of the ring's words.
    #[inline]
    pub fn words(&self) -> &[AtomicU64; WORDS] {
        self.0.group(0)
    }

    /// The responder's need-wakeup flag, for requests.
    #[inline]
    pub fn responder(&self) -> NeedWakeup<'_> {
        NeedWakeup(&self.words()[RESPONDER_NEED_WAKEUP])
    }

    /// The requester's need-wakeup flag, for responses.
    #[inline]
    pub fn requester(&self) -> NeedWakeup<'_> {
        NeedWakeup(&self.words()[REQUESTER_NEED_WAKEUP])
    }

    /// The first word of the slot of fragment number `sequence`.
    #[inline]
    pub fn slot_at(sequence: u32) -> usize {
        FIRST_SLOT + (sequence % SLOTS) as usize * SLOT_WORDS
    }

    #[inline]
    fn slot(&self, sequence: u32) -> &[AtomicU64; SLOT_WORDS] {
        self.words()[Self::slot_at(sequence)..][..SLOT_WORDS].try_into().expect("a whole slot")
    }

    #[inline]
    pub(super) fn prefetch_slot_for_write(&self, sequence: u32) {
        self.0.prefetch_for_write(Self::slot_at(sequence));
    }

    #[inline]
    pub(super) fn prefetch_pool_for_write(&self, pool_at: u32, length: u32) {
        let first = POOL + pool_at as usize / 8;
        (0..length as usize / 64).for_each(|line| self.0.prefetch_for_write(first + 8 * line));
    }

    #[inline]
    pub(super) fn prefetch_slot(&self, sequence: u32) {
        self.0.prefetch(Self::slot_at(sequence));
    }

    /// Rounds a pool offset up to the end of its 4 KiB page.
    pub(super) fn end_of_pool_page(pool_at: u32) -> u32 {
        (8 * POOL as u32 + pool_at).next_multiple_of(4096) - 8 * POOL as u32
    }

    /// A fragment's payload: in its slot if it fits, or else at `pool_at`.
    #[inline]
    pub(super) fn payload(&self, sequence: u32, pool_at: u32, length: u32) -> Option<Span<'_>> {
        let at = match length <= SLOT_PAYLOAD {
            true => 8 * (Self::slot_at(sequence) + PAYLOAD_WORD),
            false => 8 * POOL + pool_at as usize,
        };
        self.0.bytes().get(at, length as usize)
    }

    /// The buffer for a cross-memory write of `length` bytes.
    pub(super) fn cross_memory_data(&self, length: usize) -> Option<Span<'_>> {
        self.0.bytes().get(8 * CROSS_MEMORY_DATA, CROSS_MEMORY_BYTES)?.get(0, length)
    }

    /// The words of a short payload. For an atomic they are the operand, which the response
    /// replaces, and the compare value.
    #[inline]
    pub(super) fn short_payload(&self, sequence: u32) -> &[AtomicU64; 4] {
        self.slot(sequence)[PAYLOAD_WORD..].try_into().expect("four words")
    }

    /// Writes a fragment. The first word, which holds its sequence number, is stored last.
    #[inline]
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

    /// Whether fragment number `sequence` has arrived.
    #[inline]
    pub(super) fn holds(&self, sequence: u32) -> bool {
        self.slot(sequence)[0].load(Relaxed) as u32 == sequence.wrapping_add(1)
    }

    #[inline]
    pub(super) fn hint(&self, sequence: u32) -> (Tag, Route) {
        let [first, route, ..] = self.slot(sequence);
        (Tag::from_bits(halves(first.load(Relaxed)).1), Route::from_bits(route.load(Relaxed)))
    }

    /// Copies out fragment number `sequence` and its pool offset, if it has arrived.
    #[inline]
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

    /// Overwrites a fragment with a NAK.
    pub(super) fn write_nak(&self, sequence: u32, refusal: &Refusal) {
        let mut words = [0u64; SLOT_WORDS - 1];
        postcard::to_slice(refusal, zerocopy::IntoBytes::as_mut_bytes(&mut words))
            .expect("every refusal fits");
        let slot = self.slot(sequence);
        slot[1..].iter().zip(words).for_each(|(word, value)| word.store(value, Relaxed));
        let tag = Tag::new().with_refused(true);
        slot[0].store(pair(sequence.wrapping_add(1), tag.into_bits()), Relaxed);
    }

    /// The NAK for a processed fragment, if it got one.
    pub(super) fn read_nak(&self, sequence: u32) -> Option<Refusal> {
        let slot = self.slot(sequence);
        Tag::from_bits(halves(slot[0].load(Relaxed)).1).refused().then(|| {
            let words: [u64; SLOT_WORDS - 1] = std::array::from_fn(|at| slot[at + 1].load(Relaxed));
            postcard::from_bytes(zerocopy::IntoBytes::as_bytes(&words))
                .unwrap_or(Refusal::Malformed)
        })
    }
}

pub(super) fn pair(low: u32, high: u32) -> u64 {
    u64::from(low) | u64::from(high) << 32
}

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
        assert_eq!(ring.read_nak(7), None);
        ring.write_nak(7, &Refusal::ReceiveKey(widest));
        assert_eq!(ring.read_nak(7), Some(Refusal::ReceiveKey(widest)));
    }
}
