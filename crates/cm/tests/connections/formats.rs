//! The encoding of MADs, against those that Linux sent for rping.

use crate::*;
use bnxt_re::Mtu;

const ACTIVE: u32 = 0x1cb3_b4a1;
const PASSIVE: u32 = 0x2d2a_02c7;

/// The MAD in a frame of the capture, counting from 1.
pub fn frame(number: usize) -> [u8; Mad::BYTES] {
    let mut rest = &include_bytes!("../data/rxe.pcap")[24..];
    for _ in 1..number {
        rest = &rest[16 + u32::from_le_bytes(*rest[8..].first_chunk().unwrap()) as usize..];
    }
    // The record's header, and then Ethernet, IPv4, UDP, BTH and DETH.
    *rest[16 + 14 + 20 + 8 + 12 + 8..].first_chunk().unwrap()
}

fn mad(from: u32, to: u32, message: Message, optional: OptionalFields) -> Mad {
    Mad { transaction: 0x2_a1b4_b31c, from, to, body: Body::Message(message), optional }
}

pub fn rpings_request() -> ConnectRequest {
    let base = param(0x13, &[0; 56]);
    ConnectRequest {
        space: PortSpace::Tcp,
        transport: Transport::Rc,
        source: at("192.0.2.2:47115"),
        destination: at("192.0.2.3:7174"),
        traffic_class: 0,
        ack_timeout: 17,
        mtu: Mtu::B1024,
        psn: 0xb7_d35b,
        param: ConnParam {
            responder_resources: 1,
            initiator_depth: 1,
            retry_count: 7,
            rnr_retry: 7,
            ..base
        },
    }
}

#[test]
fn linuxs_datagrams_are_read_and_written() {
    let (none, retry) = (OptionalFields::default(), RetryPolicy { timeout: 20, retries: 15 });
    let asking = OptionalFields { guid: 0xc0ff_fe00_0202, retry, service: 0x0106_1c06, ..none };
    let base = param(0x13, &[0; 196]);
    let param = ConnParam { responder_resources: 1, initiator_depth: 1, rnr_retry: 7, ..base };
    let reply = Message::Rep { param, psn: 0xf9_4a69 };
    for (number, mad) in [
        (34, mad(ACTIVE, 0, Message::Req(rpings_request()), asking)),
        (
            35,
            mad(
                PASSIVE,
                ACTIVE,
                reply,
                OptionalFields { guid: 0xc0ff_fe00_0203, ack_delay: 15, ..none },
            ),
        ),
        (36, mad(ACTIVE, PASSIVE, Message::Rtu, none)),
        (49, mad(ACTIVE, PASSIVE, Message::Dreq(QpNum(0x13)), none)),
        (50, mad(PASSIVE, ACTIVE, Message::Drep, none)),
    ] {
        let mut bytes = frame(number);
        assert_eq!(Mad::decode(&bytes).as_ref(), Some(&mad), "frame {number}");
        if number == 34 {
            // Our paths have no flow label.
            bytes[24 + 88..][..3].fill(0);
        }
        assert_eq!(mad.encode(), bytes, "frame {number}");
    }
}

/// The capture has none of these. Their bytes are laid out from the specification's tables.
#[test]
fn the_other_datagrams_have_their_fields_in_place() {
    let none = OptionalFields::default();
    let gave_up = Message::Rej { reason: RejectReason::TIMEOUT, private_data: padded(b"no", 148) };
    let lookup = ConnectRequest {
        space: PortSpace::Udp,
        transport: Transport::Ud,
        source: at("[2001:db8::1]:258"),
        destination: at("[2001:db8::2]:7174"),
        ack_timeout: 0,
        mtu: Mtu::B256,
        psn: 0,
        param: param(0, &padded(b"hi", 180)),
        ..rpings_request()
    };
    let param = ConnParam { qkey: UDP_QKEY, ..param(0x12, &padded(b"me", 136)) };
    let (found, service) =
        (Message::SidrRep { error: None, param }, OptionalFields { service: 0x0111_1c06, ..none });
    let waiting = mad(1, 2, Message::Rtu, OptionalFields { response_to: MsgResponse::Rep, ..none });
    let v6 = "20010db80000000000000000000000";
    for (attribute, fields, mad) in [
        (0x11, "00000001 00000002 40c0".into(), Mad { body: Body::Mra(24), ..waiting }),
        (
            0x12,
            format!("00000001 00000000 80100004 0000000000000009 {} 6e6f", "00".repeat(64)),
            mad(1, 0, gave_up, OptionalFields { response_to: MsgResponse::Other, guid: 9, ..none }),
        ),
        (
            0x17,
            format!("00000001 ffff0000 0000000001111c06 00600102 {v6}01 {v6}02 6869"),
            mad(1, 0, Message::Req(lookup), service),
        ),
        (
            0x18,
            format!(
                "00000001 00000000 00001200 0000000001111c06 01234567 {} 6d65",
                "00".repeat(72)
            ),
            mad(0, 1, found, service),
        ),
    ] {
        let text =
            format!("01070203 00000000 00000002a1b4b31c 00{attribute:x}0000 00000000 {fields}");
        let bytes = padded(&hex::decode(text.replace(' ', "")).unwrap(), Mad::BYTES);
        assert_eq!(mad.encode()[..], bytes, "{mad:?}");
        assert_eq!(Mad::decode(&bytes), Some(mad));
    }
}

#[test]
fn what_is_not_a_connection_managers_is_not_read() {
    let request = frame(34);
    assert_eq!(Mad::decode(&request[..255]), None);
    for at in [0, 1, 2, 3, 16] {
        let mut other = request;
        other[at] ^= 0x40;
        assert_eq!(Mad::decode(&other), None, "byte {at}");
    }
}
