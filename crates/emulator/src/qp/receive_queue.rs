//! Taking receive WQEs from an RQ or an SRQ.

use bnxt_re_backend::{Error, Fill, PdId, ReceiveRing, Result, within};
use bnxt_re_hw::{Doorbell, HEADER_SLOTS, MAX_SGE, ReceiveHeader, Sge, WqeType};
use bnxt_re_os::Ring;

/// A receive WQE, copied out of its ring so that the driver may reuse the entry.
#[derive(Default)]
pub struct Receive {
    pub tag: u32,
    /// The domain whose keys it uses.
    pub pd: PdId,
    count: usize,
    entries: [Sge; MAX_SGE],
}

impl Receive {
    #[inline]
    pub fn entries(&self) -> impl Iterator<Item = Sge> + Clone {
        self.list().iter().copied()
    }

    #[inline]
    pub fn list(&self) -> &[Sge] {
        &self.entries[..self.count.min(MAX_SGE)]
    }

    /// The sum of its SGEs' lengths.
    pub fn room(&self) -> u32 {
        self.entries().fold(0, |room, sge| room.saturating_add(sge.length.get()))
    }
}

/// The device's end of a receive ring.
pub struct ReceiveReader {
    receives: ReceiveRing,
    pub pd: PdId,
    head: u32,
    /// The driver's index when the doorbell was last looked at.
    tail: u32,
    /// The first receive that the hooks have not been shown.
    pub shown: u32,
    /// For an SRQ: raise an event when fewer than this remain.
    pub limit: u32,
}

/// Consecutive receives, for the fast path.
pub struct ReceiveRun<'a> {
    words: &'a Ring,
    at: usize,
    stride: usize,
}

impl ReceiveRun<'_> {
    const SLOTS: u8 = HEADER_SLOTS as u8 + 1;
    const WORDS: usize = 2 * Self::SLOTS as usize;

    /// The next receive's tag and scatter entry, if it has exactly one.
    #[inline]
    pub fn peek_single(&self) -> Option<(u32, Sge)> {
        let words = self.words.get(self.at as u32 as usize, Self::WORDS)?;
        let header = ReceiveHeader::from_words(words.load(0));
        ((header.control.kind, header.control.size) == (WqeType::RECEIVE, Self::SLOTS))
            .then(|| (header.tag.get() & ReceiveHeader::TAG_MASK, Sge::from_words(words.load(4))))
    }

    #[inline]
    pub fn advance(&mut self) {
        self.at += self.stride;
    }
}

/// `None` if there was no receive, and otherwise whether it is well formed.
pub type Taken = Option<bool>;

impl ReceiveReader {
    pub fn new(receives: ReceiveRing, pd: PdId) -> Result<Self> {
        let geometry = receives.geometry;
        within("the receive ring's entries", geometry.entries, ReceiveHeader::TAG_MASK)?;
        let fits = (HEADER_SLOTS..=HEADER_SLOTS + MAX_SGE as u32).contains(&geometry.entry_slots)
            && (1..=receives.ring.all().len()).contains(&geometry.words());
        if !fits {
            return Err(Error::Invalid(format!(
                "the receive ring does not have the shape {geometry:?}"
            )));
        }
        Ok(Self { receives, pd, head: 0, tail: 0, shown: 0, limit: 0 })
    }

    /// One past the last receive taken.
    pub fn head(&self) -> u32 {
        self.head
    }

    pub fn capacity(&self) -> u32 {
        self.receives.geometry.entries - 1
    }

    /// The receives that have been announced and not taken.
    pub fn posted(&self) -> Fill {
        let (entries, latched) =
            (self.receives.geometry.entries, self.receives.registers.latched());
        let tail = if latched.index() < entries { latched.index() } else { self.tail };
        Fill { used: (tail + entries - self.head) % entries, size: self.capacity() }
    }

    pub fn latch(&self, doorbell: Doorbell) {
        self.receives.registers.ring(doorbell);
    }

    pub fn reset(&mut self) {
        (self.head, self.tail, self.shown) = (0, 0, 0);
        self.latch(Doorbell::new());
    }

    /// Reads the latched doorbell. One that points outside the ring announces nothing.
    #[inline]
    fn refresh(&mut self) {
        let tail = self.receives.registers.latched().index();
        if tail < self.receives.geometry.entries {
            self.tail = tail;
        }
    }

    #[inline]
    fn is_empty(&mut self) -> bool {
        self.head == self.tail && {
            self.refresh();
            self.head == self.tail
        }
    }

    /// The word at which the next receive starts.
    #[inline]
    fn head_word(&self) -> usize {
        2 * (self.head * self.receives.geometry.entry_slots) as usize
    }

    /// Moves past `count` receives, which do not go beyond the end of the ring.
    #[inline]
    pub fn skip(&mut self, count: u32) {
        self.head =
            if self.head + count == self.receives.geometry.entries { 0 } else { self.head + count };
    }

    /// The receives from the next up to the tail or the end of the ring.
    #[inline]
    pub fn run(&mut self) -> ReceiveRun<'_> {
        self.refresh();
        let geometry = self.receives.geometry;
        let end = if self.tail < self.head { geometry.entries } else { self.tail };
        let stride = 2 * geometry.entry_slots as usize;
        let usable = if stride < ReceiveRun::WORDS { 0 } else { end as usize * stride };
        ReceiveRun {
            words: self.receives.ring.get(0, usable).unwrap_or(&self.receives.ring),
            at: self.head_word(),
            stride,
        }
    }

    /// Copies the next receive into `receive`. A malformed one is used up too.
    #[inline]
    pub fn take(&mut self, receive: &mut Receive) -> Taken {
        if self.is_empty() {
            return None;
        }
        let index = self.head;
        self.skip(1);
        Some(self.read(index, receive).1)
    }

    /// Copies any entry into `receive`. Gives its header, and whether it is well formed.
    #[inline]
    pub fn read(&self, index: u32, receive: &mut Receive) -> (ReceiveHeader, bool) {
        let (ring, geometry) = (&*self.receives.ring, self.receives.geometry);
        let at = 2 * (index * geometry.entry_slots) as usize;
        let header = ReceiveHeader::from_words(ring.load(at));
        (receive.tag, receive.pd) = (header.tag.get() & ReceiveHeader::TAG_MASK, self.pd);
        let count = u32::from(header.control.size).wrapping_sub(HEADER_SLOTS);
        if header.control.kind != WqeType::RECEIVE || count > geometry.entry_slots - HEADER_SLOTS {
            return (header, false);
        }
        receive.count = count as usize;
        for (slot, sge) in
            (HEADER_SLOTS as usize..).zip(receive.entries.iter_mut().take(count as usize))
        {
            *sge = Sge::from_words(ring.load(at + 2 * slot));
        }
        (header, true)
    }

    /// Whether an SRQ has just fallen below its limit, which that disarms.
    #[inline]
    pub fn passed_limit(&mut self) -> bool {
        if self.limit == 0 {
            return false;
        }
        self.refresh();
        let entries = self.receives.geometry.entries;
        let passed = (self.tail + entries - self.head) % entries < self.limit;
        if passed {
            self.limit = 0;
        }
        passed
    }
}
