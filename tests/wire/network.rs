//! A network on virtual time, which loses, duplicates and reorders packets.

use bnxt_re::*;
use bnxt_re_emulator::fabric::Member;
use bnxt_re_emulator::transport::roce::{
    Batch, DEFAULT_RECEIVE_BUFFER, Header, Host, IpUdpFields, Port,
};
use std::collections::{BTreeMap, HashMap};
use std::net::Ipv4Addr;
use std::os::fd::BorrowedFd;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::{Duration, Instant};

const LATENCY: Duration = Duration::from_micros(5);
/// How far the time jumps when no packet is in flight.
const IDLE_STEP: Duration = Duration::from_micros(200);

/// The probability of each fault.
#[derive(Clone, Copy, Debug, Default)]
pub struct FaultRates {
    pub loss: f64,
    pub duplication: f64,
    pub reordering: f64,
}

#[derive(Debug)]
pub struct Medium {
    pub now: Instant,
    pub fault_rates: FaultRates,
    pub random: fastrand::Rng,
    /// By time of arrival, and then of sending.
    pub in_flight: BTreeMap<(Instant, u64), (IpUdpFields, Vec<u8>)>,
    sent: u64,
    engines: HashMap<(Gid, QpNum), u8>,
    /// Without these, a socket holds any number of packets.
    pub buffers: Option<SocketBuffers>,
}

/// Receive buffers of Linux's default size, which drop what does not fit.
#[derive(Debug, Default)]
pub struct SocketBuffers {
    /// The bytes in each engine's socket, and the bytes charged for each packet.
    used: HashMap<(Gid, u8), usize>,
    sizes: HashMap<u64, usize>,
    pub overflows: usize,
}

impl SocketBuffers {
    /// Linux rounds up the buffer of a packet, unless GRO coalesces it with the one before.
    fn admit(&mut self, socket: (Gid, u8), number: u64, bytes: usize, is_coalesced: bool) -> bool {
        let size = if is_coalesced { bytes } else { (bytes + 448).next_power_of_two() + 256 };
        let used = self.used.entry(socket).or_default();
        let fits = *used + size <= DEFAULT_RECEIVE_BUFFER as usize;
        if fits {
            *used += size;
            self.sizes.insert(number, size);
        }
        self.overflows += usize::from(!fits);
        fits
    }

    fn release(&mut self, socket: (Gid, u8), number: u64) {
        *self.used.get_mut(&socket).unwrap() -= self.sizes.remove(&number).unwrap();
    }
}

#[derive(Clone, Debug)]
pub struct Network(Arc<Mutex<Medium>>);

#[derive(Clone, Debug)]
struct Socket {
    network: Network,
    address: Gid,
    engine: u8,
}

pub fn address(host: u8) -> Gid {
    Ipv4Addr::new(192, 0, 2, host).to_ipv6_mapped()
}

impl Network {
    pub fn new() -> Self {
        let (fault_rates, in_flight, sent, engines, buffers) = Default::default();
        let (now, random) = (Instant::now(), fastrand::Rng::with_seed(0));
        Self(Arc::new(Mutex::new(Medium {
            now,
            fault_rates,
            random,
            in_flight,
            sent,
            engines,
            buffers,
        })))
    }

    pub fn medium(&self) -> MutexGuard<'_, Medium> {
        self.0.lock().unwrap()
    }

    /// A device at that address, on a fabric of its own.
    pub fn attach(&self, address: Gid, profile: Profile) -> ProtectionDomain {
        self.attach_with(address, Device::builder().profile(profile))
    }

    pub fn attach_with(&self, address: Gid, device: DeviceBuilder) -> ProtectionDomain {
        let host = Arc::new(Socket { network: self.clone(), address, engine: 0 });
        let device = device.fabric(&Fabric::private().unwrap());
        device.host(host).open().unwrap().alloc_pd().unwrap()
    }

    /// Advances the time to the next arrival.
    pub fn step(&self) {
        let medium = &mut *self.medium();
        let next = medium.in_flight.keys().map(|&(at, _)| at).find(|&at| at > medium.now);
        medium.now = next.unwrap_or(medium.now + IDLE_STEP);
    }

    /// Polls a CQ and advances the time until there is a completion.
    pub fn wait(&self, cq: &CompletionQueue, others: &[&CompletionQueue]) -> Completion {
        let start = self.medium().now;
        loop {
            others.iter().for_each(|other| assert!(other.poll().unwrap().is_none()));
            if let Some(completion) = cq.poll().unwrap() {
                return completion;
            }
            assert!(self.medium().now - start < Duration::from_secs(10), "nothing completes");
            self.step();
        }
    }
}

