//! A responder, and packets that the test builds.

use crate::network::{Network, address, connect};
use crate::support::*;
use bnxt_re::hw::{Psn, WqeType};
use bnxt_re::*;
use bnxt_re_emulator::transport::roce::{Batch, Capture, Header, IpUdpFields, Operation, Syndrome};

const FIRST: u32 = 0xff_fffe;
/// Other devices have numbers that ours do not.
const PEER: QpNum = QpNum(0xab_cdef);
const REGION_BYTES: usize = 200 << 10;

struct Responder {
    network: Network,
    qp: QueuePair,
    region: Region,
}

impl Responder {
    fn new() -> Self {
        Self::with(Device::builder())
    }

    fn with(device: DeviceBuilder) -> Self {
        let network = Network::new();
        let pd = network.attach_with(address(1), device.profile(Profile::Thor));
        let (mut qp, region) =
            (pd.qp().rc().unwrap(), pd.region(REGION_BYTES, Access::REMOTE).unwrap());
        let options = ConnectOptions { mtu: Mtu::B1024, ..Default::default() };
        connect(&mut qp, Endpoint::new(address(2), PEER, 0), [0, FIRST], options);
        Self { network, qp, region }
    }

    fn request(&self, kind: WqeType, nth: i32, length: u32) -> Header {
        let RemoteAddress { address, key } = self.region.remote();
        let psn = Psn::from_bits(FIRST.wrapping_add_signed(nth));
        let base = Header::only(Operation::Request(kind), self.qp.number(), psn);
        Header { address, key, length, operand: 1, ack_request: true, ..base }
    }

    fn deliver(&self, host: u8, header: Header, payload: &[u8]) {
        let (mut batch, envelope) =
            (Batch::new(Batch::LARGEST), IpUdpFields::between(address(host), address(1)));
        let fill = |mut room: &mut [u8]| std::io::Write::write_all(&mut room, payload);
        batch.push(envelope, &header, payload.len(), fill).unwrap();
        self.network.medium().carry(&mut batch);
    }

    /// Sends a packet from a host, and returns the responses.
    fn responses_to(&self, host: u8, header: Header, payload: &[u8]) -> Vec<Header> {
        self.deliver(host, header, payload);
        self.poll_once()
    }

    /// Advances the time, polls once, and returns the packets that the device has sent.
    fn poll_once(&self) -> Vec<Header> {
        self.network.step();
        assert!(self.qp.send_cq().poll().unwrap().is_none());
        let responses = std::mem::take(&mut self.network.medium().in_flight).into_values();
        let responses = responses.map(|(_, packet)| Header::decode(&packet).unwrap().0);
        responses.inspect(|response| assert_eq!(response.to, PEER)).collect()
    }

    fn syndromes(&self, host: u8, header: Header, payload: &[u8]) -> Vec<Syndrome> {
        self.responses_to(host, header, payload).iter().map(|response| response.syndrome).collect()
    }
}

#[test]
fn only_the_peers_address_and_the_expected_psn_are_taken() {
    let responder = Responder::new();
    let write = |nth| responder.request(WqeType::RDMA_WRITE, nth, 1);
    assert_eq!(responder.syndromes(3, write(0), b"x"), []);
    assert_eq!(responder.syndromes(2, write(-1), b"x"), []);
    assert_eq!(responder.syndromes(2, write(-1 << 22), b""), [Syndrome::ACK]);
    assert_eq!(responder.syndromes(2, write(1), b"x"), [Syndrome::SEQUENCE]);
    assert_eq!(responder.syndromes(2, write(2), b"x"), []);
    assert_eq!(responder.region.to_vec()[0], 0);
    assert_eq!(responder.syndromes(2, write(0), b"y"), [Syndrome::ACK]);
    assert_eq!(responder.syndromes(2, write(0), b"z"), [Syndrome::ACK]);
    assert_eq!((responder.region.to_vec()[0], counters(&responder.qp).packets_rejected), (b'y', 1));
}

#[test]
fn stray_packets_do_not_fill_a_capture() {
    let file = tempfile::NamedTempFile::new().unwrap();
    let responder = Responder::with(Device::builder().pcap(&Pcap::create(file.path()).unwrap()));
    let write = responder.request(WqeType::RDMA_WRITE, 0, 4096);
    let datagram = Header::only(Operation::Datagram(WqeType::SEND), write.to, write.psn);
    let strays = [(3, write), (2, Header { to: PEER, ..write }), (3, datagram)];
    for (host, header) in strays.into_iter().cycle().take(Capture::MAX_STRAY_BYTES / 2048) {
        assert_eq!(responder.responses_to(host, header, &[1; 4096]), []);
    }
    let size = std::fs::read(file.path()).unwrap().len();
    assert!((Capture::MAX_STRAY_BYTES * 9 / 10..=Capture::MAX_STRAY_BYTES).contains(&size));

    let wanted = b"from the peer".repeat(64);
    let write = Header { length: wanted.len() as u32, ..write };
    assert_eq!(responder.syndromes(2, write, &wanted), [Syndrome::ACK]);
    let added = std::fs::read(file.path()).unwrap().split_off(size);
    assert_eq!(added.windows(wanted.len()).filter(|bytes| *bytes == wanted).count(), 1);
}

