//! The requester's end of a ring.

use super::ring::{NAKS, POOL_BYTES, RESPONSES, SLOT_PAYLOAD, SLOTS, halves};
use super::{Fragment, ShmRing, Tag};
use bnxt_re_backend::Refusal;
use bnxt_re_os::Span;
use std::sync::atomic::Ordering::{Acquire, Relaxed};

/// How many fragments ahead to prefetch cache lines for writing, so that a store need not wait. Any
/// further ahead, and the responder's own prefetching takes the lines back.
const PREFETCH_AHEAD: u32 = 5;
/// The longest payload to prefetch for. `memmove` writes longer ones in whole lines, with no read.
const LONGEST_PREFETCH: u32 = 2048;

/// Sends fragments in order. Each has a note `N`, which comes back with its response.
#[derive(Debug)]
pub struct RequesterRing<N> {
    memory: ShmRing,
    /// Fragments sent.
    sent: u32,
    /// Fragments whose responses have been taken.
    taken: u32,
    /// Fragments that the responder is known to have processed.
    processed: u32,
    /// The union of the tags sent since the ring was last empty.
    tags_sent: u32,
    naks_taken: u32,
    naks_known: u32,
    /// Pool bytes allocated, and freed. Both happen in ring order.
    pool_used: u32,
    pool_freed: u32,
    /// How many bytes of the pool have committed pages, or `u32::MAX` once all have.
    pool_committed: u32,
    /// Private copies, since the peer can change what is in the ring.
    notes: Box<[(Tag, N); SLOTS as usize]>,
}

/// The response to one fragment, or to a run of similar ones.
#[derive(Debug)]
pub struct Response<'a, N> {
    /// The fragment's tag.
    pub tag: Tag,
    /// The note that it was sent with.
    pub note: N,
    /// How many fragments this covers. The note is the last one's.
    pub count: u32,
    ring: &'a RequesterRing<N>,
    naks_pending: bool,
    pool_at: u32,
}

impl<N> Response<'_, N> {
    /// Whether any NAK is pending. If not, [`Self::refusal`] is `None`.
    #[inline]
    pub fn may_be_nak(&self) -> bool {
        self.naks_pending
    }

    /// The reason for the NAK, if this is one.
    pub fn refusal(&self) -> Option<Refusal> {
        self.ring.memory.read_nak(self.ring.taken.wrapping_sub(1))
    }

    /// The data that an accepted READ or atomic returned.
    #[inline]
    pub fn payload(&self) -> Span<'_> {
        let (sequence, length) = (self.ring.taken.wrapping_sub(1), self.tag.length().into());
        self.ring.memory.payload(sequence, self.pool_at, length).expect("it was reserved")
    }
}

/// Pool bytes that a payload takes: whole cache lines, or none.
fn pooled(length: u32) -> u32 {
    if length <= SLOT_PAYLOAD { 0 } else { length.next_multiple_of(64) }
}

impl<N: Copy + Default> RequesterRing<N> {
    /// The requester's end of a new ring.
    pub fn new(memory: ShmRing) -> Self {
        Self {
            memory,
            sent: 0,
            taken: 0,
            processed: 0,
            tags_sent: 0,
            naks_taken: 0,
            naks_known: 0,
            pool_used: 0,
            pool_freed: 0,
            pool_committed: 0,
            notes: Box::new([Default::default(); SLOTS as usize]),
        }
    }

    /// The ring's memory.
    #[inline]
    pub fn memory(&self) -> &ShmRing {
        &self.memory
    }

    /// How many responses have been taken, modulo 2^32.
    pub fn taken(&self) -> u32 {
        self.taken
    }

    /// How many fragments have been sent, modulo 2^32.
    pub fn sent(&self) -> u32 {
        self.sent
    }

    /// Whether the responder has yet to reach `mark`, an earlier value of [`Self::sent`].
    pub fn is_behind(&mut self, mark: u32) -> bool {
        self.refresh();
        (1..=self.sent.wrapping_sub(self.processed)).contains(&mark.wrapping_sub(self.processed))
    }

    /// Whether any fragment's response has yet to be taken.
    #[inline]
    pub fn is_waiting(&self) -> bool {
        self.sent != self.taken
    }

    /// Whether to poll for responses now: a signalled request or a NAK is pending. Polling for
    /// other responses would slow the responder, by taking the cache line that it writes for each.
    #[inline]
    pub fn needs_polling(&self) -> bool {
        Tag::from_bits(self.tags_sent).signalled()
            || self.memory.words()[NAKS].load(Relaxed) != self.naks_known.into()
    }

    /// Makes [`Self::needs_polling`] true until the ring is empty, as a signalled request does.
    #[inline]
    pub fn poll_for_responses(&mut self) {
        self.tags_sent |= Tag::new().with_signalled(true).into_bits();
    }

    /// Whether half of the slots or of the pool is in use.
    #[inline]
    pub fn is_half_full(&self) -> bool {
        self.sent.wrapping_sub(self.taken) >= SLOTS / 2
            || self.pool_used.wrapping_sub(self.pool_freed) > POOL_BYTES / 2
    }

    /// The fragments that await responses, oldest first.
    pub fn outstanding(&self) -> impl Iterator<Item = (Tag, N)> {
        (0..self.sent.wrapping_sub(self.taken))
            .map(|at| self.notes[(self.taken.wrapping_add(at) % SLOTS) as usize])
    }

    /// The last fragment sent, read back from the ring. The peer may have changed it.
    pub fn last_sent(&self) -> Option<Fragment> {
        Some(self.memory.read(self.sent.wrapping_sub(1))?.0)
    }

