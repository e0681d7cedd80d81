//! Packet sequence numbers, and the tables that record them for each WQE.

use bitfield_struct::bitfield;
use core::fmt;

/// A packet sequence number: 24 bits that wrap.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Psn(u32);

impl Psn {
    /// The number in the low 24 bits of `value`.
    #[inline]
    pub const fn from_bits(value: u32) -> Self {
        Self(value & 0xff_ffff)
    }

    /// The number.
    #[inline]
    pub const fn into_bits(self) -> u32 {
        self.0
    }

    /// The number `packets` later.
    #[inline]
    #[must_use]
    pub const fn plus(self, packets: u32) -> Self {
        Self::from_bits(self.0.wrapping_add(packets))
    }

    /// The number that follows a message of `bytes`, at an `mtu` that is a power of two.
    #[inline]
    #[must_use]
    pub const fn after(self, bytes: u32, mtu: u32) -> Self {
        if bytes <= mtu {
            return self.plus(1);
        }
        core::hint::cold_path();
        self.plus(Self::packets(bytes, mtu.trailing_zeros() as u8))
    }

    /// The packets that `bytes` take at an MTU of `1 << mtu_shift`. An empty message takes one.
    #[inline]
    pub const fn packets(bytes: u32, mtu_shift: u8) -> u32 {
        (bytes.saturating_sub(1) >> mtu_shift) + 1
    }
}

impl fmt::Display for Psn {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:#08x}", self.0)
    }
}

/// Thor's record of a WQE's packets, stored at the WQE's own index.
#[bitfield(u128)]
#[derive(PartialEq, Eq)]
pub struct PsnEntry {
    /// The WQE's first PSN; 0 on UD.
    #[bits(24)]
    #[inline]
    pub first: Psn,
    /// The verbs opcode, which only software reads.
    #[inline]
    pub opcode: u8,
    /// The next WQE's first PSN; 0 on UD.
    #[bits(24)]
    #[inline]
    pub next: Psn,
    __: u8,
    /// The WQE's index.
    #[inline]
    pub start: u16,
    #[bits(48)]
    __: u64,
}

impl PsnEntry {
    /// The entry of the WQE at index `start`.
    #[inline]
    pub const fn of(first: Psn, next: Psn, opcode: u8, start: u16) -> Self {
        // The setters would check again that each PSN fits.
        let low = first.0 as u64
            | (opcode as u64) << Self::OPCODE_OFFSET
            | (next.0 as u64) << Self::NEXT_OFFSET;
        Self(low as u128 | (start as u128) << Self::START_OFFSET)
    }

    /// The words to store in the table.
    #[inline]
    pub const fn to_words(self) -> [u64; 2] {
        [(self.0 as u64).to_le(), ((self.0 >> 64) as u64).to_le()]
    }
}

/// Thor2's record of a WQE's packets. Entries are written in sequence.
#[bitfield(u64)]
#[derive(PartialEq, Eq)]
pub struct MsnEntry {
    /// The WQE's first PSN.
    #[bits(24)]
    #[inline]
    pub first: Psn,
    /// The next WQE's first PSN.
    #[bits(24)]
    #[inline]
    pub next: Psn,
    /// The WQE's first slot.
    #[inline]
    pub start: u16,
}

impl MsnEntry {
    /// The entry of the WQE at slot `start`.
    #[inline]
    pub const fn of(first: Psn, next: Psn, start: u16) -> Self {
        Self(
            first.0 as u64
                | (next.0 as u64) << Self::NEXT_OFFSET
                | (start as u64) << Self::START_OFFSET,
        )
    }

    /// The word to store in the table.
    #[inline]
    pub const fn to_words(self) -> [u64; 1] {
        [self.0.to_le()]
    }
}
