//! Send WQEs: two header slots, then scatter entries or inline data.

use crate::HEADER_SLOTS;
use core::fmt;
use zerocopy::little_endian::{U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes};

code! {
    /// A WQE's opcode.
    WqeType {
        /// SEND.
        SEND = 0x00,
        /// SEND with an immediate.
        SEND_WITH_IMM = 0x01,
        /// SEND that invalidates one of the receiver's keys.
        SEND_WITH_INV = 0x02,
        /// RDMA WRITE.
        RDMA_WRITE = 0x04,
        /// RDMA WRITE with an immediate.
        RDMA_WRITE_WITH_IMM = 0x05,
        /// RDMA READ.
        RDMA_READ = 0x06,
        /// Atomic compare-and-swap.
        CMP_AND_SWP = 0x08,
        /// Atomic fetch-and-add.
        FETCH_AND_ADD = 0x0b,
        /// Invalidates a local key.
        LOCAL_INV = 0x0c,
        /// Binds a memory window.
        BIND = 0x0e,
        /// A receive.
        RECEIVE = 0x80,
    }
}

impl WqeType {
    /// Whether this is one of the three SENDs.
    #[inline]
    pub const fn is_send(self) -> bool {
        self.0 <= Self::SEND_WITH_INV.0
    }

    /// Whether this is one of the two WRITEs.
    #[inline]
    pub const fn is_write(self) -> bool {
        matches!(self, Self::RDMA_WRITE | Self::RDMA_WRITE_WITH_IMM)
    }

    /// Whether this is one of the two atomics.
    #[inline]
    pub const fn is_atomic(self) -> bool {
        matches!(self, Self::CMP_AND_SWP | Self::FETCH_AND_ADD)
    }

    /// Whether this is a READ or an atomic, whose response carries data.
    #[inline]
    pub const fn fetches(self) -> bool {
        matches!(self, Self::RDMA_READ) || self.is_atomic()
    }

    /// Whether the request sends no packet.
    #[inline]
    pub const fn is_local(self) -> bool {
        matches!(self, Self::LOCAL_INV | Self::BIND)
    }
}

/// A send WQE's flags.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, FromBytes, IntoBytes, Immutable)]
#[repr(transparent)]
pub struct WqeFlags(u8);

/// The rights that a BIND gives. They are not in the order of the verbs flags.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, FromBytes, IntoBytes, Immutable)]
#[repr(transparent)]
pub struct BindAccess(u8);

/// How a BIND treats its window.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, FromBytes, IntoBytes, Immutable)]
#[repr(transparent)]
pub struct BindFlags(u8);

bitflags::bitflags! {
    impl WqeFlags: u8 {
        /// Write a CQE on success.
        const SIGNALLED = 0x01;
        /// Wait for earlier reads and atomics.
        const READ_FENCE = 0x02;
        /// Wait for all earlier WQEs.
        const FENCE = 0x04;
        /// Wake a receiver that is armed for solicited completions.
        const SOLICITED = 0x08;
        /// The data follows the header.
        const INLINE = 0x10;
    }

    impl BindAccess: u8 {
        /// Peers may read.
        const REMOTE_READ = 0x02;
        /// Peers may write.
        const REMOTE_WRITE = 0x04;
        /// Peers may use atomics.
        const REMOTE_ATOMIC = 0x08;
    }

    impl BindFlags: u8 {
        /// Peers address the window from zero.
        const ZERO_BASED = 0x01;
        /// The window is of type 2.
        const TYPE_2 = 0x02;
    }
}

/// The first four bytes of a WQE.
#[derive(Clone, Copy, Debug, Default, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct WqeControl {
    /// The opcode.
    pub kind: WqeType,
    /// The send flags.
    pub flags: WqeFlags,
    /// The size in slots. Atomics and local operations need not give one: see [`Self::slots`].
    pub size: u8,
    /// Zero.
    pub reserved: u8,
}

impl WqeControl {
    /// The slots that the WQE fills.
    #[inline]
    pub const fn slots(self) -> u32 {
        if self.kind.is_atomic() {
            HEADER_SLOTS + 1
        } else if self.kind.is_local() {
            HEADER_SLOTS
        } else {
            self.size as u32
        }
    }
}

