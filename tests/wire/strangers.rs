//! A responder, and packets that the test makes up.

use crate::network::{Network, address, connect};
use crate::support::*;
use bnxt_re::hw::{Psn, WqeType};
use bnxt_re::*;
use bnxt_re_emulator::transport::roce::{Batch, Capture, Envelope, Header, Operation, Syndrome};

const FIRST: u32 = 0xff_fffe;
/// Other devices have numbers that ours do not.
const PEER: QpNum = QpNum(0xab_cdef);
const REGION_BYTES: usize = 200 << 10;

struct Bench {
    network: Network,
    qp: QueuePair,
    region: Region,
}

impl Bench {
    fn new() -> Self {
        Self::with(Device::builder())
    }

    fn with(device: DeviceBuilder) -> Self {
        let network = Network::new();
        let pd = network.plug_with(address(1), device.profile(Profile::Thor));
        let (mut qp, region) =
            (pd.qp().rc().unwrap(), pd.region(REGION_BYTES, Access::REMOTE).unwrap());
        let options = ConnectOptions { mtu: Mtu::B1024, ..Default::default() };
        connect(&mut qp, Endpoint { gid: address(2), qp: PEER, psn: 0 }, [0, FIRST], options);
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
            (Batch::new(Batch::LARGEST), Envelope::between(address(host), address(1)));
        let fill = |mut room: &mut [u8]| std::io::Write::write_all(&mut room, payload);
        batch.push(envelope, &header, payload.len(), fill).unwrap();
        self.network.medium().carry(&mut batch);
    }

    /// Sends a packet from a host, and gives the answers.
    fn offer(&self, host: u8, header: Header, payload: &[u8]) -> Vec<Header> {
        self.deliver(host, header, payload);
        self.turn()
    }

    /// Lets time pass, polls once, and gives what has been sent.
    fn turn(&self) -> Vec<Header> {
        self.network.step();
        assert!(self.qp.send_cq().poll().unwrap().is_none());
        let answers = std::mem::take(&mut self.network.medium().on_their_way).into_values();
        let answers = answers.map(|(_, packet)| Header::decode(&packet).unwrap().0);
        answers.inspect(|answer| assert_eq!(answer.to, PEER)).collect()
    }

    fn syndromes(&self, host: u8, header: Header, payload: &[u8]) -> Vec<Syndrome> {
        self.offer(host, header, payload).iter().map(|answer| answer.syndrome).collect()
    }
}

#[test]
fn only_the_peers_address_and_the_expected_psn_are_taken() {
    let bench = Bench::new();
    let write = |nth| bench.request(WqeType::RDMA_WRITE, nth, 1);
    assert_eq!(bench.syndromes(3, write(0), b"x"), []);
    assert_eq!(bench.syndromes(2, write(-1), b"x"), []);
    assert_eq!(bench.syndromes(2, write(-1 << 22), b""), [Syndrome::ACK]);
    assert_eq!(bench.syndromes(2, write(1), b"x"), [Syndrome::SEQUENCE]);
    assert_eq!(bench.syndromes(2, write(2), b"x"), []);
    assert_eq!(bench.region.to_vec()[0], 0);
    assert_eq!(bench.syndromes(2, write(0), b"y"), [Syndrome::ACK]);
    assert_eq!(bench.syndromes(2, write(0), b"z"), [Syndrome::ACK]);
    assert_eq!((bench.region.to_vec()[0], counters(&bench.qp).packets_rejected), (b'y', 1));
}

#[test]
fn stray_packets_do_not_fill_a_capture() {
    let file = tempfile::NamedTempFile::new().unwrap();
    let bench = Bench::with(Device::builder().pcap(&Pcap::create(file.path()).unwrap()));
    let write = bench.request(WqeType::RDMA_WRITE, 0, 4096);
    let datagram = Header::only(Operation::Datagram(WqeType::SEND), write.to, write.psn);
    let strays = [(3, write), (2, Header { to: PEER, ..write }), (3, datagram)];
    for (host, header) in strays.into_iter().cycle().take(Capture::MAX_STRAY_BYTES / 2048) {
        assert_eq!(bench.offer(host, header, &[1; 4096]), []);
    }
    let size = std::fs::read(file.path()).unwrap().len();
    assert!((Capture::MAX_STRAY_BYTES * 9 / 10..=Capture::MAX_STRAY_BYTES).contains(&size));

    let wanted = b"from the peer".repeat(64);
    let write = Header { length: wanted.len() as u32, ..write };
    assert_eq!(bench.syndromes(2, write, &wanted), [Syndrome::ACK]);
    let added = std::fs::read(file.path()).unwrap().split_off(size);
    assert_eq!(added.windows(wanted.len()).filter(|bytes| *bytes == wanted).count(), 1);
}

