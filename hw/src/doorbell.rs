//! The doorbell word.

use bitfield_struct::bitfield;

code! {
    /// The queue and the operation of a doorbell.
    DoorbellType {
        /// The send queue's next free WQE (static) or slot (variable).
        SQ = 0,
        /// The receive queue's next free entry.
        RQ = 1,
        /// The SRQ's next free entry.
        SRQ = 2,
        /// Arms the SRQ's limit, which is in the index.
        SRQ_ARM = 3,
        /// The CQ's next unread entry.
        CQ = 4,
        /// As `CQ`, and asks for an event on the next solicited completion.
        CQ_ARM_SOLICITED = 5,
        /// As `CQ`, and asks for an event on the next completion.
        CQ_ARM_ANY = 6,
        /// The driver has moved to the resized ring.
        CQ_CUT_OFF_ACK = 9,
    }
}

/// The eight bytes by which a driver gives the NIC a queue's new producer or consumer index.
#[bitfield(u64)]
#[derive(PartialEq, Eq)]
pub struct Doorbell {
    /// The producer or consumer index.
    #[bits(24)]
    #[inline]
    pub index: u32,
    /// Flips each time the index wraps.
    #[inline]
    pub epoch: bool,
    /// On arming doorbells, the queue's toggle word.
    #[bits(2)]
    #[inline]
    pub toggle: u8,
    #[bits(5)]
    __: u8,
    /// The QP, CQ or SRQ.
    #[bits(20)]
    #[inline]
    pub id: u32,
    #[bits(6)]
    __: u8,
    /// Set by every current driver.
    #[inline]
    pub valid: bool,
    __: bool,
    /// The queue and the operation.
    #[bits(4)]
    #[inline]
    pub kind: DoorbellType,
}

impl Doorbell {
    /// The largest queue id.
    pub const MAX_ID: u32 = (1 << 20) - 1;

    /// The reserved bits that are set.
    pub const fn stray_bits(self) -> u64 {
        let cleared = self.with_index(0).with_epoch(false).with_toggle(0).with_id(0);
        cleared.with_valid(false).with_kind(DoorbellType(0)).0
    }

    /// A valid doorbell for index 0, epoch 0.
    pub const fn start(kind: DoorbellType, id: u32) -> Self {
        Self::new().with_valid(true).with_kind(kind).with_id(id & Self::MAX_ID)
    }

    /// Advances the index by `step`, which must not reach the end of the ring.
    #[inline]
    #[must_use]
    pub const fn plus(self, step: u32) -> Self {
        Self(self.0 + step as u64)
    }

    /// Advances the index by `step` in a ring of `size`, flipping the epoch at the wrap.
    #[inline]
    #[must_use]
    pub const fn advanced(self, step: u32, size: u32) -> Self {
        if self.index() + step < size {
            return self.plus(step);
        }
        core::hint::cold_path();
        Self((self.plus(step).0 - size as u64) ^ (1 << Self::EPOCH_OFFSET))
    }
}
