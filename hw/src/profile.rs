//! The chips, and their limits.

use core::fmt;

/// The most scatter entries in one request, on any chip.
pub const MAX_SGE: usize = 13;
/// The most scatter entries in one SRQ entry.
pub const MAX_SRQ_SGE: u32 = 6;
/// The most receives in one SRQ.
pub const MAX_SRQ_WR: u32 = 65_407;
/// The most entries that a CQ can be asked to hold.
pub const MAX_CQE: u32 = 0xf_ffff;
/// The longest message, in bytes.
pub const MAX_MESSAGE: u32 = 1 << 30;

/// A generation of the chip.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub enum Profile {
    /// Static WQEs and a PSN table.
    #[default]
    Thor,
    /// Variable WQEs and an MSN table.
    Thor2,
}

impl Profile {
    /// Broadcom's PCI vendor id.
    pub const VENDOR_ID: u16 = 0x14e4;
    /// Every profile.
    pub const ALL: [Self; 2] = [Self::Thor, Self::Thor2];

    /// The lower-case name.
    pub const fn name(self) -> &'static str {
        match self {
            Self::Thor => "thor",
            Self::Thor2 => "thor2",
        }
    }

    /// The chip of that name, ignoring case and surrounding white space.
    pub fn from_name(name: &str) -> Option<Self> {
        Self::ALL.into_iter().find(|profile| profile.name().eq_ignore_ascii_case(name.trim()))
    }

    /// The PCI part id, which is also the chip number.
    pub const fn part_id(self) -> u16 {
        match self {
            Self::Thor => 0x1750,
            Self::Thor2 => 0x1760,
        }
    }

    /// Whether WQEs are of variable size, with their PSNs in an MSN table.
    #[inline]
    pub const fn is_variable(self) -> bool {
        matches!(self, Self::Thor2)
    }

    /// The most scatter entries in one request.
    pub const fn max_sge(self) -> u32 {
        match self {
            Self::Thor => 6,
            Self::Thor2 => MAX_SGE as u32,
        }
    }

    /// The most inline bytes in one request.
    pub const fn max_inline(self) -> u32 {
        self.max_sge() * crate::SLOT_BYTES
    }

    /// The deepest work queue: the largest whose indices fit a CQE's 16 bits.
    pub const fn max_wr(self) -> u32 {
        match self {
            Self::Thor => 65_407,
            Self::Thor2 => 4_224,
        }
    }
}

impl fmt::Display for Profile {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}
