//! A batch of packets that are sent or received together, and each packet's IP and UDP fields.

use super::{Header, UDP_PORT, icrc};
use arrayvec::ArrayVec;
use bnxt_re_backend::{Gid, Mtu};
use etherparse::{IpDscp, IpEcn, IpNumber, Ipv4Header, Ipv6FlowLabel, Ipv6Header, UdpHeader};
use serde::{Deserialize, Serialize};
use std::ops::Range;

/// The fields of a packet's IP and UDP headers.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[allow(missing_docs)] // The fields are named as in those headers.
pub struct IpUdpFields {
    pub source: Gid,
    pub destination: Gid,
    pub source_port: u16,
    pub identification: u16,
    pub may_fragment: bool,
    pub hop_limit: u8,
    pub traffic_class: u8,
    pub flow_label: u32,
}

impl IpUdpFields {
    /// The size of an IPv6 header and a UDP header.
    pub const MAX_BYTES: usize = Ipv6Header::LEN + UdpHeader::LEN;

    /// An envelope between two addresses, with default values in the other fields.
    pub fn between(source: Gid, destination: Gid) -> Self {
        Self {
            source,
            destination,
            source_port: 0xc000,
            identification: 0,
            may_fragment: false,
            hop_limit: 64,
            traffic_class: 0,
            flow_label: 0,
        }
    }

    /// Whether the addresses are IPv4.
    pub fn is_ipv4(&self) -> bool {
        self.destination.to_ipv4_mapped().is_some()
    }

    /// The IPv6 header for a payload of `length` bytes.
    pub fn ipv6_header(&self, length: u16) -> Ipv6Header {
        Ipv6Header {
            traffic_class: self.traffic_class,
            flow_label: Ipv6FlowLabel::try_new(self.flow_label & 0xf_ffff).unwrap_or_default(),
            payload_length: length,
            next_header: IpNumber::UDP,
            hop_limit: self.hop_limit,
            source: self.source.octets(),
            destination: self.destination.octets(),
        }
    }

    /// The IP and UDP headers for a UDP payload of `length` bytes. With `masked`, the fields that
    /// the ICRC leaves out are all ones.
    pub fn headers(&self, length: usize, masked: bool) -> ArrayVec<u8, { Self::MAX_BYTES }> {
        let mask = if masked { u32::MAX } else { 0 };
        let (class, hops) = (self.traffic_class | mask as u8, self.hop_limit | mask as u8);
        let (length, mut bytes) = ((UdpHeader::LEN + length) as u16, ArrayVec::new());
        let mut add = |header: &[u8]| bytes.try_extend_from_slice(header).expect("both fit");
        match (self.source.to_ipv4_mapped(), self.destination.to_ipv4_mapped()) {
            (Some(source), Some(destination)) => {
                let mut header = Ipv4Header {
                    dscp: IpDscp::try_new(class >> 2).unwrap_or_default(),
                    ecn: IpEcn::try_new(class & 3).unwrap_or_default(),
                    total_len: Ipv4Header::MIN_LEN_U16 + length,
                    identification: self.identification,
                    dont_fragment: !self.may_fragment,
                    time_to_live: hops,
                    protocol: IpNumber::UDP,
                    source: source.octets(),
                    destination: destination.octets(),
                    ..Ipv4Header::default()
                };
                header.header_checksum = if masked { !0 } else { header.calc_header_checksum() };
                add(&header.to_bytes());
            }
            _ => {
                let flow_label = self.flow_label | mask;
                let seen = Self { traffic_class: class, hop_limit: hops, flow_label, ..*self };
                add(&seen.ipv6_header(length).to_bytes());
            }
        }
        let (source_port, checksum) = (self.source_port, mask as u16);
        add(&UdpHeader { source_port, destination_port: UDP_PORT, length, checksum }.to_bytes());
        bytes
    }
}

/// One packet of a batch.
#[derive(Clone, Debug)]
pub struct Entry {
    /// Where the packet is in the buffer, from the BTH to the ICRC.
    pub range: Range<usize>,
    /// The IP and UDP fields. A port fills in the source port and the identification as it sends.
    pub envelope: IpUdpFields,
    /// For fault injection: a bit to flip after the ICRC is computed.
    pub damage: Option<u32>,
}

/// Packets in one buffer. Those that are to be sent lie end to end, in order.
pub struct Batch {
    /// The buffer. Its pages are committed when touched.
    pub bytes: Vec<u8>,
    /// The packets.
    pub entries: Vec<Entry>,
}

impl Batch {
    /// The most bytes in a packet.
    pub const LARGEST: usize = Header::MAX_BYTES + Mtu::B4096.bytes() as usize + icrc::BYTES;

    /// An empty batch with a buffer of that size.
    pub fn new(bytes: usize) -> Self {
        Self { bytes: vec![0; bytes], entries: Vec::new() }
    }

    /// Where the last packet ends.
    pub fn used(&self) -> usize {
        self.entries.last().map_or(0, |entry| entry.range.end)
    }

    /// Whether a packet of any size still fits.
    pub fn has_room(&self) -> bool {
        self.used() + Self::LARGEST <= self.bytes.len()
    }

    /// Adds a packet with `length` bytes of payload, which `fill` supplies unless it fails.
    #[inline]
    pub fn push<E>(
        &mut self,
        envelope: IpUdpFields,
        header: &Header,
        length: usize,
        fill: impl FnOnce(&mut [u8]) -> Result<(), E>,
    ) -> Result<(), E> {
        let start = self.used();
        let room = &mut self.bytes[start..start + Self::LARGEST];
        let size = header.encode(length, room.first_chunk_mut().expect("it is larger"));
        let end = size + length.next_multiple_of(4) + icrc::BYTES;
        room[size + length..end].fill(0);
        fill(&mut room[size..size + length])?;
        self.entries.push(Entry { range: start..start + end, envelope, damage: None });
        Ok(())
    }

    /// Adds a copy of a whole packet, if there is room.
    pub fn push_copy(&mut self, envelope: IpUdpFields, packet: &[u8]) -> Option<&mut Entry> {
        let range = self.used()..self.used() + packet.len();
        self.bytes.get_mut(range.clone())?.copy_from_slice(packet);
        Some(self.entries.push_mut(Entry { range, envelope, damage: None }))
    }

    /// Writes a packet's ICRC, once its envelope is complete. It may be called again, unless the
    /// entry has `damage`.
    pub fn seal(&mut self, index: usize) {
        let Entry { range, envelope, damage } = &self.entries[index];
        let packet = &mut self.bytes[range.clone()];
        let crc = icrc::of(envelope, packet);
        *packet.last_chunk_mut().expect("it has room for one") = crc.to_le_bytes();
        if let &Some(bit) = damage {
            // Start after the BTH's fifth byte, which the ICRC does not cover.
            let at = 5 + bit as usize / 8 % (packet.len() - 5);
            packet[at] ^= 1 << (bit % 8);
        }
    }

    /// Each packet, and its envelope.
    pub fn packets(&self) -> impl Iterator<Item = (&IpUdpFields, &[u8])> {
        self.entries.iter().map(|entry| (&entry.envelope, &self.bytes[entry.range.clone()]))
    }
}