    /// Where the next fragment's payload goes, if there is room for it.
    #[inline(always)]
    pub fn reserve(&self, length: u32) -> Option<Span<'_>> {
        if self.sent.wrapping_sub(self.taken) == SLOTS
            || length > SLOT_PAYLOAD
                && self.pool_used.wrapping_sub(self.pool_freed) + pooled(length) > POOL_BYTES
        {
            return None;
        }
        self.memory.payload(self.sent, self.pool_used & POOL_BYTES.wrapping_sub(1), length)
    }

    /// Sets the operand and compare value of the reserved fragment.
    #[inline]
    pub fn set_operands(&self, operand: u64, compare: u64) {
        self.set_words([operand, compare]);
    }

    /// Sets the first two words of the reserved fragment's short payload.
    #[inline]
    pub fn set_words(&self, [first, second]: [u64; 2]) {
        let words = self.memory.short_payload(self.sent);
        words[0].store(first, Relaxed);
        words[1].store(second, Relaxed);
    }

    /// Prefetches the next slot for writing, when a fragment is likely to follow.
    #[inline]
    pub fn prefetch_next_slot(&self) {
        self.memory.prefetch_slot_for_write(self.sent);
    }

    /// Sends the reserved fragment.
    #[inline(always)]
    pub fn send(&mut self, fragment: &Fragment, note: N) {
        let sequence = self.sent;
        self.memory.write(sequence, fragment, self.pool_used & POOL_BYTES.wrapping_sub(1));
        self.memory.prefetch_slot_for_write(sequence.wrapping_add(PREFETCH_AHEAD));
        self.notes[(sequence % SLOTS) as usize] = (fragment.tag, note);
        if fragment.remaining > SLOT_PAYLOAD {
            let taken = pooled(fragment.tag.length().into());
            self.pool_used = self.pool_used.wrapping_add(taken);
            if self.pool_used.saturating_add(taken) > self.pool_committed {
                self.avoid_new_pages();
            }
            if taken <= LONGEST_PREFETCH {
                let later = self.pool_used.wrapping_add(PREFETCH_AHEAD * taken);
                self.memory.prefetch_pool_for_write(later & POOL_BYTES.wrapping_sub(1), taken);
            }
        }
        self.tags_sent |= fragment.tag.into_bits();
        self.sent = sequence.wrapping_add(1);
    }

    /// Called when the next such payload would commit a new page. That costs more than polling for
    /// responses, and the pool restarts from its beginning once they are all taken.
    #[cold]
    fn avoid_new_pages(&mut self) {
        self.poll_for_responses();
        let reached = ShmRing::end_of_pool_page(self.pool_used.min(POOL_BYTES));
        let is_all = reached >= POOL_BYTES;
        self.pool_committed = if is_all { u32::MAX } else { self.pool_committed.max(reached) };
    }

    /// Reads the responder's count, and returns whether there are responses to take.
    #[inline]
    pub fn refresh(&mut self) -> bool {
        let (processed, naks) = halves(self.memory.words()[RESPONSES].load(Acquire));
        // Ignore a count outside the outstanding range: the peer is not trusted.
        if processed.wrapping_sub(self.taken) <= self.sent.wrapping_sub(self.taken) {
            (self.processed, self.naks_known) = (processed, naks);
        }
        // A short READ or atomic response comes in its slot, so prefetch that along with the count.
        if self.notes[(self.taken % SLOTS) as usize].0.kind().fetches() {
            self.memory.prefetch_slot(self.taken);
        }
        self.processed != self.taken
    }

    /// The next response that [`Self::refresh`] found.
    #[inline]
    pub fn take(&mut self) -> Option<Response<'_, N>> {
        self.take_run(|_| false, |_, _| false)
    }

    /// Discards the leading responses that are to RoCE packets, which need no handling.
    pub fn discard_packet_responses(&mut self) {
        self.refresh();
        while self.notes[(self.taken % SLOTS) as usize].0.is_packet() && self.take().is_some() {}
    }

    /// As [`Self::take`]. If `merges` accepts the fragment's tag, the response also covers the
    /// following fragments that were accepted, have the same tag and have `alike` notes.
    #[inline]
    pub fn take_run(
        &mut self,
        merges: impl Fn(Tag) -> bool,
        alike: impl Fn(&N, &N) -> bool,
    ) -> Option<Response<'_, N>> {
        if self.processed == self.taken {
            self.naks_taken = self.naks_known;
            if !self.is_waiting() {
                // Restart the pool, so that a link that keeps up touches few of its pages.
                (self.tags_sent, self.pool_used, self.pool_freed) = (0, 0, 0);
            }
            return None;
        }
        let naks_pending = self.naks_known != self.naks_taken;
        let note_of = |sequence: u32| &self.notes[(sequence % SLOTS) as usize];
        let &(tag, ref first) = note_of(self.taken);
        let mut end = self.taken.wrapping_add(1);
        if merges(tag) && !naks_pending {
            while end != self.processed && note_of(end).0 == tag && alike(first, &note_of(end).1) {
                end = end.wrapping_add(1);
            }
        }
        let (note, count) = (note_of(end.wrapping_sub(1)).1, end.wrapping_sub(self.taken));
        let pool_at = self.pool_freed & POOL_BYTES.wrapping_sub(1);
        self.pool_freed = self.pool_freed.wrapping_add(count * pooled(tag.length().into()));
        self.taken = end;
        Some(Response { tag, note, count, ring: self, naks_pending, pool_at })
    }
}