#[test]
fn a_duplicate_read_or_atomic_returns_only_what_its_original_did() {
    let responder = Responder::new();
    let add = responder.request(WqeType::FETCH_AND_ADD, 0, 0);
    for _ in 0..2 {
        assert_eq!(responder.responses_to(2, add, &[])[0].operand, 0);
    }
    assert_eq!(responder.region.to_vec()[0], 1);
    let read = responder.request(WqeType::RDMA_READ, 1, 2500);
    assert_eq!(responder.responses_to(2, read, &[]).len(), 3);
    let rest =
        Header { address: read.address + 1024, ..responder.request(WqeType::RDMA_READ, 2, 1476) };
    assert_eq!(
        responder
            .responses_to(2, rest, &[])
            .iter()
            .map(|it| it.psn.into_bits())
            .collect::<Vec<_>>(),
        [0, 1]
    );
    assert_eq!(responder.responses_to(2, Header { length: 1477, ..rest }, &[]), []);
    assert_eq!(responder.responses_to(2, Header { address: rest.address + 8, ..rest }, &[]), []);
}

#[test]
fn a_request_that_breaks_the_rules_gets_its_nak() {
    type Change = fn(Header) -> Header;
    let cases: [(Change, usize, Syndrome); 6] = [
        (|it| Header { length: 9, ..it }, 8, Syndrome::INVALID_REQUEST),
        (|it| Header { first: false, ..it }, 8, Syndrome::INVALID_REQUEST),
        (|it| Header { last: false, length: 2000, ..it }, 512, Syndrome::INVALID_REQUEST),
        (|it| Header { length: 2048, ..it }, 2048, Syndrome::INVALID_REQUEST),
        (|it| Header { address: it.address + REGION_BYTES as u64 - 6, ..it }, 8, Syndrome::ACCESS),
        (
            |it| Header { operation: Operation::Request(WqeType::SEND), ..it },
            8,
            Syndrome::not_ready(12),
        ),
    ];
    for (change, length, syndrome) in cases {
        let responder = Responder::new();
        let header = change(responder.request(WqeType::RDMA_WRITE, 0, 8));
        assert_eq!(responder.syndromes(2, header, &vec![1; length]), [syndrome]);
        assert_eq!(responder.region.to_vec(), [0; REGION_BYTES]);
        let state = if syndrome.rnr_timer().is_some() { QpState::Rts } else { QpState::Error };
        assert_eq!(responder.qp.state().unwrap(), state);
    }
}

#[test]
fn a_late_ack_covers_more_than_has_been_sent_again() {
    for (syndrome, status) in
        [(Syndrome::ACK, Status::Success), (Syndrome::ACCESS, Status::RemoteAccess)]
    {
        let mut responder = Responder::new();
        let write = Request::write(room(&responder.qp, 60 << 10), RemoteAddress::default());
        responder.qp.post_send(write).unwrap();
        while counters(&responder.qp).retries < 2 {
            responder.network.step();
            assert!(responder.qp.send_cq().poll().unwrap().is_none());
        }
        let response = Header {
            syndrome,
            ..Header::only(Operation::Ack, responder.qp.number(), Psn::from_bits(59))
        };
        responder.deliver(2, response, &[]);
        assert_eq!(responder.network.wait(responder.qp.send_cq(), &[]).status(), status);
    }
}

#[test]
fn a_long_read_is_answered_in_slices_and_before_what_follows_it() {
    let responder = Responder::new();
    responder.deliver(2, responder.request(WqeType::RDMA_READ, 0, REGION_BYTES as u32), &[]);
    let mut responses =
        responder.responses_to(2, responder.request(WqeType::RDMA_WRITE, 200, 1), b"x");
    assert!((1..200).contains(&responses.len()));
    assert_eq!(responder.region.to_vec()[0], 0);
    (0..4).for_each(|_| responses.extend(responder.poll_once()));
    let psns = responses.iter().map(|response| response.psn);
    assert!(psns.eq((0..=200).map(|nth| Psn::from_bits(FIRST).plus(nth))));
    assert_eq!((responses[199].last, responses[200].operation), (true, Operation::Ack));
    assert_eq!(responder.region.to_vec()[0], b'x');
}

#[test]
fn a_read_response_ends_with_its_qp() {
    let mut responder = Responder::new();
    let read = responder.request(WqeType::RDMA_READ, 0, REGION_BYTES as u32);
    assert!(responder.responses_to(2, read, &[]).len() < 200);
    move_to(&mut responder.qp, QpState::Error);
    responder.network.medium().in_flight.clear();
    assert_eq!(responder.poll_once(), []);
}

#[test]
fn a_burst_of_posts_leaves_together_at_the_next_poll() {
    let mut responder = Responder::new();
    (0..20).for_each(|_| responder.qp.post_send(Request::send(b"x").unsignalled()).unwrap());
    assert!((1..20).contains(&responder.network.medium().in_flight.len()));
    assert_eq!(responder.poll_once().len(), 20);
}

#[test]
fn a_drain_waits_for_all_that_was_sent_before_a_loss() {
    let mut responder = Responder::new();
    let write = |qp: &QueuePair| Request::write(room(qp, 20 << 10), RemoteAddress::default());
    (0..3).for_each(|_| responder.qp.post_send(write(&responder.qp).unsignalled()).unwrap());
    while counters(&responder.qp).retries < 2 {
        responder.poll_once();
    }
    let drain = QpAttributes { notify_drained: Some(true), ..QpAttributes::to(QpState::Sqd) };
    responder.qp.modify(&drain).unwrap();
    for last in [19, 39, 59] {
        no_event(&responder.qp);
        let ack = Header::only(Operation::Ack, responder.qp.number(), Psn::from_bits(last));
        responder.responses_to(2, Header { syndrome: Syndrome::ACK, ..ack }, &[]);
    }
    assert_eq!(event(&responder.qp), AsyncEvent::SendQueueDrained(responder.qp.number()));
}
