//! Fifty packets that Linux's Soft-RoCE has sent, and their fields as tshark decodes them.

use bnxt_re::hw::{Psn, WqeType};
use bnxt_re::{Key, QpNum};
use bnxt_re_emulator::transport::roce::{Header, IpUdpFields, Operation, Syndrome, icrc};
use std::net::Ipv4Addr;

/// Each packet's IPv4 and UDP headers, and the rest.
fn recording() -> Vec<(&'static [u8], &'static [u8])> {
    let mut rest = &include_bytes!("../data/rxe.pcap")[24..];
    let next = || {
        let head = rest.split_off(..16)?;
        let length = u32::from_le_bytes(*head[8..].first_chunk()?) as usize;
        Some(rest.split_off(..length)?[14..].split_at(28))
    };
    let packets: Vec<_> = std::iter::from_fn(next).collect();
    assert_eq!(packets.len(), 50);
    packets
}

/// The fields that a UDP socket reports.
fn seen(headers: &[u8]) -> IpUdpFields {
    let address = |at: usize| Ipv4Addr::from(*headers[at..].first_chunk::<4>().unwrap());
    let source_port = u16::from_be_bytes([headers[20], headers[21]]);
    let [source, destination] = [12, 16].map(|at| address(at).to_ipv6_mapped());
    let usual = IpUdpFields::between(source, destination);
    IpUdpFields { source_port, traffic_class: headers[1], hop_limit: headers[8], ..usual }
}

#[test]
fn each_icrc_yields_the_identification() {
    for (headers, packet) in recording() {
        let mut envelope = seen(headers);
        assert!(icrc::check(&mut envelope, packet));
        assert_eq!(&envelope.headers(packet.len(), false)[..], headers);
        let mut damaged = packet.to_vec();
        damaged[11] ^= 1;
        assert!(!icrc::check(&mut seen(headers), &damaged));
    }
}

#[test]
fn each_header_is_written_back_as_it_came() {
    for (_, packet) in recording() {
        let (header, payload) = Header::decode(packet).unwrap();
        let mut bytes = [0; Header::MAX_BYTES];
        let size = header.encode(payload.len(), &mut bytes);
        assert_eq!(bytes[..size], packet[..payload.start]);
    }
}

#[test]
fn the_fields_are_those_that_tshark_finds() {
    use {Operation::*, WqeType as W};
    let only = |operation, psn| Header::only(operation, QpNum(0x11), Psn::from_bits(psn));
    let asking = |kind, psn| Header { ack_request: true, ..only(Request(kind), psn) };
    let at = |address, header| Header { address, key: Key(0x2f2), ..header };
    let (buffer, word) = (0x5583_afcd_4000, 0x5583_afcd_6000);
    let (before, after) = (0x0102_0304_0506_0708, 0x1112_1314_1516_1718);
    let write = at(buffer, only(Request(W::RDMA_WRITE), 1004));
    let write_with_immediate = at(buffer, asking(W::RDMA_WRITE_WITH_IMM, 1015));
    let swap = at(word, asking(W::CMP_AND_SWP, 1013));
    let datagram = Header { to: QpNum(0x12), from: QpNum(0x12), ..only(Datagram(W::SEND), 1000) };
    let packets = recording();
    for (frame, length, expected) in [
        (1, 61, asking(W::SEND, 1000)),
        (2, 0, Header { msn: 1, ..only(Ack, 1000) }),
        (4, 1024, Header { first: false, last: false, ..only(Request(W::SEND), 1002) }),
        (5, 452, Header { first: false, immediate: 0x0102_0304, ..asking(W::SEND_WITH_IMM, 1003) }),
        (7, 1024, Header { last: false, length: 3500, ..write }),
        (12, 0, Header { length: 3500, ..at(buffer, asking(W::RDMA_READ, 1008)) }),
        (16, 428, Header { first: false, msn: 4, ..only(ReadResponse, 1011) }),
        (19, 0, Header { compare: before, operand: after, ..swap }),
        (21, 0, Header { operand: 5, ..at(word, asking(W::FETCH_AND_ADD, 1014)) }),
        (22, 0, Header { operand: after, msn: 7, ..only(AtomicAck, 1014) }),
        (23, 32, Header { length: 32, immediate: 0x0506_0708, ..write_with_immediate }),
        (26, 0, Header { syndrome: Syndrome::not_ready(28), msn: 8, ..only(Ack, 1016) }),
        (31, 100, Header { key: Key(0x1122_3344), ..datagram }),
        (33, 0, Header { syndrome: Syndrome::ACCESS, msn: 9, ..only(Ack, 1017) }),
    ] {
        let (header, payload) = Header::decode(packets[frame - 1].1).unwrap();
        assert_eq!((header, payload.len()), (expected, length), "frame {frame}");
    }
}
