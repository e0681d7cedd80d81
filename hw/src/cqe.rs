//! Completion queue entries: three words that depend on the type, then a control word.

use bitfield_struct::bitfield;
use zerocopy::little_endian::{U16, U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes};

code! {
    /// Which layout a CQE has.
    CqeType {
        /// One or more send WQEs have completed.
        REQUESTER = 0,
        /// An RC receive has completed.
        RC_RECEIVE = 1,
        /// A UD receive has completed.
        UD_RECEIVE = 2,
        /// The QP will write no more CQEs to this CQ.
        TERMINAL = 14,
        /// The CQ continues in its resized ring.
        CUT_OFF = 15,
    }
}

code! {
    /// The completion status of a send WQE.
    RequesterStatus {
        /// Success.
        OK = 0,
        /// The responder sent an unexpected response.
        BAD_RESPONSE = 1,
        /// The message is too long.
        LOCAL_LENGTH = 2,
        /// The WQE is malformed.
        LOCAL_QP_OPERATION = 3,
        /// A local key check failed.
        LOCAL_PROTECTION = 4,
        /// A bind or an invalidation failed.
        MEMORY_MANAGEMENT = 5,
        /// The responder found the request invalid.
        REMOTE_INVALID_REQUEST = 6,
        /// The responder's key check failed.
        REMOTE_ACCESS = 7,
        /// The responder could not use its receive WQE.
        REMOTE_OPERATION = 8,
        /// The RNR retry count was exhausted.
        RNR_RETRIES_EXCEEDED = 9,
        /// The transport retry count was exhausted.
        RETRIES_EXCEEDED = 10,
        /// The WQE was flushed because the QP is in the error state.
        FLUSHED = 11,
    }
}

code! {
    /// The completion status of a receive WQE.
    ReceiveStatus {
        /// Success.
        OK = 0,
        /// The key check of a WRITE with immediate failed.
        LOCAL_ACCESS = 1,
        /// The message is longer than the receive's buffers.
        LOCAL_LENGTH = 2,
        /// The receive WQE's lkey check failed.
        LOCAL_PROTECTION = 3,
        /// The WQE is malformed.
        LOCAL_QP_OPERATION = 4,
        /// An invalidation failed.
        MEMORY_MANAGEMENT = 5,
        /// The request was invalid.
        REMOTE_INVALID_REQUEST = 6,
        /// The QP failed while the receive was in use.
        FLUSHED = 7,
        /// The NIC flushed the receive.
        HARDWARE_FLUSH = 8,
    }
}

code! {
    /// The network header type of a received datagram.
    NetworkType {
        /// RoCE v1.
        ROCE_V1 = 0,
        /// RoCE v2 on IPv4.
        IPV4 = 2,
        /// RoCE v2 on IPv6.
        IPV6 = 3,
    }
}

/// The flags of a receive CQE.
#[bitfield(u16)]
#[derive(PartialEq, Eq)]
pub struct ReceiveFlags {
    /// The receive came from an SRQ.
    #[inline]
    pub shared: bool,
    /// The CQE holds an immediate.
    #[inline]
    pub immediate: bool,
    /// The CQE holds a key that the message invalidated.
    #[inline]
    pub invalidated: bool,
    /// The message was an RDMA WRITE.
    #[inline]
    pub rdma_write: bool,
    /// On UD, the network header.
    #[bits(2)]
    #[inline]
    pub network: NetworkType,
    #[bits(10)]
    __: u16,
}

impl ReceiveFlags {
    /// Whether the CQE holds an immediate or a key.
    #[inline]
    pub const fn has_value(self) -> bool {
        self.0 & const { Self::new().with_immediate(true).with_invalidated(true).0 } != 0
    }
}

/// A CQE's last word. The NIC writes it last and the driver reads it first.
#[bitfield(u64)]
#[derive(PartialEq, Eq)]
pub struct CqeControl {
    /// The toggle bit: set on the first pass through the ring, and inverted on each later one.
    #[inline]
    pub phase: bool,
    /// The layout of the other three words.
    #[bits(4)]
    #[inline]
    pub kind: CqeType,
    #[bits(3)]
    __: u8,
    /// A [`RequesterStatus`] or a [`ReceiveStatus`].
    #[inline]
    pub status: u8,
    /// Meaningful only in a receive CQE.
    #[bits(16)]
    #[inline]
    pub flags: ReceiveFlags,
    /// The receive WQE's tag.
    #[bits(20)]
    #[inline]
    pub tag: u32,
    #[bits(4)]
    __: u8,
    /// On UD, bits 16 to 23 of the sender's QP number.
    #[inline]
    pub source_qp_high: u8,
}

