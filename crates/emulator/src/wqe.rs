//! Reading send WQEs. Each header is copied once, and the copy is checked.

use bnxt_re_backend::WqeFault;
use bnxt_re_hw::{
    HEADER_SLOTS, MAX_SGE, RdmaHeader, SLOT_BYTES, STATIC_SLOTS, SendHeader, Sge, WqeFlags, WqeType,
};
use bnxt_re_os::{Ring, Span};

/// A send WQE in its ring.
#[derive(Clone, Copy)]
pub struct Wqe<'a> {
    pub header: SendHeader,
    pub kind: WqeType,
    pub flags: WqeFlags,
    /// The first slot of the next WQE.
    pub end: u32,
    ring: &'a Ring,
    /// The word at which the data starts.
    data_at: usize,
    data_slots: u32,
}

impl<'a> Wqe<'a> {
    /// The WQE at `slot`, which must end by slot `tail`.
    #[inline(always)]
    pub fn read(ring: &'a Ring, variable: bool, slot: u32, tail: u32) -> Result<Self, WqeFault> {
        let ring_slots = (ring.all().len() / 2) as u32;
        let [a, b] = ring.load(2 * slot as usize);
        let second = ring.after(2 * slot as usize, 2);
        let [c, d] = ring.load(second);
        let header = SendHeader([a, b, c, d]);
        let control = header.control();
        let slots = control.slots();
        let (limit, stride) = if variable {
            let announced = if tail > slot { tail - slot } else { tail + ring_slots - slot };
            (announced.min(HEADER_SLOTS + MAX_SGE as u32), slots)
        } else {
            (STATIC_SLOTS, STATIC_SLOTS)
        };
        if slots < HEADER_SLOTS || slots > limit {
            return Err(WqeFault::Size { slots, limit });
        }
        let end = slot + stride;
        Ok(Self {
            header,
            kind: control.kind,
            flags: control.flags,
            end: if end < ring_slots { end } else { end - ring_slots },
            ring,
            data_at: ring.after(second, 2),
            data_slots: slots - HEADER_SLOTS,
        })
    }

    #[inline(always)]
    pub fn is_inline(&self) -> bool {
        self.flags.contains(WqeFlags::INLINE)
    }

    /// The scatter entries of a WQE that is not inline.
    #[inline(always)]
    pub fn entries(&self) -> impl Iterator<Item = Sge> + use<'a> {
        let (ring, mut at) = (self.ring, self.data_at);
        (0..self.data_slots).map(move |_| {
            let sge = Sge::from_words(ring.load(at));
            at = ring.after(at, 2);
            sge
        })
    }

    /// The one scatter entry, if that is what it has.
    pub fn entry(&self) -> Option<Sge> {
        self.entries().next().filter(|_| !self.is_inline() && self.data_slots == 1)
    }

    /// Fills `target` from the inline data, starting `offset` bytes in.
    #[inline(always)]
    pub fn copy_inline(&self, offset: u32, target: Span<'_>) -> Result<(), WqeFault> {
        let (end, held) = (offset + target.len() as u32, 16 * self.data_slots);
        if end > held {
            return Err(WqeFault::ShortData { missing: end - held });
        }
        let (bytes, at) = (self.ring.bytes(), 8 * self.data_at + offset as usize);
        match bytes.get(at, target.len()) {
            Some(source) => target.copy_from(source),
            None => copy_wrapped(bytes, at % bytes.len(), target),
        }
        target.mark_defined();
        Ok(())
    }
}

#[cold]
fn copy_wrapped(ring: Span<'_>, at: usize, target: Span<'_>) {
    let before_wrap = ring.split(at).1.split(target.len()).0;
    let (first, second) = target.split(before_wrap.len());
    first.copy_from(before_wrap);
    second.copy_from(ring.split(second.len()).0);
}

/// The widest static WQE, and one word more, so that the next WQE starts within the ring.
const PLAIN_WORDS: usize = 2 * STATIC_SLOTS as usize + 1;

