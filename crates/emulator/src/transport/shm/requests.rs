//! The requester's end of a lane.

use super::ring::{ANSWERED, POOL_BYTES, REFUSALS, SLOT_PAYLOAD, SLOTS, halves};
use super::{Fragment, ShmRing, Tag};
use bnxt_re_backend::Refusal;
use bnxt_re_os::Span;
use std::sync::atomic::Ordering::{Acquire, Relaxed};

/// How many fragments ahead to claim cache lines, so that a store need not wait for them. Any
/// sooner, and the responder's own prefetching takes them back.
const CLAIM_AHEAD: u32 = 5;
/// `memmove` writes longer payloads in whole lines, which need no claim.
const LONGEST_CLAIM: u32 = 2048;

/// Sends fragments in order, and hands back a note `N` with the answer to each.
#[derive(Debug)]
pub struct RequestRing<N> {
    memory: ShmRing,
    /// Fragments sent.
    sent: u32,
    /// Fragments whose answers have been taken.
    taken: u32,
    /// Fragments known to be answered.
    answered: u32,
    /// The union of the tags sent since the lane was last empty.
    tags_sent: u32,
    refusals_taken: u32,
    refusals_known: u32,
    /// Pool bytes handed out, and given back. Both go in order.
    pool_used: u32,
    pool_freed: u32,
    /// How far into the pool pages have been committed, or the most if all have.
    pool_committed: u32,
    /// Kept here, since the peer can change what is in the lane.
    notes: Box<[(Tag, N); SLOTS as usize]>,
}

/// What became of a fragment.
#[derive(Debug)]
pub struct Answer<'a, N> {
    /// What the fragment was.
    pub tag: Tag,
    /// The note that it was sent with.
    pub note: N,
    /// How many fragments it answers. The note is the last one's.
    pub count: u32,
    ring: &'a RequestRing<N>,
    refusals_pending: bool,
    pool_at: u32,
}

impl<N> Answer<'_, N> {
    /// Whether [`Self::refusal`] is worth asking.
    #[inline(always)]
    pub fn may_be_refused(&self) -> bool {
        self.refusals_pending
    }

    /// Why it was refused, if it was.
    pub fn refusal(&self) -> Option<Refusal> {
        self.ring.memory.read_refusal(self.ring.taken.wrapping_sub(1))
    }

    /// What an accepted READ or atomic fetched.
    #[inline(always)]
    pub fn payload(&self) -> Span<'_> {
        let sequence = self.ring.taken.wrapping_sub(1);
        self.ring
            .memory
            .payload(sequence, self.pool_at, self.tag.length().into())
            .expect("it was reserved")
    }
}

/// Pool bytes that a payload takes: whole cache lines, or none.
#[inline(always)]
fn pooled(length: u32) -> u32 {
    if length <= SLOT_PAYLOAD { 0 } else { length.next_multiple_of(64) }
}

impl<N: Copy + Default> RequestRing<N> {
    /// The requester's end of a fresh lane.
    pub fn new(memory: ShmRing) -> Self {
        let notes = Box::new([Default::default(); SLOTS as usize]);
        let (sent, taken, answered, refusals_taken, refusals_known, pool_used, pool_freed) =
            Default::default();
        Self {
            memory,
            sent,
            taken,
            answered,
            tags_sent: 0,
            refusals_taken,
            refusals_known,
            pool_used,
            pool_freed,
            pool_committed: 0,
            notes,
        }
    }

    /// The lane.
    #[inline(always)]
    pub fn memory(&self) -> &ShmRing {
        &self.memory
    }

    /// A count that moves whenever an answer is taken.
    pub fn taken(&self) -> u32 {
        self.taken
    }

    /// How many fragments have been sent, modulo 2^32.
    pub fn sent(&self) -> u32 {
        self.sent
    }

    /// Whether the responder has yet to come to where [`Self::sent`] once stood.
    pub fn is_behind(&mut self, mark: u32) -> bool {
        self.refresh();
        (1..=self.sent.wrapping_sub(self.answered)).contains(&mark.wrapping_sub(self.answered))
    }

    /// Whether any fragment's answer has yet to be taken.
    #[inline(always)]
    pub fn is_waiting(&self) -> bool {
        self.sent != self.taken
    }

    /// Whether an answer matters now. Watching for those that do not would slow the responder,
    /// which must take the cache line back for each.
    #[inline(always)]
    pub fn is_expecting(&self) -> bool {
        Tag::from_bits(self.tags_sent).signalled()
            || self.memory.words()[REFUSALS].load(Relaxed) != self.refusals_known.into()
    }

    /// Makes every outstanding answer matter, as a signalled request's does.
    #[inline]
    pub fn expect_answers(&mut self) {
        self.tags_sent |= Tag::new().with_signalled(true).into_bits();
    }

    /// Whether half of the slots or of the pool is in use.
    #[inline]
    pub fn is_half_full(&self) -> bool {
        self.sent.wrapping_sub(self.taken) >= SLOTS / 2
            || self.pool_used.wrapping_sub(self.pool_freed) > POOL_BYTES / 2
    }

