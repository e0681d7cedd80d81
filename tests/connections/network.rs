//! A network between connection managers, on virtual time. It loses, repeats and delays packets
//! as a seed says, and hands each to any manager at its address.

use bnxt_re::{Fabric, Gid, Key, Mtu, QpNum, Result};
use bnxt_re_backend::gid_of;
use bnxt_re_emulator::Diagnostics;
use bnxt_re_emulator::cm::{ConnectionManager, EventChannel, Mad, Uplink};
use bnxt_re_emulator::fabric::Member;
use bnxt_re_emulator::transport::roce::{Batch, Envelope, Header, Host, Operation, Port};
use bnxt_re_hw::{Psn, WqeType};
use std::os::fd::BorrowedFd;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::{Duration, Instant};

pub fn gid(address: &str) -> Gid {
    gid_of(address.parse().unwrap())
}

#[derive(Debug)]
struct Flight {
    due: Instant,
    envelope: Envelope,
    packet: Vec<u8>,
    /// Picks the port that gets it.
    lot: usize,
}

#[derive(Debug)]
pub struct State {
    pub now: Instant,
    /// The chance of each kind of harm to a packet.
    pub harm: f32,
    /// How many of the next packets are lost.
    pub losses: usize,
    /// All that managers have sent, with its destination.
    pub sent: Vec<(Gid, Mad)>,
    random: fastrand::Rng,
    flights: Vec<Flight>,
    /// By number. A closed one has no address.
    ports: Vec<Option<Gid>>,
}

impl State {
    fn carry(&mut self, envelope: Envelope, packet: &[u8]) {
        let is_lost = self.losses > 0 || self.random.f32() < self.harm;
        self.losses = self.losses.saturating_sub(1);
        if is_lost || !self.ports.contains(&Some(envelope.destination)) {
            return;
        }
        for _ in 0..1 + usize::from(self.random.f32() < self.harm) {
            let delay = if self.random.f32() < self.harm { self.random.u64(..2500) } else { 0 };
            let (due, lot) = (self.now + Duration::from_millis(delay), self.random.usize(..));
            self.flights.push(Flight { due, envelope, packet: packet.to_vec(), lot });
        }
    }
}

#[derive(Clone, Debug)]
pub struct Network(Arc<Mutex<State>>);

impl Network {
    pub fn new(seed: u64) -> Self {
        Self(Arc::new(Mutex::new(State {
            now: Instant::now(),
            harm: 0.0,
            losses: 0,
            sent: Vec::new(),
            random: fastrand::Rng::with_seed(seed),
            flights: Vec::new(),
            ports: Vec::new(),
        })))
    }

    pub fn state(&self) -> MutexGuard<'_, State> {
        self.0.lock().unwrap()
    }

    /// A channel of a new manager, which stands for a process.
    pub fn join(
        &self,
        fabric: &Fabric,
        address: &str,
        mtu: Mtu,
        diagnostics: &Diagnostics,
    ) -> EventChannel {
        let (address, number) = (gid(address), self.state().ports.len());
        self.state().ports.push(Some(address));
        let host = Arc::new(Interface { network: self.clone(), address, mtu });
        let uplink = Uplink { host, port: Box::new(Socket { network: self.clone(), number }) };
        let manager = ConnectionManager::start_with(fabric.clone(), Some(uplink), diagnostics);
        manager.unwrap().open_channel().unwrap()
    }

    /// The only process of a new host.
    pub fn host(&self, address: &str) -> EventChannel {
        self.join(&Fabric::private().unwrap(), address, Mtu::B1024, &Diagnostics::default())
    }

    /// Sends a datagram that no manager made.
    pub fn inject(&self, source: Gid, destination: Gid, mad: &[u8]) {
        let header = Header::only(Operation::Datagram(WqeType::SEND), QpNum(1), Psn::from_bits(0));
        let header = Header { key: Key(0x8001_0000), from: QpNum(1), ..header };
        let (mut batch, envelope) =
            (Batch::new(Batch::LARGEST), Envelope::between(source, destination));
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
            let (_, payload) = Header::decode(packet).expect("a manager sends sound packets");
            let mad = Mad::decode(&packet[payload]).expect("and sound datagrams");
            state.sent.push((envelope.destination, mad));
            state.carry(*envelope, packet);
        }
    }

    fn receive(&mut self, batch: &mut Batch) {
        let State { now, flights, ports, .. } = &mut *self.network.state();
        let own = ports[self.number];
        let sharers: Vec<_> = (0..ports.len()).filter(|&port| ports[port] == own).collect();
        flights.retain(|flight| {
            let is_ours = Some(flight.envelope.destination) == own
                && sharers[flight.lot % sharers.len()] == self.number;
            !(is_ours
                && flight.due <= *now
                && batch.push_copy(flight.envelope, &flight.packet).is_some())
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
