//! A network between connection managers, on virtual time. It loses, duplicates and delays
//! packets from a seed, and delivers each to any one manager at its destination address.

use bnxt_re::{Fabric, Gid, Identity, Key, Mtu, QpNum, Result};
use bnxt_re_backend::gid_of;
use bnxt_re_cm::{Config, ConnectionManager, EventChannel, Mad, Uplink};
use bnxt_re_emulator::Journal;
use bnxt_re_emulator::fabric::Member;
use bnxt_re_emulator::transport::roce::{
    Batch, Capture, Header, Host, IpUdpFields, Operation, Port,
};
use bnxt_re_hw::{Psn, WqeType};
use std::os::fd::BorrowedFd;
use std::path::Path;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::{Duration, Instant};

pub fn gid(address: &str) -> Gid {
    gid_of(address.parse().unwrap())
}

pub fn start(fabric: &Fabric, uplinks: Vec<Uplink>, pcap: Option<&Path>) -> Arc<ConnectionManager> {
    let config = Config {
        fabric: fabric.clone(),
        uplinks,
        is_removed: |_| false,
        journal: Journal::new(Identity::here(0), &Default::default()).unwrap(),
        capture: pcap.map(|path| Capture::join(path).unwrap()),
        on_bind: Box::new(drop),
    };
    ConnectionManager::start(config).unwrap()
}

#[derive(Debug)]
struct InFlight {
    due: Instant,
    envelope: IpUdpFields,
    packet: Vec<u8>,
    /// Picks which of the ports at the destination receives it.
    selector: usize,
}

#[derive(Debug)]
pub struct State {
    pub now: Instant,
    /// The probability of each fault: loss, duplication and delay.
    pub fault_rate: f32,
    /// How many of the next packets are lost.
    pub losses: usize,
    /// Every MAD that a manager has sent, with its destination.
    pub sent: Vec<(Gid, Mad)>,
    random: fastrand::Rng,
    in_flight: Vec<InFlight>,
    /// Each port's address, by port number, or `None` once it is closed.
    ports: Vec<Option<Gid>>,
}

impl State {
    fn carry(&mut self, envelope: IpUdpFields, packet: &[u8]) {
        let is_lost = self.losses > 0 || self.random.f32() < self.fault_rate;
        self.losses = self.losses.saturating_sub(1);
        if is_lost || !self.ports.contains(&Some(envelope.destination)) {
            return;
        }
        for _ in 0..1 + usize::from(self.random.f32() < self.fault_rate) {
            let delay =
                if self.random.f32() < self.fault_rate { self.random.u64(..2500) } else { 0 };
            let (due, selector) = (self.now + Duration::from_millis(delay), self.random.usize(..));
            self.in_flight.push(InFlight { due, envelope, packet: packet.to_vec(), selector });
        }
    }
}

#[derive(Clone, Debug)]
pub struct Network(Arc<Mutex<State>>);

impl Network {
    pub fn new(seed: u64) -> Self {
        Self(Arc::new(Mutex::new(State {
            now: Instant::now(),
            fault_rate: 0.0,
            losses: 0,
            sent: Vec::new(),
            random: fastrand::Rng::with_seed(seed),
            in_flight: Vec::new(),
            ports: Vec::new(),
        })))
    }

    pub fn state(&self) -> MutexGuard<'_, State> {
        self.0.lock().unwrap()
    }

    /// A channel of a new manager, which stands for a process.
    pub fn join(&self, fabric: &Fabric, at: &str, mtu: Mtu, pcap: Option<&Path>) -> EventChannel {
        let (address, number) = (gid(at), self.state().ports.len());
        self.state().ports.push(Some(address));
        let host = Arc::new(Interface { network: self.clone(), address, mtu });
        let port = Box::new(Socket { network: self.clone(), number });
        let uplink =
            Uplink { device: 0, host, port, monitor: None, is_down_by_rule: Box::new(|| false) };
        EventChannel::open(&start(fabric, vec![uplink], pcap)).unwrap()
    }

    /// The only process of a new host.
    pub fn host(&self, address: &str) -> EventChannel {
        self.join(&Fabric::private().unwrap(), address, Mtu::B1024, None)
    }

    /// Sends a MAD that the test has built.
    pub fn inject(&self, source: Gid, destination: Gid, mad: &[u8]) {
        let header = Header::only(Operation::Datagram(WqeType::SEND), QpNum(1), Psn::from_bits(0));
        let header = Header { key: Key(0x8001_0000), from: QpNum(1), ..header };
        let (mut batch, envelope) =
            (Batch::new(Batch::LARGEST), IpUdpFields::between(source, destination));
        let fill = |room: &mut [u8]| std::io::Read::read_exact(&mut &*mad, room);
        batch.push(envelope, &header, mad.len(), fill).unwrap();
        batch.seal(0);
        self.state().carry(envelope, &batch.bytes[..batch.used()]);
    }
}

#[derive(Debug)]
struct Interface {
    network: Network,
    address: Gid,
    mtu: Mtu,
}

impl Host for Interface {
    fn address(&self) -> Gid {
        self.address
    }

    fn mtu(&self) -> Mtu {
        self.mtu
    }

    fn is_neighbour(&self, _: Gid) -> bool {
        false
    }

    fn open(&self, _: &Member, _: u8) -> Result<Box<dyn Port>> {
        unreachable!("there is no NIC")
    }

    fn virtual_time(&self) -> Option<Instant> {
        Some(self.network.state().now)
    }
}

struct Socket {
    network: Network,
    number: usize,
}

impl Port for Socket {
    fn adopt(&mut self, _: QpNum) -> Result<()> {
        unreachable!("there is no NIC")
    }

    fn send(&mut self, batch: &mut Batch) {
        (0..batch.entries.len()).for_each(|index| batch.seal(index));
        let mut state = self.network.state();
        for (envelope, packet) in batch.packets() {
            let (_, payload) = Header::decode(packet).expect("a manager sends valid packets");
            let mad = Mad::decode(&packet[payload]).expect("and valid MADs");
            state.sent.push((envelope.destination, mad));
            state.carry(*envelope, packet);
        }
    }

    fn receive(&mut self, batch: &mut Batch) {
        let State { now, in_flight, ports, .. } = &mut *self.network.state();
        let own = ports[self.number];
        let sharers: Vec<_> = (0..ports.len()).filter(|&port| ports[port] == own).collect();
        in_flight.retain(|packet| {
            let is_ours = Some(packet.envelope.destination) == own
                && sharers[packet.selector % sharers.len()] == self.number;
            !(is_ours
                && packet.due <= *now
                && batch.push_copy(packet.envelope, &packet.packet).is_some())
        });
    }

    fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        None
    }
}

impl Drop for Socket {
    fn drop(&mut self) {
        if let Ok(mut state) = self.network.0.lock() {
            state.ports[self.number] = None;
        }
    }
}