/// A send WQE that has no fence, does not reach the end of the ring, and whose data is inline
/// or in one scatter entry.
pub struct PlainWqe<'a> {
    pub header: SendHeader,
    /// The first slot of the next WQE.
    pub end: u32,
    words: &'a Ring,
    slots: u32,
}

impl<'a> PlainWqe<'a> {
    /// The type that the WQE at `slot` has now.
    #[inline(always)]
    pub fn kind_at(ring: &Ring, slot: u32) -> Option<WqeType> {
        let [first] = ring.get(2 * slot as usize, 1)?.load(0);
        Some(WqeType(u64::from_le(first) as u8))
    }

    /// The WQE at `slot`, if it is of that type, is plain and ends by slot `tail`.
    #[inline(always)]
    pub fn read(
        ring: &'a Ring,
        kind: WqeType,
        variable: bool,
        slot: u32,
        tail: u32,
    ) -> Option<Self> {
        let words = ring.get(2 * slot as usize, PLAIN_WORDS)?;
        let header = SendHeader(words.load(0));
        let control = header.control();
        if control.kind != kind {
            return None;
        }
        let slots = if control.kind.is_atomic() { HEADER_SLOTS + 1 } else { control.size.into() };
        let stride = if variable { slots } else { STATIC_SLOTS };
        let plain = !control.flags.intersects(WqeFlags::FENCE | WqeFlags::READ_FENCE)
            && (HEADER_SLOTS..=STATIC_SLOTS).contains(&slots)
            && tail.wrapping_sub(slot) >= stride;
        plain.then_some(Self { header, end: slot + stride, words, slots })
    }

    /// The first `length` bytes of the inline data, if there are that many.
    #[inline(always)]
    pub fn inline(&self, length: u32) -> Option<Span<'a>> {
        let held = self.header.control().flags.contains(WqeFlags::INLINE)
            && length <= 16 * (self.slots - HEADER_SLOTS);
        self.words.bytes().get(16 * HEADER_SLOTS as usize, length as usize).filter(|_| held)
    }

    /// The one scatter entry, if that is what it has.
    #[inline(always)]
    pub fn entry(&self) -> Option<Sge> {
        let single = !self.header.control().flags.contains(WqeFlags::INLINE)
            && self.slots == HEADER_SLOTS + 1;
        single.then(|| Sge::from_words(self.words.load(2 * HEADER_SLOTS as usize)))
    }
}

/// A plain SEND or WRITE, with or without an immediate, whose inline data is one slot.
pub struct ShortWqe<'a> {
    pub header: RdmaHeader,
    words: &'a Ring,
}

impl<'a> ShortWqe<'a> {
    const CONTROL: u32 =
        u32::from_le_bytes([WqeType::SEND.0, WqeFlags::INLINE.bits(), HEADER_SLOTS as u8 + 1, 0]);
    const FREE_BITS: u32 = u32::from_le_bytes([
        WqeType::SEND_WITH_IMM.0 | WqeType::RDMA_WRITE.0,
        WqeFlags::SIGNALLED.union(WqeFlags::SOLICITED).bits(),
        0,
        0,
    ]);

    /// The WQE at `slot`, if it is short.
    #[inline(always)]
    pub fn read(ring: &'a Ring, slot: u32) -> Option<Self> {
        let words = ring.get(2 * slot as usize, PLAIN_WORDS)?;
        let [first] = words.load(0);
        if u64::from_le(first) as u32 & !Self::FREE_BITS != Self::CONTROL {
            return None;
        }
        let [second, third, fourth] = words.load(1);
        let header = RdmaHeader::from_words([first, second, third, fourth]);
        (header.length.get() <= SLOT_BYTES).then_some(Self { header, words })
    }

    #[inline(always)]
    pub fn data(&self) -> [u64; 2] {
        self.words.load(2 * HEADER_SLOTS as usize)
    }
}
