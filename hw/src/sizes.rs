//! Ring sizes. The userspace driver and the kernel compute them separately, and must agree.

use crate::{HEADER_SLOTS, MAX_CQE, Profile, SLOT_BYTES, STATIC_SLOTS};

/// WQEs of the widest size that a send queue keeps free.
const SPARE_WQES: u32 = 128;

/// How a driver rounds the number of entries in a ring.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Depths {
    /// As asked.
    Exact,
    /// Up to a power of two, as older providers do.
    PowerOfTwo,
}

impl Depths {
    /// The entries of a ring that holds `capacity` and keeps one free.
    pub const fn entries(self, capacity: u32) -> u32 {
        match self {
            Self::Exact => capacity + 1,
            Self::PowerOfTwo => (capacity + 1).next_power_of_two(),
        }
    }
}

/// The capacity that a driver requests for a CQ of `cqe` entries, and whether it is doubled.
///
/// A doubled CQ needs its doorbell only once in half a ring.
pub const fn cq_request(cqe: u32) -> (u32, bool) {
    if cqe <= MAX_CQE / 2 { (2 * cqe, true) } else { (cqe, false) }
}

/// The shape of a send queue and of the table that follows it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct SendGeometry {
    /// Whether WQEs are variable and the table holds MSN entries.
    pub variable: bool,
    /// Slots in the ring.
    pub slots: u32,
    /// Slots in the widest WQE.
    pub widest: u32,
}

impl SendGeometry {
    /// The ring for these capabilities, which must be within the profile's limits.
    pub fn new(profile: Profile, depths: Depths, max_wr: u32, max_sge: u32, inline: u32) -> Self {
        let wqes = depths.entries(max_wr + SPARE_WQES);
        if profile.is_variable() {
            let widest = HEADER_SLOTS + max_sge.max(inline.div_ceil(SLOT_BYTES));
            Self { variable: true, slots: (widest * wqes).next_multiple_of(256), widest }
        } else {
            Self { variable: false, slots: STATIC_SLOTS * wqes, widest: STATIC_SLOTS }
        }
    }

    /// Where the doorbell's and the CQE's indices wrap.
    #[inline]
    pub const fn indices(self) -> u32 {
        if self.variable { self.slots } else { self.slots / STATIC_SLOTS }
    }

    /// The most slots that requests may occupy at once.
    #[inline]
    pub const fn usable_slots(self) -> u32 {
        self.slots - SPARE_WQES * self.widest - 1
    }

    /// The requests of the widest size that can be outstanding.
    pub fn depth(self) -> u32 {
        self.slots
            .saturating_sub(1)
            .checked_div(self.widest)
            .unwrap_or(0)
            .saturating_sub(SPARE_WQES)
    }

    /// The most requests that can be outstanding. A variable-size queue holds more when they are
    /// small.
    pub const fn most_wqes(self) -> u32 {
        self.usable_slots() / if self.variable { HEADER_SLOTS } else { STATIC_SLOTS }
    }

    /// Entries allocated for the PSN or MSN table.
    pub const fn table_entries(self) -> u32 {
        if self.variable { self.slots.next_power_of_two() } else { self.indices() }
    }

    /// Eight-byte words in the ring and its table together.
    pub const fn words(self) -> usize {
        let entry_words = if self.variable { 1 } else { 2 };
        2 * self.slots as usize + entry_words * self.table_entries() as usize
    }
}

/// The shape of a receive queue or SRQ.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ReceiveGeometry {
    /// Entries in the ring, of which one stays free.
    pub entries: u32,
    /// Slots in each entry.
    pub entry_slots: u32,
}

impl ReceiveGeometry {
    /// A QP's own receive queue.
    pub fn own(profile: Profile, depths: Depths, max_wr: u32, max_sge: u32) -> Self {
        let entry_slots = if profile.is_variable() { HEADER_SLOTS + max_sge } else { STATIC_SLOTS };
        Self { entries: depths.entries(max_wr), entry_slots }
    }

    /// A shared receive queue.
    pub const fn shared(depths: Depths, max_wr: u32) -> Self {
        Self { entries: depths.entries(max_wr), entry_slots: STATIC_SLOTS }
    }

    /// Eight-byte words in the ring.
    pub const fn words(self) -> usize {
        2 * self.entries as usize * self.entry_slots as usize
    }
}
