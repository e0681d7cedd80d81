//! InfiniBand's transport headers, for RC and UD.

use super::icrc;
use bnxt_re_backend::{Key, Mtu, QpNum};
use bnxt_re_hw::{Psn, WqeType};

/// The operation part of a BTH opcode.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Operation {
    /// Part of an RC request. Only a last packet's type says whether there is an immediate.
    Request(WqeType),
    /// A UD SEND.
    Datagram(WqeType),
    /// Part of a READ response.
    ReadResponse,
    /// The response to an atomic.
    AtomicAck,
    /// An ACK or a NAK.
    #[default]
    Ack,
}

/// The AETH syndrome: an ACK, an RNR NAK or a NAK.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Syndrome(pub u8);

impl Syndrome {
    /// An ACK with no credit count.
    pub const ACK: Self = Self(0x1f);
    /// NAK: PSN sequence error.
    pub const SEQUENCE: Self = Self(0x60);
    /// NAK: invalid request.
    pub const INVALID_REQUEST: Self = Self(0x61);
    /// NAK: remote access error.
    pub const ACCESS: Self = Self(0x62);
    /// NAK: remote operational error, such as a bad key in the responder's receive.
    pub const OPERATION: Self = Self(0x63);

    /// An RNR NAK. `timer` is the code for how long to wait.
    pub fn not_ready(timer: u8) -> Self {
        Self(0x20 | timer & 0x1f)
    }

    /// Whether this is an ACK, with or without credits.
    pub fn is_ack(self) -> bool {
        self.0 & 0x60 == 0
    }

    /// The timer, if it is an RNR NAK.
    pub fn rnr_timer(self) -> Option<u8> {
        (self.0 & 0x60 == 0x20).then_some(self.0 & 0x1f)
    }
}

impl Default for Syndrome {
    fn default() -> Self {
        Self::ACK
    }
}

/// A packet's headers. The fields that its operation does not carry keep their defaults.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Header {
    /// The operation.
    pub operation: Operation,
    /// Whether this is a message's first or only packet.
    pub first: bool,
    /// Whether this is a message's last or only packet.
    pub last: bool,
    /// The solicited event bit.
    pub solicited: bool,
    /// The AckReq bit.
    pub ack_request: bool,
    /// The destination QP.
    pub to: QpNum,
    /// The packet sequence number.
    pub psn: Psn,
    /// The virtual address in a RETH or an AtomicETH.
    pub address: u64,
    /// The remote key, or a datagram's Q_Key.
    pub key: Key,
    /// The DMA length: the bytes of the whole WRITE or READ.
    pub length: u32,
    /// An atomic's swap or add data, or in its response the original data.
    pub operand: u64,
    /// A compare-and-swap's compare data.
    pub compare: u64,
    /// The immediate, or the key to invalidate.
    pub immediate: u32,
    /// A datagram's source QP.
    pub from: QpNum,
    /// The AETH syndrome: an ACK, an RNR NAK or a NAK.
    pub syndrome: Syndrome,
    /// The message sequence number: how many messages the responder has completed, in 24 bits.
    pub msn: u32,
}

bitflags::bitflags! {
    /// What an opcode implies. The extended headers are in the order in which they follow the BTH.
    #[derive(Clone, Copy)]
    struct OpcodeTraits: u16 {
        const FIRST = 1;
        const LAST = 1 << 1;
        const PAYLOAD = 1 << 2;
        const DETH = 1 << 3;
        const RETH = 1 << 4;
        const ATOMIC = 1 << 5;
        const AETH = 1 << 6;
        const ATOMIC_ACK = 1 << 7;
        const IMMEDIATE = 1 << 8;
    }
}

const BTH_BYTES: usize = 12;
const DEFAULT_PKEY: u16 = 0xffff;
const RC_OPCODES: std::ops::RangeInclusive<u8> = 0x00..=0x17;
const UD_OPCODES: [u8; 2] = [0x64, 0x65];