    /// The fragments that await their answers, oldest first.
    pub fn outstanding(&self) -> impl Iterator<Item = (Tag, N)> {
        (0..self.sent.wrapping_sub(self.taken))
            .map(|at| self.notes[(self.taken.wrapping_add(at) % SLOTS) as usize])
    }

    /// What the last fragment seems to have been. The peer can change it.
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
    #[inline(always)]
    pub fn set_operands(&self, operand: u64, compare: u64) {
        self.set_words([operand, compare]);
    }

    /// Sets the first two words of the reserved fragment's short payload.
    #[inline(always)]
    pub fn set_words(&self, [first, second]: [u64; 2]) {
        let words = self.memory.short_payload(self.sent);
        words[0].store(first, Relaxed);
        words[1].store(second, Relaxed);
    }

    /// Starts to claim the next slot's cache line, for a fragment that is likely to follow.
    #[inline(always)]
    pub fn expect_send(&self) {
        self.memory.prefetch_slot_for_write(self.sent);
    }

    /// Sends the reserved fragment.
    #[inline(always)]
    pub fn send(&mut self, fragment: &Fragment, note: N) {
        let sequence = self.sent;
        self.memory.write(sequence, fragment, self.pool_used & POOL_BYTES.wrapping_sub(1));
        self.memory.prefetch_slot_for_write(sequence.wrapping_add(CLAIM_AHEAD));
        self.notes[(sequence % SLOTS) as usize] = (fragment.tag, note);
        if fragment.remaining > SLOT_PAYLOAD {
            let taken = pooled(fragment.tag.length().into());
            self.pool_used = self.pool_used.wrapping_add(taken);
            if self.pool_used.saturating_add(taken) > self.pool_committed {
                self.spare_fresh_pages();
            }
            if taken <= LONGEST_CLAIM {
                let later = self.pool_used.wrapping_add(CLAIM_AHEAD * taken);
                self.memory.prefetch_pool_for_write(later & POOL_BYTES.wrapping_sub(1), taken);
            }
        }
        self.tags_sent |= fragment.tag.into_bits();
        self.sent = sequence.wrapping_add(1);
    }

    /// Another such payload would commit a page, which costs more than looking for answers: with
    /// them all taken, the pool starts again.
    #[cold]
    fn spare_fresh_pages(&mut self) {
        self.expect_answers();
        let reached = ShmRing::end_of_pool_page(self.pool_used.min(POOL_BYTES));
        let is_all = reached >= POOL_BYTES;
        self.pool_committed = if is_all { u32::MAX } else { self.pool_committed.max(reached) };
    }

    /// Looks at the responder's count, and says whether there are answers to take.
    #[inline(always)]
    pub fn refresh(&mut self) -> bool {
        let (answered, refusals) = halves(self.memory.words()[ANSWERED].load(Acquire));
        // A count outside what is outstanding is a peer's nonsense, and answers nothing.
        if answered.wrapping_sub(self.taken) <= self.sent.wrapping_sub(self.taken) {
            (self.answered, self.refusals_known) = (answered, refusals);
        }
        // A short answer comes in its slot, and is fetched alongside the count.
        if self.notes[(self.taken % SLOTS) as usize].0.kind().fetches() {
            self.memory.prefetch_slot(self.taken);
        }
        self.answered != self.taken
    }

    /// The next answer that [`Self::refresh`] found.
    #[inline(always)]
    pub fn take(&mut self) -> Option<Answer<'_, N>> {
        self.take_run(|_| false, |_, _| false)
    }

    /// Takes the leading answers for as long as they are to packets, which need none.
    pub fn forget_packets(&mut self) {
        self.refresh();
        while self.notes[(self.taken % SLOTS) as usize].0.is_packet() && self.take().is_some() {}
    }

    /// As [`Self::take`]. If `merges` the fragment's tag, the answer also covers those behind it
    /// that were accepted, have the same tag and are `alike` in their notes.
    #[inline(always)]
    pub fn take_run(
        &mut self,
        merges: impl Fn(Tag) -> bool,
        alike: impl Fn(&N, &N) -> bool,
    ) -> Option<Answer<'_, N>> {
        if self.answered == self.taken {
            self.refusals_taken = self.refusals_known;
            if !self.is_waiting() {
                // A lane that keeps up then touches few of the pool's pages.
                (self.tags_sent, self.pool_used, self.pool_freed) = (0, 0, 0);
            }
            return None;
        }
        let refusals_pending = self.refusals_known != self.refusals_taken;
        let note_of = |sequence: u32| &self.notes[(sequence % SLOTS) as usize];
        let &(tag, ref first) = note_of(self.taken);
        let mut end = self.taken.wrapping_add(1);
        if merges(tag) && !refusals_pending {
            while end != self.answered && note_of(end).0 == tag && alike(first, &note_of(end).1) {
                end = end.wrapping_add(1);
            }
        }
        let (note, count) = (note_of(end.wrapping_sub(1)).1, end.wrapping_sub(self.taken));
        let pool_at = self.pool_freed & POOL_BYTES.wrapping_sub(1);
        self.pool_freed = self.pool_freed.wrapping_add(count * pooled(tag.length().into()));
        self.taken = end;
        Some(Answer { tag, note, count, ring: self, refusals_pending, pool_at })
    }
}