impl Medium {
    pub fn carry(&mut self, batch: &mut Batch) {
        for index in 0..batch.entries.len() {
            batch.entries[index].envelope.identification = self.random.u16(..);
            batch.seal(index);
        }
        let mut previous = None;
        for (envelope, packet) in batch.packets() {
            let to = (envelope.destination, Header::destination(packet).unwrap());
            let socket = (to.0, self.engines.get(&to).copied().unwrap_or(0));
            let is_coalesced = previous.replace((to, packet.len())) == Some((to, packet.len()));
            let FaultRates { loss, duplication, reordering } = self.fault_rates;
            for _ in 0..1 + u8::from(self.random.f64() < duplication) {
                let extra_delay =
                    if self.random.f64() < reordering { self.random.u32(1..20) } else { 0 };
                // A socket does not report the IP identification.
                let seen = IpUdpFields { identification: 0, ..*envelope };
                self.sent += 1;
                let fits = |it: &mut SocketBuffers| {
                    it.admit(socket, self.sent, packet.len(), is_coalesced)
                };
                if self.random.f64() >= loss && self.buffers.as_mut().is_none_or(fits) {
                    let arrival = (self.now + LATENCY * (1 + extra_delay), self.sent);
                    self.in_flight.insert(arrival, (seen, packet.to_vec()));
                }
            }
        }
    }
}

impl Host for Socket {
    fn address(&self) -> Gid {
        self.address
    }

    fn mtu(&self) -> Mtu {
        Mtu::B4096
    }

    fn is_neighbour(&self, _: Gid) -> bool {
        false
    }

    fn open(&self, _: &Member, engine: u8) -> Result<Box<dyn Port>> {
        Ok(Box::new(Self { engine, ..self.clone() }))
    }

    fn virtual_time(&self) -> Option<Instant> {
        Some(self.network.medium().now)
    }
}

impl Port for Socket {
    fn adopt(&mut self, qp: QpNum) -> Result<()> {
        self.network.medium().engines.insert((self.address, qp), self.engine);
        Ok(())
    }

    fn send(&mut self, batch: &mut Batch) {
        self.network.medium().carry(batch);
    }

    fn receive(&mut self, batch: &mut Batch) {
        let Medium { now, in_flight, engines, buffers, .. } = &mut *self.network.medium();
        let is_ours = |_: &_, (envelope, packet): &mut (IpUdpFields, Vec<u8>)| {
            let engine = engines.get(&(self.address, Header::destination(packet).unwrap()));
            envelope.destination == self.address && *engine.unwrap_or(&0) == self.engine
        };
        for ((_, number), (envelope, packet)) in
            in_flight.extract_if(..(*now, u64::MAX), is_ours).take(64)
        {
            buffers.iter_mut().for_each(|it| it.release((self.address, self.engine), number));
            batch.push_copy(envelope, &packet).unwrap();
        }
    }

    fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        None
    }
}

/// Connects a QP with these first PSNs, its own and then its peer's.
pub fn connect(
    qp: &mut QueuePair,
    peer: Endpoint,
    [own, peers]: [u32; 2],
    options: ConnectOptions,
) {
    let ConnectOptions { access, mtu, timeout, retry_count, rnr_retry, min_rnr_timer, .. } =
        options;
    if qp.state().unwrap() == QpState::Reset {
        let init = QpAttributes {
            pkey_index: Some(0),
            port: Some(1),
            access: Some(access),
            ..QpAttributes::to(QpState::Init)
        };
        qp.modify(&init).unwrap();
    }
    let ready = QpAttributes {
        access: Some(access),
        path: Some(Path::to(peer.gid)),
        path_mtu: Some(mtu),
        dest_qp: Some(peer.qp),
        rq_psn: Some(peers),
        max_dest_rd_atomic: Some(4),
        min_rnr_timer: Some(min_rnr_timer),
        ..QpAttributes::to(QpState::Rtr)
    };
    qp.modify(&ready).unwrap();
    let sending = QpAttributes {
        sq_psn: Some(own),
        timeout: Some(timeout),
        retry_count: Some(retry_count),
        rnr_retry: Some(rnr_retry),
        max_rd_atomic: Some(4),
        ..QpAttributes::to(QpState::Rts)
    };
    qp.modify(&sending).unwrap();
}