#[inline]
fn decode_opcode(opcode: u8) -> Option<(Operation, OpcodeTraits)> {
    use {OpcodeTraits as T, Operation::*, WqeType as W};
    let (middle, bare) = (T::PAYLOAD, T::FIRST | T::LAST);
    let (first, last, only) = (middle | T::FIRST, middle | T::LAST, middle | bare);
    Some(match opcode {
        0x00 => (Request(W::SEND), first),
        0x01 => (Request(W::SEND), middle),
        0x02 => (Request(W::SEND), last),
        0x03 => (Request(W::SEND_WITH_IMM), last | T::IMMEDIATE),
        0x04 => (Request(W::SEND), only),
        0x05 => (Request(W::SEND_WITH_IMM), only | T::IMMEDIATE),
        0x06 => (Request(W::RDMA_WRITE), first | T::RETH),
        0x07 => (Request(W::RDMA_WRITE), middle),
        0x08 => (Request(W::RDMA_WRITE), last),
        0x09 => (Request(W::RDMA_WRITE_WITH_IMM), last | T::IMMEDIATE),
        0x0a => (Request(W::RDMA_WRITE), only | T::RETH),
        0x0b => (Request(W::RDMA_WRITE_WITH_IMM), only | T::RETH | T::IMMEDIATE),
        0x0c => (Request(W::RDMA_READ), bare | T::RETH),
        0x0d => (ReadResponse, first | T::AETH),
        0x0e => (ReadResponse, middle),
        0x0f => (ReadResponse, last | T::AETH),
        0x10 => (ReadResponse, only | T::AETH),
        0x11 => (Ack, bare | T::AETH),
        0x12 => (AtomicAck, bare | T::AETH | T::ATOMIC_ACK),
        0x13 => (Request(W::CMP_AND_SWP), bare | T::ATOMIC),
        0x14 => (Request(W::FETCH_AND_ADD), bare | T::ATOMIC),
        0x16 => (Request(W::SEND_WITH_INV), last | T::IMMEDIATE),
        0x17 => (Request(W::SEND_WITH_INV), only | T::IMMEDIATE),
        0x64 => (Datagram(W::SEND), only | T::DETH),
        0x65 => (Datagram(W::SEND_WITH_IMM), only | T::DETH | T::IMMEDIATE),
        _ => return None,
    })
}

impl Header {
    /// The most bytes of headers.
    pub const MAX_BYTES: usize = BTH_BYTES + 28;

    /// A whole message in one packet, with no extended header filled in.
    pub fn only(operation: Operation, to: QpNum, psn: Psn) -> Self {
        Self { operation, first: true, last: true, to, psn, ..Self::default() }
    }

    #[inline]
    fn opcode(&self) -> (u8, OpcodeTraits) {
        let operation = match self.operation {
            Operation::Request(kind) if !self.last && kind.is_send() => {
                Operation::Request(WqeType::SEND)
            }
            Operation::Request(_) if !self.last => Operation::Request(WqeType::RDMA_WRITE),
            operation => operation,
        };
        let fits = |opcode| {
            let (decoded, traits) = decode_opcode(opcode)?;
            let place = (traits.contains(OpcodeTraits::FIRST), traits.contains(OpcodeTraits::LAST));
            (decoded == operation && place == (self.first, self.last)).then_some((opcode, traits))
        };
        RC_OPCODES.chain(UD_OPCODES).find_map(fits).expect("the device makes only what exists")
    }

    /// Writes the headers for a payload of that length, and returns their size.
    #[inline]
    pub fn encode(&self, payload: usize, into: &mut [u8; Self::MAX_BYTES]) -> usize {
        let ((opcode, traits), mut size) = (self.opcode(), 0);
        let mut put = |bytes: &[u8]| {
            into[size..][..bytes.len()].copy_from_slice(bytes);
            size += bytes.len();
        };
        let tagged = |top: u8, low: u32| (u32::from(top) << 24 | low & 0xff_ffff).to_be_bytes();
        put(&[opcode, u8::from(self.solicited) << 7 | (payload.wrapping_neg() as u8 & 3) << 4]);
        put(&DEFAULT_PKEY.to_be_bytes());
        put(&tagged(0, self.to.0));
        put(&tagged(u8::from(self.ack_request) << 7, self.psn.into_bits()));
        if traits.contains(OpcodeTraits::DETH) {
            put(&self.key.0.to_be_bytes());
            put(&tagged(0, self.from.0));
        }
        if traits.intersects(OpcodeTraits::RETH | OpcodeTraits::ATOMIC) {
            put(&self.address.to_be_bytes());
            put(&self.key.0.to_be_bytes());
        }
        if traits.contains(OpcodeTraits::RETH) {
            put(&self.length.to_be_bytes());
        }
        if traits.contains(OpcodeTraits::AETH) {
            put(&tagged(self.syndrome.0, self.msn));
        }
        if traits.intersects(OpcodeTraits::ATOMIC | OpcodeTraits::ATOMIC_ACK) {
            put(&self.operand.to_be_bytes());
        }
        if traits.contains(OpcodeTraits::ATOMIC) {
            put(&self.compare.to_be_bytes());
        }
        if traits.contains(OpcodeTraits::IMMEDIATE) {
            put(&self.immediate.to_be_bytes());
        }
        size
    }

