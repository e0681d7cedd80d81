//! A peer on the network that sends arbitrary packets.
//!
//! Whatever arrives, memory without remote write access stays unchanged, the device sends only
//! valid packets, and each request completes once and in order.

use crate::input::Input;
use crate::network::{Network, address, connect};
use bnxt_re::hw::{Psn, WqeType};
use bnxt_re::*;
use bnxt_re_emulator::transport::roce::{Batch, Header, IpUdpFields, Operation, Syndrome, icrc};
use std::io::Write;
use std::sync::LazyLock;

const PEER: QpNum = QpNum(0xab_cdef);
const REGION_BYTES: usize = 40_000;
const DEPTH: u32 = 8;
const KINDS: [WqeType; 8] = {
    use WqeType as W;
    [
        W::SEND,
        W::RDMA_WRITE,
        W::RDMA_READ,
        W::SEND_WITH_IMM,
        W::RDMA_WRITE_WITH_IMM,
        W::SEND_WITH_INV,
        W::FETCH_AND_ADD,
        W::CMP_AND_SWP,
    ]
};

static ATTACHED: LazyLock<(Network, ProtectionDomain)> = LazyLock::new(|| {
    let network = Network::new();
    let pd = network.attach(address(1), Profile::Thor);
    (network, pd)
});

struct Scene {
    rc: QueuePair,
    ud: QueuePair,
    open: Region,
    closed: Region,
    mtu: usize,
    /// The device's request packets that have had no response, oldest first.
    heard: Vec<Header>,
    /// The opcode and remaining bytes of the message that the peer has begun.
    begun: Option<(WqeType, usize)>,
    posted: u64,
    completed: u64,
}

impl Scene {
    fn post(&mut self, input: &mut Input<'_>) {
        let (pd, far) = (&ATTACHED.1, RemoteAddress::default());
        let buffer = |length: u32| pd.buffer(length as usize % 70_000).unwrap();
        let request = match input.below(6) {
            0 => Request::send(buffer(input.length())),
            1 => Request::write_with_immediate(buffer(input.length()), far, 1),
            2 => Request::read(buffer(input.length()), far),
            3 => Request::fetch_add(buffer(8), far, 1),
            4 => return drop(self.rc.post_recv(u64::MAX, buffer(input.length()))),
            _ => return drop(self.ud.post_recv(0, buffer(input.length()))),
        };
        let request = if input.rarely() { request.fenced() } else { request };
        self.posted += u64::from(self.rc.post_send(request.id(self.posted)).is_ok());
    }

    /// The next packet of a message, and the length of its payload.
    fn request(&mut self, input: &mut Input<'_>) -> (Header, usize) {
        let first = self.begun.is_none();
        let (kind, left) =
            self.begun.take().unwrap_or_else(|| (input.pick(&KINDS), input.length() as usize));
        let bytes = if kind.fetches() { 0 } else { left.min(self.mtu) };
        self.begun =
            (!kind.fetches() && left > bytes && !input.rarely()).then_some((kind, left - bytes));
        let region = if input.rarely() { &self.closed } else { &self.open };
        let RemoteAddress { address, key } = region.remote().at(8 * input.below(4));
        let expected = self.rc.query().unwrap().rq_psn.unwrap();
        let psn =
            Psn::from_bits(expected.wrapping_add_signed(input.pick(&[0, 0, 0, 0, 0, -1, -3, 2])));
        let header = Header {
            first: first || kind.fetches(),
            last: left == bytes || kind.fetches(),
            address: input.mostly(address),
            key: Key(input.mostly(key.0)),
            length: input.mostly(left as u32),
            ack_request: input.any(),
            ..Header::only(Operation::Request(kind), self.rc.number(), psn)
        };
        (header, bytes)
    }

    fn response(&mut self, input: &mut Input<'_>) -> (Header, usize) {
        self.heard.drain(..input.pick(&[0, 0, 1, 4]).min(self.heard.len()));
        let asked = self.heard.first().copied().unwrap_or_default();
        let (operation, bytes) = match asked.operation {
            _ if input.rarely() => (input.pick(&[Operation::Ack, Operation::AtomicAck]), 0),
            Operation::Request(WqeType::RDMA_READ) => {
                (Operation::ReadResponse, self.mtu.min(asked.length as usize))
            }
            Operation::Request(kind) if kind.is_atomic() => (Operation::AtomicAck, 0),
            _ => (Operation::Ack, 0),
        };
        match self.heard.first_mut() {
            Some(read) if bytes != 0 && bytes < read.length as usize => {
                (read.psn, read.length) = (read.psn.plus(1), read.length - bytes as u32);
            }
            Some(_) => drop(self.heard.remove(0)),
            None => {}
        }
        let syndrome = Syndrome(input.pick(&[0x1f, 0x1f, 0x1f, 0x1f, 0x1f, 0x1f, 0x60, 0x21]));
        let psn = Psn::from_bits(input.mostly(asked.psn.into_bits()));
        let header = Header::only(operation, self.rc.number(), psn);
        (Header { syndrome: Syndrome(input.mostly(syndrome.0)), ..header }, bytes)
    }