impl CqeControl {
    /// Whether the CQE has this type and a successful status.
    #[inline]
    pub const fn is_successful(self, kind: CqeType) -> bool {
        const TYPE_AND_STATUS: u64 = CqeControl::new().with_kind(CqeType(15)).with_status(255).0;
        self.0 & TYPE_AND_STATUS == (kind.0 as u64) << Self::KIND_OFFSET
    }
}

/// The body of a `REQUESTER` CQE.
#[derive(Clone, Copy, Debug, Default, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct RequesterCqe {
    /// The QP handle that the driver gave when it created the QP.
    pub handle: U64,
    /// One past the last completed WQE. In an error CQE of a variable-size queue, the WQE's first
    /// slot.
    pub index: U16,
    /// Zero.
    pub reserved: [u8; 14],
}
layout!(RequesterCqe: 3 words, index @ 8);

impl RequesterCqe {
    /// The body with this handle and index.
    #[inline]
    pub fn of(handle: u64, index: u16) -> Self {
        // Built field by field, it would go through the stack, and reading it back as words would
        // stall store forwarding.
        Self::from_words([handle.to_le(), u64::from(index).to_le(), 0])
    }
}

/// The body of an `RC_RECEIVE` CQE.
#[derive(Clone, Copy, Debug, Default, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct RcCqe {
    /// Bytes in the message.
    pub length: U32,
    /// The immediate, as an integer, or the invalidated key.
    pub immediate: U32,
    /// The QP handle that the driver gave when it created the QP.
    pub handle: U64,
    /// The memory region's handle, which only kernel consumers use.
    pub region_cookie: U64,
}
layout!(RcCqe: 3 words, immediate @ 4, handle @ 8, region_cookie @ 16);

/// The body of a `UD_RECEIVE` CQE.
#[derive(Clone, Copy, Debug, Default, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct UdCqe {
    /// Bytes received, with the network header, in 14 bits.
    pub length: U16,
    /// The VLAN tag.
    pub vlan: U16,
    /// The immediate, as an integer.
    pub immediate: U32,
    /// The QP handle that the driver gave when it created the QP.
    pub handle: U64,
    /// The sender's MAC address.
    pub source_mac: [u8; 6],
    /// Bits 0 to 15 of the sender's QP number.
    pub source_qp_low: U16,
}
layout!(UdCqe: 3 words, immediate @ 4, handle @ 8, source_mac @ 16, source_qp_low @ 22);

impl UdCqe {
    /// The valid bits of `length`.
    pub const LENGTH_MASK: u16 = 0x3fff;
}

/// The body of a `TERMINAL` CQE.
#[derive(Clone, Copy, Debug, Default, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct TerminalCqe {
    /// The QP handle that the driver gave when it created the QP.
    pub handle: U64,
    /// One past the last completed send WQE.
    pub sq_index: U16,
    /// One past the last completed receive WQE.
    pub rq_index: U16,
    /// Zero.
    pub reserved: [u8; 12],
}
layout!(TerminalCqe: 3 words, sq_index @ 8, rq_index @ 10);

impl TerminalCqe {
    /// The index reported for a queue that this CQE does not cover.
    pub const NO_INDEX: u16 = 0xffff;
}

/// A whole CQE of any type.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Cqe {
    /// The words whose layout depends on the type.
    pub body: [u64; 3],
    /// The phase, type and status.
    pub control: CqeControl,
}
static_assertions::assert_eq_size!(Cqe, [u64; Cqe::WORDS]);

impl Cqe {
    /// Eight-byte words in a CQE.
    pub const WORDS: usize = 4;

    /// Reads a CQE from words copied out of a ring.
    #[inline]
    pub const fn from_words([a, b, c, control]: [u64; Self::WORDS]) -> Self {
        Self { body: [a, b, c], control: CqeControl::from_bits(u64::from_le(control)) }
    }

    /// Which word of the body holds the QP's handle.
    #[inline]
    pub const fn handle_word(&self) -> usize {
        matches!(self.control.kind(), CqeType::RC_RECEIVE | CqeType::UD_RECEIVE) as usize
    }

    /// The QP handle that the driver gave when it created the QP.
    #[inline]
    pub const fn handle(&self) -> u64 {
        u64::from_le(self.body[self.handle_word()])
    }

    /// The QP that sent a datagram.
    #[inline]
    pub fn source_qp(&self) -> u32 {
        let low = UdCqe::from_words(self.body).source_qp_low.get();
        u32::from(self.control.source_qp_high()) << 16 | u32::from(low)
    }
}
