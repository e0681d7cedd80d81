//! Fragments: the unit of a request on a link, as the packet is on the wire.

use bitfield_struct::bitfield;
use bnxt_re_backend::{Key, QpNum};
use bnxt_re_hw::{NetworkType, Psn, WqeType};

/// A fragment's opcode, length and flags.
#[bitfield(u32)]
#[derive(PartialEq, Eq)]
pub struct Tag {
    /// Payload bytes, or the bytes that a READ asks for.
    pub length: u16,
    /// The request's type.
    #[bits(4)]
    pub kind: WqeType,
    /// The fragment begins its message.
    pub first: bool,
    /// The fragment ends its message.
    pub last: bool,
    /// The fragment is a whole UD message, preceded by its network header.
    pub datagram: bool,
    /// The PSNs since the previous fragment were used by requests that bypassed the ring.
    pub after_direct: bool,
    /// The request is signalled. Only the requester reads this. This bit, the type and `solicited`
    /// are spaced as in a WQE, so that one shift moves all three.
    pub signalled: bool,
    /// The response need not wake a sleeping requester.
    pub quiet: bool,
    /// Set by the responder: the slot now holds a NAK.
    pub refused: bool,
    /// The message is solicited.
    pub solicited: bool,
    /// The sender's path MTU, as [`bnxt_re_backend::Mtu`] numbers it.
    #[bits(3)]
    pub mtu: u8,
    /// A fault rule wants a NAK. The fragment's immediate is the status, and its address the rule.
    pub injected: bool,
}

impl Tag {
    /// The tag of a fragment that carries a RoCE packet and its envelope. The fragment's address
    /// identifies the capture that has recorded the packet.
    pub const PACKET: Self = Self::new().with_kind(WqeType(0xf)).with_quiet(true);

    /// Whether this is [`Self::PACKET`].
    #[inline]
    pub fn is_packet(self) -> bool {
        self.kind() == Self::PACKET.kind()
    }

    /// Whether the requester may be waiting for the response before it sends more.
    #[inline]
    pub fn is_awaited(self) -> bool {
        self.signalled() || self.kind().fetches()
    }
}

/// A fragment's destination QP, source QP and PSN.
#[bitfield(u64)]
#[derive(PartialEq, Eq)]
pub struct Route {
    /// The responder's QP number.
    #[bits(20)]
    pub to: u32,
    /// The requester's QP number.
    #[bits(20)]
    pub from: u32,
    /// The PSN of the fragment's first packet.
    #[bits(24)]
    pub psn: Psn,
}

impl Route {
    /// The route of the fragment `packets` later.
    #[inline]
    #[must_use]
    pub fn plus(self, packets: u32) -> Self {
        // The PSN is at the top, so it wraps by itself.
        Self(self.0.wrapping_add(u64::from(packets) << 40))
    }
}

/// Part of a request, or all of a small one.
#[derive(Clone, Copy, Debug, Default)]
pub struct Fragment {
    /// The opcode, length and flags.
    pub tag: Tag,
    /// The QP numbers and PSN.
    pub route: Route,
    /// The immediate, the key to invalidate, or [`Self::rd_atomic_depth`].
    pub immediate: u32,
    /// The remote key, or a datagram's Q_Key.
    pub key: Key,
    /// The remote address of this fragment's first byte, or [where a datagram is from](Self::sender).
    pub address: u64,
    /// Bytes from this fragment's first to the end of the message.
    pub remaining: u32,
}

impl Fragment {
    /// Records a datagram's source QP, whose number may be too large for a [`Route`].
    #[must_use]
    pub fn sent_by(self, qp: QpNum, network: NetworkType) -> Self {
        let route = self.route.with_from(qp.0 % (1 << Route::FROM_BITS));
        Self { route, address: u64::from(qp.0) << 8 | u64::from(network.0), ..self }
    }

    /// The QP that a datagram is from, and the kind of its network header.
    pub fn sender(&self) -> (QpNum, NetworkType) {
        (QpNum(self.address as u32 >> 8), NetworkType(self.address as u8 & 3))
    }

    /// Encodes a [`Self::rd_atomic_depth`] as the `immediate` of a READ or an atomic.
    pub fn encode_rd_atomic_depth(limit: u8, outstanding: u8) -> u32 {
        u32::from_le_bytes([limit, outstanding, 0, 0])
    }

    /// The requester's `max_rd_atomic`, and how many READs and atomics it has outstanding, if
    /// stated.
    pub fn rd_atomic_depth(&self) -> Option<(u8, u8)> {
        let [limit, outstanding, ..] = self.immediate.to_le_bytes();
        let is_stated = self.tag.kind().fetches() && !self.tag.injected() && limit != 0;
        is_stated.then_some((limit, outstanding))
    }
}