    fn send(&mut self, (header, bytes): (Header, usize), input: &mut Input<'_>) {
        let envelope = IpUdpFields::between(address(input.mostly(2)), address(1));
        let (mut batch, bytes) = (Batch::new(Batch::LARGEST), input.mostly(bytes) % 4097);
        batch
            .push(envelope, &header, bytes, |mut room| room.write_all(&[1; 4096][..bytes]))
            .unwrap();
        let end = &mut batch.entries[0].range.end;
        while input.rarely() {
            batch.bytes[input.below(40)] = input.any();
            *end = (*end - 4 * input.below(2)).max(16);
        }
        if let Some((header, payload)) = Header::decode(&batch.bytes[..*end]) {
            let mut again = Batch::new(Batch::LARGEST);
            again.push(envelope, &header, payload.len(), |_| Ok::<_, ()>(())).unwrap();
            assert_eq!(Header::decode(&again.bytes[..again.used()]), Some((header, payload)));
        }
        batch.entries[0].damage = input.rarely().then(|| input.any());
        ATTACHED.0.medium().carry(&mut batch);
    }

    fn settle(&mut self) {
        ATTACHED.0.step();
        while self.ud.recv_cq().poll().unwrap().is_some() {}
        while let Some(done) = self.rc.send_cq().poll().unwrap() {
            if done.id() != u64::MAX {
                assert_eq!(done.id(), self.completed);
                self.completed += 1;
            }
        }
        let in_flight = &mut ATTACHED.0.medium().in_flight;
        let is_for_peer =
            |_: &_, (envelope, _): &mut (IpUdpFields, _)| envelope.destination != address(1);
        for (_, (mut envelope, packet)) in in_flight.extract_if(.., is_for_peer) {
            let (header, _) = Header::decode(&packet).unwrap();
            assert!(icrc::check(&mut envelope, &packet));
            assert_eq!((envelope.destination, header.to), (address(2), PEER));
            if matches!(header.operation, Operation::Request(_)) {
                self.heard.retain(|old| old.psn != header.psn);
                self.heard.push(header);
            }
        }
    }
}

pub fn run(bytes: &[u8]) {
    let ((network, pd), input) = (&*ATTACHED, &mut Input::new(bytes));
    Header::decode(bytes);
    icrc::check(&mut IpUdpFields::between(address(2), address(1)), bytes);
    network.medium().in_flight.clear();
    let (mtu, psn) =
        (input.pick(&[Mtu::B1024, Mtu::B256, Mtu::B4096]), 0xff_ffff - input.below(64) as u32);
    let mut scene = Scene {
        rc: pd.qp().depth(DEPTH, DEPTH).rc().unwrap(),
        ud: pd.qp().depth(1, DEPTH).ud(0).unwrap(),
        open: pd.region(REGION_BYTES, Access::REMOTE).unwrap(),
        closed: pd.region(REGION_BYTES, Access::REMOTE_READ).unwrap(),
        mtu: mtu.bytes() as usize,
        heard: Vec::new(),
        begun: None,
        posted: 0,
        completed: 0,
    };
    let options = ConnectOptions { mtu, timeout: 7, ..Default::default() };
    connect(&mut scene.rc, Endpoint::new(address(2), PEER, psn), [psn; 2], options);
    while input.goes_on() {
        let packet = match input.below(8) {
            0 | 1 => Some(scene.request(input)),
            2 | 3 => Some(scene.response(input)),
            4 => {
                let operation =
                    Operation::Datagram(input.pick(&[WqeType::SEND, WqeType::SEND_WITH_IMM]));
                Some((
                    Header::only(operation, scene.ud.number(), Psn::default()),
                    input.length() as usize,
                ))
            }
            5 | 6 => {
                scene.post(input);
                None
            }
            _ => None,
        };
        packet.into_iter().for_each(|packet| scene.send(packet, input));
        if input.below(4) != 1 {
            scene.settle();
        }
    }
    scene.rc.modify(&QpAttributes::to(QpState::Error)).unwrap();
    scene.settle();
    assert_eq!(scene.completed, scene.posted);
    assert!(scene.closed.to_vec() == [0; REGION_BYTES]);
}
