//! A whole WQE of any type, as bytes that were copied out of a ring.

use crate::{
    HEADER_SLOTS, ReceiveHeader, SLOT_BYTES, SendHeader, Sge, WqeControl, WqeFlags, WqeType,
};
use zerocopy::FromBytes;

/// A send or receive WQE. The bytes may end before the WQE does, or continue past it.
#[derive(Clone, Copy, Debug)]
pub struct WqeBytes<'a> {
    header: SendHeader,
    rest: &'a [u8],
    is_datagram: bool,
}

impl<'a> WqeBytes<'a> {
    /// Bytes in the header.
    pub const HEADER: usize = (HEADER_SLOTS * SLOT_BYTES) as usize;

    /// The WQE at the start of `bytes`, if its header is complete. The caller says whether the QP
    /// is UD, since a WQE does not.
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

    /// The WQE's size in bytes, according to its header.
    pub fn size(&self) -> usize {
        (self.control().slots() * SLOT_BYTES) as usize
    }

    fn data(&self) -> &'a [u8] {
        &self.rest[..self.size().saturating_sub(Self::HEADER).min(self.rest.len())]
    }

    /// The scatter entries that the bytes hold.
    pub fn entries(&self) -> impl Iterator<Item = Sge> + use<'a> {
        let slots = if self.is_inline() { &[] } else { self.data() };
        slots.chunks(SLOT_BYTES as usize).flat_map(Sge::read_from_bytes)
    }

    /// The inline data that the bytes hold.
    pub fn inline(&self) -> &'a [u8] {
        let length = if self.is_inline() { self.header.length() as usize } else { 0 };
        &self.data()[..length.min(self.data().len())]
    }
}
