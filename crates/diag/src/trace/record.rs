//! The binary encoding of trace records: fixed words for each kind, then a variable-length tail.

use super::recording::{RawRecord, Writer};
use bitfield_struct::bitfield;
use bnxt_re_emulator::transport::shm::{Route, Tag};
use bnxt_re_hw::{Cqe, Doorbell, Psn};
use zerocopy::IntoBytes;

/// The length to which a program name, a NAK's reason or a payload is truncated.
pub const MAX_BYTES: usize = 256;

#[bitfield(u64)]
pub struct DeviceInfo {
    #[bits(23)]
    pub process: u32,
    pub has_rank: bool,
    pub rank: u32,
    pub device: u8,
}

#[bitfield(u64)]
pub struct QpInfo {
    #[bits(24)]
    pub number: u32,
    #[bits(24)]
    pub srq: u32,
    pub has_srq: bool,
    pub is_datagram: bool,
    pub is_variable: bool,
    #[bits(13)]
    __: u16,
}

#[bitfield(u128)]
pub struct SendInfo {
    pub qp: u32,
    pub slot: u32,
    /// The index that the WQE's CQE will hold.
    pub next_index: u32,
    #[bits(32)]
    pub psn: Psn,
}

#[bitfield(u64)]
pub struct ReceiveInfo {
    /// The QP number or the SRQ id.
    pub queue: u32,
    #[bits(31)]
    pub index: u32,
    pub is_shared: bool,
}

/// A fragment at the responder: the first or last of a request, or any that is NAKed or dropped.
#[derive(Clone, Copy)]
pub struct Arrival<'a> {
    pub route: Route,
    pub tag: Tag,
    pub is_refused: bool,
    pub remaining: u32,
    /// The reason if the fragment was refused, or else the start of the payload.
    pub bytes: &'a [u8],
}

#[derive(Clone, Copy)]
pub enum Record<'a> {
    /// A writer's first record. `fabric` identifies the fabric, within which QP numbers are unique.
    Device { info: DeviceInfo, fabric: u64, program: &'a [u8] },
    /// A new QP, and the handle by which its CQEs refer to it.
    Qp { info: QpInfo, handle: u64 },
    /// A doorbell of any queue.
    Doorbell(Doorbell),
    /// A send WQE and its words. There are no words if the WQE's size is invalid.
    Send(SendInfo, &'a [u64]),
    /// A receive WQE and its words.
    Receive(ReceiveInfo, &'a [u64]),
    /// An incoming request.
    Arrival(Arrival<'a>),
    /// A CQE, before it is written to the ring.
    Completion { cq: u32, cqe: Cqe },
}

/// Appends a record that ends with a length and a byte string.
#[inline]
fn append_bytes(writer: &mut Writer, kind: u8, [a, b]: [u64; 2], bytes: &[u8]) {
    if bytes.is_empty() {
        return writer.append(kind, &[a, b, 0], &[]);
    }
    let (mut words, length) = ([0_u64; MAX_BYTES / 8], bytes.len().min(MAX_BYTES));
    words.as_mut_bytes()[..length].copy_from_slice(&bytes[..length]);
    writer.append(kind, &[a, b, length as u64], &words[..length.div_ceil(8)]);
}

impl<'a> Record<'a> {
    /// Always inlined, so that each hook keeps only its own arm of the match.
    #[inline(always)]
    pub fn append_to(self, writer: &mut Writer) {
        match self {
            Self::Device { info, fabric, program } => {
                append_bytes(writer, 0, [info.0, fabric], program)
            }
            Self::Qp { info, handle } => writer.append(1, &[info.0, handle], &[]),
            Self::Doorbell(doorbell) => writer.append(2, &[doorbell.into_bits()], &[]),
            Self::Send(info, words) => {
                writer.append(3, &[info.0 as u64, (info.0 >> 64) as u64], words)
            }
            Self::Receive(info, words) => writer.append(4, &[info.0], words),
            Self::Arrival(Arrival { route, tag, is_refused, remaining, bytes }) => {
                let sizes = u64::from(remaining) << 32 | u64::from(tag.into_bits());
                let kind = if is_refused { 6 } else { 5 };
                append_bytes(writer, kind, [route.into_bits(), sizes], bytes);
            }
            Self::Completion { cq, cqe } => {
                writer.append(7, &[cq.into(), cqe.control.into_bits().to_le()], &cqe.body);
            }
        }
    }

    pub fn parse(raw: &RawRecord<'a>) -> Option<Self> {
        let bytes = || raw.body.get(3..)?.as_bytes().get(..raw.body[2] as usize);
        Some(match (raw.kind, raw.body) {
            (0, &[info, fabric, ..]) => {
                Self::Device { info: DeviceInfo(info), fabric, program: bytes()? }
            }
            (1, &[info, handle]) => Self::Qp { info: QpInfo(info), handle },
            (2, &[word]) => Self::Doorbell(word.into()),
            (3, &[low, high, ref words @ ..]) => {
                Self::Send(SendInfo(u128::from(high) << 64 | u128::from(low)), words)
            }
            (4, &[info, ref words @ ..]) => Self::Receive(ReceiveInfo(info), words),
            (5 | 6, &[route, sizes, ..]) => Self::Arrival(Arrival {
                route: route.into(),
                tag: (sizes as u32).into(),
                is_refused: raw.kind == 6,
                remaining: (sizes >> 32) as u32,
                bytes: bytes()?,
            }),
            (7, &[cq, control, a, b, c]) => {
                Self::Completion { cq: cq as u32, cqe: Cqe::from_words([a, b, c, control]) }
            }
            _ => return None,
        })
    }
}
