//! A whole WQE of any type, as bytes that were copied out of a ring.

use crate::{
    HEADER_SLOTS, ReceiveHeader, SLOT_BYTES, SendHeader, Sge, WqeControl, WqeFlags, WqeType,
};
use zerocopy::FromBytes;

/// A send or receive WQE. Its data may be cut short, and other bytes may follow it.
#[derive(Clone, Copy, Debug)]
pub struct WqeBytes<'a> {
    header: SendHeader,
    rest: &'a [u8],
    is_datagram: bool,
}

impl<'a> WqeBytes<'a> {
    /// Bytes in the header.
    pub const HEADER: usize = (HEADER_SLOTS * SLOT_BYTES) as usize;

    /// The WQE that starts `bytes`, if its header is whole. Nothing in it tells UD from RC.
    pub fn new(bytes: &'a [u8], is_datagram: bool) -> Option<Self> {
        let (header, rest) = <[u64; 4]>::read_from_prefix(bytes).ok()?;
        Some(Self { header: SendHeader(header), rest, is_datagram })
    }

    /// Its type, flags and size.
    pub fn control(&self) -> WqeControl {
        self.header.control()
    }

    /// The header, if it is a send.
    pub fn header(&self) -> SendHeader {
        self.header
    }

    /// The header, if it is a receive.
    pub fn receive_header(&self) -> ReceiveHeader {
        ReceiveHeader::from_words([self.header.0[0], self.header.0[1]])
    }

    /// Whether it is on a UD QP.
    pub fn is_datagram(&self) -> bool {
        self.is_datagram
    }

    /// Whether its data follows the header, in place of scatter entries.
    pub fn is_inline(&self) -> bool {
        self.control().kind != WqeType::RECEIVE && self.control().flags.contains(WqeFlags::INLINE)
    }

    /// The bytes that it says it fills.
    pub fn size(&self) -> usize {
        (self.control().slots() * SLOT_BYTES) as usize
    }

    fn data(&self) -> &'a [u8] {
        &self.rest[..self.size().saturating_sub(Self::HEADER).min(self.rest.len())]
    }

    /// The scatter entries that are there.
    pub fn entries(&self) -> impl Iterator<Item = Sge> + use<'a> {
        let slots = if self.is_inline() { &[] } else { self.data() };
        slots.chunks(SLOT_BYTES as usize).flat_map(Sge::read_from_bytes)
    }

    /// The inline bytes that are there.
    pub fn inline(&self) -> &'a [u8] {
        let length = if self.is_inline() { self.header.length() as usize } else { 0 };
        &self.data()[..length.min(self.data().len())]
    }
}
