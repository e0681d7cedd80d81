//! The parser of send WQEs. A header is copied out of the ring once, and the copy is checked.

use bitfield_struct::bitfield;
use bnxt_re_backend::{Key, WqeFault};
use bnxt_re_hw::{
    AtomicHeader, HEADER_SLOTS, MAX_SGE, RdmaHeader, SLOT_BYTES, STATIC_SLOTS, SendHeader, Sge,
    WqeFlags, WqeType,
};
use bnxt_re_os::{Ring, Span};

/// Where a WQE is in its send queue. It is one word, since it is copied for every fragment.
#[bitfield(u64)]
pub struct WqePosition {
    /// The WQE's first slot.
    pub slot: u32,
    /// The WQE's index, as CQEs count.
    pub index: u32,
}

/// A WQE's header, copied and not yet checked.
#[derive(Clone, Copy)]
pub(crate) struct RawWqe<'a> {
    header: SendHeader,
    ring: &'a Ring,
    slot: u32,
    /// The word at which the data starts.
    data_at: usize,
}

impl<'a> RawWqe<'a> {
    #[inline(always)]
    pub fn copy(ring: &'a Ring, slot: u32) -> Self {
        if let Some(wqe) = Self::copy_contiguous(ring, slot) {
            return wqe;
        }
        std::hint::cold_path();
        let at = 2 * slot as usize;
        let second = ring.after(at, 2);
        let ([a, b], [c, d]) = (ring.load(at), ring.load(second));
        Self { header: SendHeader([a, b, c, d]), ring, slot, data_at: ring.after(second, 2) }
    }

    /// As [`Self::copy`], unless the header or the first data slot reaches the end of the ring.
    #[inline(always)]
    pub fn copy_contiguous(ring: &'a Ring, slot: u32) -> Option<Self> {
        let at = 2 * slot as usize;
        let header = SendHeader(ring.get(at, 7)?.load(0));
        Some(Self { header, ring, slot, data_at: at + 4 })
    }

    /// The same header, if its control word has `bits` under `mask`. With constants for both, the
    /// compiler drops every later test of those bits.
    #[inline(always)]
    pub fn matching(mut self, mask: u32, bits: u32) -> Option<Self> {
        let (word, mask, bits) = (u64::from_le(self.header.0[0]), u64::from(mask), u64::from(bits));
        self.header.0[0] = (word & !mask | bits).to_le();
        (word & mask == bits).then_some(self)
    }

    /// The opcode at `slot`, as a hint: the program can still change it.
    #[inline]
    pub fn peek_kind(ring: &Ring, slot: u32) -> Option<WqeType> {
        let [word] = ring.get(2 * slot as usize, 1)?.load(0);
        Some(SendHeader([word, 0, 0, 0]).control().kind)
    }

    /// Checks the WQE's size. It must end by slot `tail`.
    #[inline(always)]
    pub fn parse(self, variable: bool, tail: u32) -> Result<Wqe<'a>, WqeFault> {
        let Self { header, ring, slot, data_at } = self;
        let (control, ring_slots) = (header.control(), (ring.all().len() / 2) as u32);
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
        Ok(Wqe {
            header,
            kind: control.kind,
            flags: control.flags,
            end: if end < ring_slots { end } else { end - ring_slots },
            ring,
            data_at,
            data_slots: slots - HEADER_SLOTS,
        })
    }
}

/// A send WQE whose size has been checked. Its data is still in the ring.
#[derive(Clone, Copy)]
pub struct Wqe<'a> {
    /// The copy of its header.
    pub header: SendHeader,
    /// Its opcode.
    pub kind: WqeType,
    /// Its flags.
    pub flags: WqeFlags,
    /// The first slot of the next WQE.
    pub end: u32,
    ring: &'a Ring,
    data_at: usize,
    data_slots: u32,
}

impl<'a> Wqe<'a> {
    /// Whether its data slots hold the payload, and not SGEs.
    #[inline]
    pub fn is_inline(&self) -> bool {
        self.flags.contains(WqeFlags::INLINE)
    }

    /// Its data slots, read as SGEs.
    #[inline]
    pub fn entries(&self) -> impl Iterator<Item = Sge> + use<'a> {
        let (ring, mut at) = (self.ring, self.data_at);
        (0..self.data_slots).map(move |_| {
            let sge = Sge::from_words(ring.load(at));
            at = ring.after(at, 2);
            sge
        })
    }

    /// The rkey and the remote address of a WRITE, a READ or an atomic.
    #[inline]
    pub(crate) fn target(&self) -> (Key, u64) {
        if self.kind.is_atomic() {
            let AtomicHeader { rkey, address, .. } = AtomicHeader::from_words(self.header.0);
            return (Key(rkey.get()), address.get());
        }
        let RdmaHeader { rkey, address, .. } = RdmaHeader::from_words(self.header.0);
        (Key(rkey.get()), address.get())
    }

    /// Its data slot, if it has exactly one.
    #[inline]
    pub(crate) fn only_slot(&self) -> Option<[u64; 2]> {
        (self.data_slots == 1).then(|| self.ring.load(self.data_at))
    }

    /// Its SGE, if it has exactly one.
    #[inline]
    pub(crate) fn only_entry(&self) -> Option<Sge> {
        self.only_slot().filter(|_| !self.is_inline()).map(Sge::from_words)
    }

    /// Its whole inline payload, unless that is missing or wraps around the ring.
    #[inline(always)]
    pub(crate) fn inline(&self) -> Option<Span<'a>> {
        let length = self.header.length();
        let is_held = self.is_inline() && length <= SLOT_BYTES * self.data_slots;
        self.ring.bytes().get(8 * self.data_at, length as usize).filter(|_| is_held)
    }

    /// Fills `target` from the inline payload, starting `offset` bytes in.
    #[inline]
    pub(crate) fn copy_inline(&self, offset: u32, target: Span<'_>) -> Result<(), WqeFault> {
        let (end, held) = (offset + target.len() as u32, SLOT_BYTES * self.data_slots);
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
