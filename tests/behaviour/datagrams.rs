//! UD: headers, Q_Keys, drops and the SQE state.

use crate::support::*;
use bnxt_re::*;

const QKEY: u32 = 0x1111;
const GRH: usize = Completion::GRH_BYTES;

fn sockets(net: &Net) -> (QueuePair, QueuePair, AddressHandle) {
    let way = net.near.address_handle(Path::to(net.far.device().gid())).unwrap();
    (net.near.qp().ud(QKEY).unwrap(), net.far.qp().ud(QKEY).unwrap(), way)
}

#[test]
fn the_payload_follows_the_header_of_its_gid_type() {
    each_layout(|net| {
        let (mut a, mut b, _) = sockets(net);
        assert!(a.number().0 < 1 << 16);
        for (source_index, &GidEntry { gid, kind }) in (0..).zip(net.near.device().gids()) {
            let source_index = Some(source_index);
            let path = Path { source_index, hop_limit: 9, traffic_class: 0xa4, ..Path::to(gid) };
            let (way, bytes) = (net.near.address_handle(path).unwrap(), pattern(1, 4096));
            receive(&mut b, 1, GRH + 4096);
            let send = Request::send_with_immediate(holding(&a, &bytes), 7);
            run(&mut a, send.to(&way, b.number(), QKEY));
            let got = done(b.recv_cq());
            assert_eq!((got.byte_len(), got.immediate()), (GRH + 4096, Some(7)));
            assert_eq!((got.source_qp(), got.qp()), (Some(a.number()), b.number()));
            same_bytes(got.data(), &bytes);
            // BTH, DETH, immediate and ICRC add 28 bytes, UDP 8 and IPv4 20.
            let (header, address) = (got.into_buffer().unwrap(), gid.octets());
            if kind == GidType::RoceV2 && gid.to_ipv4_mapped().is_some() {
                assert_eq!(header[20..24], [0x45, 0xa4, 0x10, 56]);
                assert_eq!(header[28..30], [9, 17]);
                assert_eq!(header[32..40], address[12..].repeat(2));
            } else {
                let (length, next) = if kind == GidType::RoceV1 { (28, 0x1b) } else { (36, 17) };
                assert_eq!(header[..8], [0x6a, 0x40, 0, 0, 0x10, length, next, 9]);
                assert_eq!(header[8..40], address.repeat(2));
            }
        }
    });
}

#[test]
fn each_header_follows_its_own_handle_and_length() {
    each_profile(|net| {
        let (mut a, mut b, way) = sockets(net);
        let path = |hop_limit| Path { hop_limit, ..Path::to(net.far.device().gid()) };
        let handle = |hop_limit| net.near.address_handle(path(hop_limit)).unwrap();
        let mut check = |way: &AddressHandle, hop_limit: u8, length: u8| {
            receive(&mut b, 1, GRH + 64);
            let send = Request::send(room(&a, length.into()));
            run(&mut a, send.to(way, b.number(), QKEY));
            let header = done(b.recv_cq()).into_buffer().unwrap();
            // The IPv4 header counts itself, UDP, BTH, DETH and the ICRC.
            assert_eq!((header[28], header[23]), (hop_limit, 52 + length));
        };
        [4, 4, 8, 4].into_iter().for_each(|length| check(&way, 64, length));
        // Each address handle reuses the number of the one before.
        (1..4).for_each(|hop_limit| check(&handle(hop_limit), hop_limit, 4));
        // More address handles than an engine caches.
        let many: Vec<_> = (1..200).map(|hop_limit| (handle(hop_limit), hop_limit)).collect();
        many.iter().chain(&many).for_each(|(way, hop_limit)| check(way, *hop_limit, 4));

        let late = Request::send(()).to(&many[198].0, b.number(), QKEY);
        drop(many);
        says(fails(&mut a, late, Status::LocalQpOperation), "no address handle");
    });
}

#[test]
fn drops_succeed_at_the_sender_and_are_recorded() {
    each_profile(|net| {
        let (mut a, mut b, way) = sockets(net);
        let (connected, from) = (net.far.qp().rc().unwrap(), a.number());
        let cases = [
            (b.number(), QKEY + 1, &net.far, "its Q_Key is 0x1111, and the datagram has 0x1112"),
            (b.number(), QKEY, &net.far, "no receive is posted"),
            (connected.number(), QKEY, &net.far, "it is a RC QP"),
            (QpNum(0xfff0), QKEY, &net.near, "there is no such QP on this fabric"),
        ];
        for (to, qkey, witness, reason) in cases {
            let dropped = || witness.device().counters().unwrap().datagrams_dropped;
            let before = dropped();
            run(&mut a, Request::send(b"lost").to(&way, to, qkey));
            eventually(reason, || dropped() == before + 1);
            let incident = witness.device().incidents().unwrap().pop().unwrap();
            says(incident, format!("from QP {from} to QP {to} was dropped: {reason}"));
        }
        // The top bit stands for the sender's own Q_Key.
        receive(&mut b, 1, GRH + 8);
        run(&mut a, Request::send(b"found").to(&way, b.number(), 1 << 31));
        assert_eq!(done(b.recv_cq()).data(), b"found");
    });
}

#[test]
fn only_the_last_64_incidents_are_kept() {
    let net = Net::one_device(Profile::default());
    let (mut a, _b, way) = sockets(&net);
    for to in 0xff00..0xff50 {
        run(&mut a, Request::send(()).to(&way, QpNum(to), QKEY));
    }
    let incidents = net.near.device().incidents().unwrap();
    assert_eq!(incidents.len(), 64);
    says(&incidents[0], "to QP 0xff10");
}

#[test]
fn a_failed_send_stops_only_the_send_queue_until_it_is_resumed() {
    each_layout(|net| {
        let (mut a, mut b, way) = sockets(net);
        let back = net.far.address_handle(Path::to(net.near.device().gid())).unwrap();
        for _ in 0..3 {
            receive(&mut a, 1, GRH + 8);
            receive(&mut b, 1, GRH + 8);
            let to_b = |request: Request<Buffer>| request.to(&way, b.number(), QKEY);
            let long = to_b(Request::send(room(&a, 4097)));
            says(fails(&mut a, long, Status::LocalLength), "4097 bytes, and the limit is 4096");
            assert_eq!(a.state().unwrap(), QpState::Sqe);
            let flushed = to_b(Request::send(room(&a, 1)));
            fails(&mut a, flushed, Status::Flushed);
            run(&mut b, Request::send(b"inbound").to(&back, a.number(), QKEY));
            assert_eq!(done(a.recv_cq()).data(), b"inbound");

            move_to(&mut a, QpState::Rts);
            run(&mut a, Request::send(b"resumed").to(&way, b.number(), QKEY));
            assert_eq!(done(b.recv_cq()).data(), b"resumed");
        }
    });
}

#[test]
fn an_address_handle_serves_only_its_own_domain() {
    each_profile(|net| {
        let (mut a, b, _) = sockets(net);
        let other = net.near.device().alloc_pd().unwrap();
        let foreign = other.address_handle(Path::to(other.device().gid())).unwrap();
        let send = Request::send(()).to(&foreign, b.number(), QKEY);
        says(fails(&mut a, send, Status::LocalQpOperation), "no address handle");
    });
}