#[test]
fn a_duplicate_fetches_only_what_its_original_did() {
    let bench = Bench::new();
    let add = bench.request(WqeType::FETCH_AND_ADD, 0, 0);
    for _ in 0..2 {
        assert_eq!(bench.offer(2, add, &[])[0].operand, 0);
    }
    assert_eq!(bench.region.to_vec()[0], 1);
    let read = bench.request(WqeType::RDMA_READ, 1, 2500);
    assert_eq!(bench.offer(2, read, &[]).len(), 3);
    let rest =
        Header { address: read.address + 1024, ..bench.request(WqeType::RDMA_READ, 2, 1476) };
    assert_eq!(
        bench.offer(2, rest, &[]).iter().map(|it| it.psn.into_bits()).collect::<Vec<_>>(),
        [0, 1]
    );
    assert_eq!(bench.offer(2, Header { length: 1477, ..rest }, &[]), []);
    assert_eq!(bench.offer(2, Header { address: rest.address + 8, ..rest }, &[]), []);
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
        let bench = Bench::new();
        let header = change(bench.request(WqeType::RDMA_WRITE, 0, 8));
        assert_eq!(bench.syndromes(2, header, &vec![1; length]), [syndrome]);
        assert_eq!(bench.region.to_vec(), [0; REGION_BYTES]);
        let state = if syndrome.rnr_timer().is_some() { QpState::Rts } else { QpState::Error };
        assert_eq!(bench.qp.state().unwrap(), state);
    }
}

#[test]
fn a_late_answer_covers_more_than_has_been_sent_again() {
    for (syndrome, status) in
        [(Syndrome::ACK, Status::Success), (Syndrome::ACCESS, Status::RemoteAccess)]
    {
        let mut bench = Bench::new();
        let write = Request::write(room(&bench.qp, 60 << 10), RemoteAddress::default());
        bench.qp.post_send(write).unwrap();
        while counters(&bench.qp).retries < 2 {
            bench.network.step();
            assert!(bench.qp.send_cq().poll().unwrap().is_none());
        }
        let answer = Header {
            syndrome,
            ..Header::only(Operation::Ack, bench.qp.number(), Psn::from_bits(59))
        };
        bench.deliver(2, answer, &[]);
        assert_eq!(bench.network.wait(bench.qp.send_cq(), &[]).status(), status);
    }
}

#[test]
fn a_long_read_is_answered_in_slices_and_before_what_follows_it() {
    let bench = Bench::new();
    bench.deliver(2, bench.request(WqeType::RDMA_READ, 0, REGION_BYTES as u32), &[]);
    let mut answers = bench.offer(2, bench.request(WqeType::RDMA_WRITE, 200, 1), b"x");
    assert!((1..200).contains(&answers.len()));
    assert_eq!(bench.region.to_vec()[0], 0);
    (0..4).for_each(|_| answers.extend(bench.turn()));
    let psns = answers.iter().map(|answer| answer.psn);
    assert!(psns.eq((0..=200).map(|nth| Psn::from_bits(FIRST).plus(nth))));
    assert_eq!((answers[199].last, answers[200].operation), (true, Operation::Ack));
    assert_eq!(bench.region.to_vec()[0], b'x');
}

#[test]
fn an_answer_ends_with_its_qp() {
    let mut bench = Bench::new();
    let read = bench.request(WqeType::RDMA_READ, 0, REGION_BYTES as u32);
    assert!(bench.offer(2, read, &[]).len() < 200);
    move_to(&mut bench.qp, QpState::Error);
    bench.network.medium().on_their_way.clear();
    assert_eq!(bench.turn(), []);
}

#[test]
fn a_burst_of_posts_leaves_together_at_the_next_poll() {
    let mut bench = Bench::new();
    (0..20).for_each(|_| bench.qp.post_send(Request::send(b"x").unsignalled()).unwrap());
    assert!((1..20).contains(&bench.network.medium().on_their_way.len()));
    assert_eq!(bench.turn().len(), 20);
}

#[test]
fn a_drain_waits_for_all_that_was_sent_before_a_loss() {
    let mut bench = Bench::new();
    let write = |qp: &QueuePair| Request::write(room(qp, 20 << 10), RemoteAddress::default());
    (0..3).for_each(|_| bench.qp.post_send(write(&bench.qp).unsignalled()).unwrap());
    while counters(&bench.qp).retries < 2 {
        bench.turn();
    }
    let drain = QpAttributes { notify_drained: Some(true), ..QpAttributes::to(QpState::Sqd) };
    bench.qp.modify(&drain).unwrap();
    for last in [19, 39, 59] {
        no_event(&bench.qp);
        let ack = Header::only(Operation::Ack, bench.qp.number(), Psn::from_bits(last));
        bench.offer(2, Header { syndrome: Syndrome::ACK, ..ack }, &[]);
    }
    assert_eq!(event(&bench.qp), AsyncEvent::SendQueueDrained(bench.qp.number()));
}
