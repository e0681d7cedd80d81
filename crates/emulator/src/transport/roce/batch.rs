//! A batch of packets that are sent or received together, and each packet's IP and UDP fields.

use super::{Header, UDP_PORT, icrc};
use arrayvec::ArrayVec;
use bnxt_re_backend::{Gid, Mtu};
use serde::{Deserialize, Serialize};
use std::ops::Range;

const IPV4_BYTES: usize = 20;
const IPV6_BYTES: usize = 40;
const UDP_BYTES: usize = 8;
const IPPROTO_UDP: u8 = nix::libc::IPPROTO_UDP as u8;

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
    pub const MAX_BYTES: usize = IPV6_BYTES + UDP_BYTES;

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

    /// The IPv6 header, or the GRH, for a payload of `length` bytes.
    pub fn ipv6_header(&self, next_header: u8, length: u16) -> [u8; IPV6_BYTES] {
        let first = 6 << 28 | u32::from(self.traffic_class) << 20 | self.flow_label & 0xf_ffff;
        let mut header = [0; IPV6_BYTES];
        header[..4].copy_from_slice(&first.to_be_bytes());
        header[4..6].copy_from_slice(&length.to_be_bytes());
        (header[6], header[7]) = (next_header, self.hop_limit);
        header[8..24].copy_from_slice(&self.source.octets());
        header[24..].copy_from_slice(&self.destination.octets());
        header
    }

    /// The IPv4 header for a payload of `length` bytes. With `masked`, its checksum is all ones.
    fn ipv4_header(&self, length: u16, masked: bool) -> [u8; IPV4_BYTES] {
        const DONT_FRAGMENT: u16 = 0x4000;
        let mut words = [0; IPV4_BYTES / 2];
        words[0] = u16::from_be_bytes([0x45, self.traffic_class]);
        (words[1], words[2]) = (IPV4_BYTES as u16 + length, self.identification);
        words[3] = if self.may_fragment { 0 } else { DONT_FRAGMENT };
        words[4] = u16::from_be_bytes([self.hop_limit, IPPROTO_UDP]);
        words[6..8].copy_from_slice(&self.source.segments()[6..]);
        words[8..].copy_from_slice(&self.destination.segments()[6..]);
        words[5] = if masked { !0 } else { internet_checksum(&words) };
        zerocopy::transmute!(words.map(u16::to_be))
    }

    /// The IP and UDP headers for a UDP payload of `length` bytes. With `masked`, the fields that
    /// the ICRC leaves out are all ones.
    pub fn headers(&self, length: usize, masked: bool) -> ArrayVec<u8, { Self::MAX_BYTES }> {
        let all_ones = Self { traffic_class: !0, hop_limit: !0, flow_label: !0, ..*self };
        let (fields, udp_checksum) = if masked { (&all_ones, !0) } else { (self, 0) };
        let (length, mut bytes) = ((UDP_BYTES + length) as u16, ArrayVec::new());
        let mut add = |header: &[u8]| bytes.try_extend_from_slice(header).expect("both fit");
        if self.is_ipv4() && self.source.to_ipv4_mapped().is_some() {
            add(&fields.ipv4_header(length, masked));
        } else {
            add(&fields.ipv6_header(IPPROTO_UDP, length));
        }
        let udp = [self.source_port, UDP_PORT, length, udp_checksum];
        add(udp.map(u16::to_be_bytes).as_flattened());
        bytes
    }
}

/// The complement of the words' one's complement sum (RFC 1071).
fn internet_checksum(words: &[u16]) -> u16 {
    let sum: u32 = words.iter().copied().map(u32::from).sum();
    let folded = (sum & 0xffff) + (sum >> 16);
    !((folded + (folded >> 16)) as u16)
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

#[cfg(test)]
mod tests {
    use super::*;
    use etherparse::{Ipv4Header, Ipv6Header, UdpHeader};
    use std::net::Ipv4Addr;

    #[test]
    fn an_independent_parser_reads_back_each_field() {
        let (source, destination) = (Ipv4Addr::new(192, 0, 2, 255), Ipv4Addr::new(198, 51, 100, 7));
        let between = IpUdpFields::between(source.to_ipv6_mapped(), destination.to_ipv6_mapped());
        let mut fields = IpUdpFields { traffic_class: 0x6a, flow_label: 0xa_bcde, ..between };
        // This takes the checksum through every value.
        for identification in 0..=u16::MAX {
            fields.identification = identification;
            let bytes = fields.headers(100, false);
            let (ip, udp) = Ipv4Header::from_slice(&bytes).unwrap();
            assert_eq!(ip.header_checksum, ip.calc_header_checksum());
            assert_eq!((ip.source, ip.destination), (source.octets(), destination.octets()));
            assert_eq!((ip.dscp.value(), ip.ecn.value(), ip.time_to_live), (0x1a, 2, 64));
            assert_eq!(
                (ip.total_len, ip.identification, ip.dont_fragment),
                (128, identification, true)
            );
            let (udp, _) = UdpHeader::from_slice(udp).unwrap();
            assert_eq!((udp.source_port, udp.destination_port, udp.length), (0xc000, 4791, 108));
        }
        let (ip, _) = Ipv6Header::from_slice(&fields.ipv6_header(0x1b, 100)).unwrap();
        assert_eq!((ip.traffic_class, ip.flow_label.value(), ip.hop_limit), (0x6a, 0xa_bcde, 64));
        assert_eq!((ip.next_header.0, ip.payload_length), (0x1b, 100));
        assert_eq!((ip.source.into(), ip.destination.into()), (fields.source, fields.destination));
    }
}