    /// Parses a packet, from its BTH to its ICRC, and returns the payload's range. Returns `None`
    /// for a packet that is malformed, or of another transport or partition.
    #[inline]
    pub fn decode(packet: &[u8]) -> Option<(Self, std::ops::Range<usize>)> {
        fn take<const N: usize>(rest: &mut &[u8]) -> Option<[u8; N]> {
            let (bytes, later) = rest.split_first_chunk()?;
            *rest = later;
            Some(*bytes)
        }
        let word = |rest: &mut &[u8]| take(rest).map(u32::from_be_bytes);
        let long = |rest: &mut &[u8]| take(rest).map(u64::from_be_bytes);
        let end = packet.len().checked_sub(icrc::BYTES).filter(|end| end % 4 == 0)?;
        let rest = &mut &packet[..end];
        let ([opcode, flags, pkey @ ..], to, psn) = (take::<4>(rest)?, word(rest)?, word(rest)?);
        let (operation, traits) = decode_opcode(opcode)?;
        // This port is a full member of the partition, so it accepts limited members too.
        if flags & 0x0f != 0 || u16::from_be_bytes(pkey) | 0x8000 != DEFAULT_PKEY {
            return None;
        }
        let mut header = Self {
            first: traits.contains(OpcodeTraits::FIRST),
            last: traits.contains(OpcodeTraits::LAST),
            solicited: flags & 0x80 != 0,
            ack_request: psn >> 31 != 0,
            ..Self::only(operation, QpNum(to & 0xff_ffff), Psn::from_bits(psn))
        };
        if traits.contains(OpcodeTraits::DETH) {
            (header.key, header.from) = (Key(word(rest)?), QpNum(word(rest)? & 0xff_ffff));
        }
        if traits.intersects(OpcodeTraits::RETH | OpcodeTraits::ATOMIC) {
            (header.address, header.key) = (long(rest)?, Key(word(rest)?));
        }
        if traits.contains(OpcodeTraits::RETH) {
            header.length = word(rest)?;
        }
        if traits.contains(OpcodeTraits::AETH) {
            let aeth = word(rest)?;
            (header.syndrome, header.msn) = (Syndrome((aeth >> 24) as u8 & 0x7f), aeth & 0xff_ffff);
        }
        if traits.intersects(OpcodeTraits::ATOMIC | OpcodeTraits::ATOMIC_ACK) {
            header.operand = long(rest)?;
        }
        if traits.contains(OpcodeTraits::ATOMIC) {
            header.compare = long(rest)?;
        }
        if traits.contains(OpcodeTraits::IMMEDIATE) {
            header.immediate = word(rest)?;
        }
        let most =
            if traits.contains(OpcodeTraits::PAYLOAD) { Mtu::B4096.bytes() as usize } else { 0 };
        let length =
            rest.len().checked_sub(usize::from(flags >> 4 & 3)).filter(|&it| it <= most)?;
        Some((header, end - rest.len()..end - rest.len() + length))
    }

    /// Reads a packet's destination QP, without validating the packet.
    pub fn destination(packet: &[u8]) -> Option<QpNum> {
        Some(QpNum(u32::from_be_bytes(*packet.get(4..)?.first_chunk()?) & 0xff_ffff))
    }
}