/// The header of an RC SEND, WRITE or READ, and of a LOCAL_INV.
#[derive(Clone, Copy, Debug, Default, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct RdmaHeader {
    /// Type, flags and size.
    pub control: WqeControl,
    /// The immediate, as an integer, or the key to invalidate.
    pub immediate: U32,
    /// Bytes in the message.
    pub length: U32,
    /// Zero.
    pub reserved: U32,
    /// The remote address.
    pub address: U64,
    /// The remote key.
    pub rkey: U32,
    /// Unused.
    pub unused: U32,
}
layout!(RdmaHeader: 4 words, immediate @ 4, length @ 8, address @ 16, rkey @ 24);

/// The header of a UD SEND.
#[derive(Clone, Copy, Debug, Default, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct UdHeader {
    /// Type, flags and size.
    pub control: WqeControl,
    /// The immediate, as an integer.
    pub immediate: U32,
    /// Bytes in the message.
    pub length: U32,
    /// The destination's Q_Key. If bit 31 is set, the sending QP's own Q_Key is used.
    pub qkey: U32,
    /// The destination QP number, in 24 bits.
    pub remote_qp: U32,
    /// The address vector, in 20 bits.
    pub av_id: U32,
    /// Unused.
    pub unused: U64,
}
layout!(UdHeader: 4 words, immediate @ 4, length @ 8, qkey @ 12, remote_qp @ 16, av_id @ 20);

/// The header of an atomic.
#[derive(Clone, Copy, Debug, Default, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct AtomicHeader {
    /// Type and flags.
    pub control: WqeControl,
    /// The remote key.
    pub rkey: U32,
    /// The remote address.
    pub address: U64,
    /// The value to swap in, or the addend.
    pub operand: U64,
    /// The value to compare with.
    pub compare: U64,
}
layout!(AtomicHeader: 4 words, rkey @ 4, address @ 8, operand @ 16, compare @ 24);

/// A BIND.
#[derive(Clone, Copy, Debug, Default, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct BindHeader {
    /// Always `BIND`.
    pub kind: WqeType,
    /// Signalling and fences.
    pub flags: WqeFlags,
    /// The window's remote access rights.
    pub access: BindAccess,
    /// Zero.
    pub reserved: u8,
    /// The window's type and addressing.
    pub window: BindFlags,
    /// Zero.
    pub padding: [u8; 3],
    /// The key of the region that the window is bound to.
    pub parent_key: U32,
    /// The window's new key.
    pub window_key: U32,
    /// The window's first address.
    pub address: U64,
    /// Bytes in the window, in 40 bits.
    pub length: U64,
}
layout!(BindHeader: 4 words, access @ 2, window @ 4, parent_key @ 8, window_key @ 12,
    address @ 16, length @ 24);

impl BindHeader {
    /// The longest window.
    pub const MAX_LENGTH: u64 = (1 << 40) - 1;
}

/// A scatter entry: one slot.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Sge {
    /// The address of the first byte, in the region's address space.
    pub address: U64,
    /// The region's local key.
    pub lkey: U32,
    /// The length in bytes.
    pub length: U32,
}
layout!(Sge: 2 words, lkey @ 8, length @ 12);

impl Sge {
    /// An entry for `length` bytes at `address`.
    #[inline]
    pub const fn new(address: u64, lkey: u32, length: u32) -> Self {
        Self { address: U64::new(address), lkey: U32::new(lkey), length: U32::new(length) }
    }
}

/// The two header slots of a send WQE of any type.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct SendHeader(pub [u64; 4]);

impl SendHeader {
    /// The part that all types share.
    #[inline]
    pub fn control(self) -> WqeControl {
        RdmaHeader::from_words(self.0).control
    }

    /// Bytes that the request moves.
    #[inline]
    pub fn length(self) -> u32 {
        let header = RdmaHeader::from_words(self.0);
        if header.control.kind.is_atomic() { 8 } else { header.length.get() }
    }
}

macro_rules! display_by_names {
    ($($flags:ty),*) => {$(
        impl fmt::Display for $flags {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                bitflags::parser::to_writer(self, f)
            }
        }
    )*};
}
display_by_names!(WqeFlags, BindAccess, BindFlags);
