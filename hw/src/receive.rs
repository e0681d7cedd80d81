//! Receive WQEs, for a QP's own queue and for SRQs.

use crate::{WqeControl, WqeType};
use zerocopy::little_endian::U32;
use zerocopy::{FromBytes, Immutable, IntoBytes};

/// The first slot of a receive WQE. The second is unused, and scatter entries follow it.
#[derive(Clone, Copy, Debug, Default, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct ReceiveHeader {
    /// `RECEIVE`, no flags, and the size in slots.
    pub control: WqeControl,
    /// Unused.
    pub reserved: U32,
    /// Twenty bits that come back in the CQE.
    pub tag: U32,
    /// Unused.
    pub unused: U32,
}
layout!(ReceiveHeader: 2 words, tag @ 8);

impl ReceiveHeader {
    /// The valid bits of `tag`.
    pub const TAG_MASK: u32 = (1 << 20) - 1;

    /// The header of a receive that fills `slots`.
    #[inline]
    pub fn new(slots: u8, tag: u32) -> Self {
        let control = WqeControl { kind: WqeType::RECEIVE, size: slots, ..WqeControl::default() };
        Self { control, tag: tag.into(), ..Self::default() }
    }
}
