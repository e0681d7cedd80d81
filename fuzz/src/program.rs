//! A misbehaving driver on a real device: it has its own rings, and often breaks the rules.

use crate::input::Input;
use crate::memory::Memory;
use crate::rings::{Completions, Receives, SendRing, scribble};
use crate::wqe::{self, QKEY};
use bnxt_re::hw::{Cqe, CqeType, Doorbell, DoorbellType};
use bnxt_re::{Fabric, GidEntry, Profile};
use bnxt_re_backend::*;
use bnxt_re_emulator::{Nic, NicConfig, RunningNic};
use bnxt_re_os::Words;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::sync::{Arc, LazyLock};
use std::time::Duration;

/// Each QP's transport. Neighbours are connected, unless there is a peer.
pub const TRANSPORTS: [Transport; 4] = [Transport::Rc, Transport::Rc, Transport::Ud, Transport::Ud];
pub const FIRST_PSN: u32 = 0xff_fff0;
const HANDLE: u64 = 0x4000;

/// The private fabric of this process's devices.
pub static FABRIC: LazyLock<Fabric> = LazyLock::new(|| Fabric::private().unwrap());

/// A device that is reused across runs, since starting one is slow.
pub struct Device {
    pub nic: RunningNic,
    channel: Arc<EventQueue<CqId>>,
    runs: AtomicU32,
}

impl Device {
    pub fn pick(input: &mut Input) -> &'static Self {
        static DEVICES: LazyLock<[Device; 2]> = LazyLock::new(|| {
            Profile::ALL.map(|profile| Device {
                nic: Nic::new(NicConfig::plain(FABRIC.clone(), profile))
                    .and_then(RunningNic::start)
                    .unwrap(),
                channel: Arc::new(EventQueue::new().unwrap()),
                runs: AtomicU32::new(0),
            })
        });
        &DEVICES[input.below(2)]
    }

    /// Prints the counters now and then, to show how deep the runs get.
    fn report(&self) {
        let runs = self.runs.fetch_add(1, Relaxed);
        if runs >= 1024 && runs.is_power_of_two() {
            eprintln!("{runs} runs on {}: {:?}", self.nic.profile(), self.nic.counters().unwrap());
        }
    }
}

pub struct RawQp {
    pub number: QpNum,
    pub peer: QpNum,
    transport: Transport,
    sends: SendRing,
    /// `None` if it is on the SRQ.
    receives: Option<Receives>,
}

pub struct Program {
    pub device: &'static Device,
    pub qps: Vec<RawQp>,
    pub memory: Memory,
    pub mtu: Mtu,
    pds: [PdId; 2],
    ah: AhId,
    cqs: [(CqId, Completions); 2],
    srq: (SrqId, Receives),
    naps_left: u32,
}

fn cq_ring(input: &mut Input) -> Words {
    Words::private(Cqe::WORDS * input.pick(&[128, 128, 9, 2])).unwrap()
}

fn path() -> Path {
    Path::to(GidEntry::TABLE[0].gid)
}

impl Program {
    /// Makes QPs in RTS, which talk to `peers` or else to each other.
    pub fn start(device: &'static Device, peers: Option<[QpNum; 4]>, input: &mut Input) -> Self {
        let nic = &device.nic;
        let pds = [(); 2].map(|()| nic.alloc_pd().unwrap());
        let cqs = [(); 2].map(|()| {
            let spec = CqSpec { ring: cq_ring(input), registers: Arc::default() };
            let id = nic.create_cq(spec.clone()).unwrap();
            nic.attach_channel(id, device.channel.clone()).unwrap();
            (id, Completions::new(spec))
        });
        let shared = Receives::new(6);
        let srq = nic
            .create_srq(SrqSpec { pd: pds[0], receives: shared.spec.clone(), limit: 0 })
            .unwrap();
        let create = |(handle, transport)| {
            let (sends, shape) = (SendRing::new(nic.profile()), input.below(16));
            let receives = (shape & 4 == 0).then(|| Receives::new([6, 13][shape >> 3]));
            let spec = QpSpec {
                pd: pds[0],
                transport,
                handle,
                send_ring: sends.ring.clone(),
                send_geometry: sends.geometry,
                receives: (receives.as_ref())
                    .map_or(ReceiveSource::Shared(srq), |own| ReceiveSource::Own(own.spec.clone())),
                send_cq: cqs[shape & 1].0,
                recv_cq: cqs[shape >> 1 & 1].0,
            };
            let number = nic.create_qp(spec).unwrap();
            RawQp { number, peer: number, transport, sends, receives }
        };
        let mut program = Self {
            device,
            qps: (HANDLE..).zip(TRANSPORTS).map(create).collect(),
            memory: Memory::new(nic, pds[0], pds[1]),
            mtu: input.pick(&Mtu::ALL),
            pds,
            ah: nic.create_ah(pds[0], path()).unwrap(),
            cqs,
            srq: (srq, shared),
            naps_left: 3,
        };
        for index in 0..TRANSPORTS.len() {
            let neighbour = program.qps[index ^ 1].number;
            program.qps[index].peer = peers.map_or(neighbour, |peers| peers[index]);
            program.connect(index, input);
        }
        program
    }

    /// Takes a QP from any state to RTS, with empty rings.
    fn connect(&mut self, index: usize, input: &mut Input) {
        let (nic, qp) = (&self.device.nic, &mut self.qps[index]);
        let (odd, rc) = (input.rarely(), qp.transport == Transport::Rc);
        let mut number = |usual: u8, limit| if odd { input.below(limit) as u8 } else { usual };
        let all = QpAttributes {
            access: Some(Access::from_bits_truncate(number(14, 16))),
            pkey_index: Some(0),
            port: Some(1),
            qkey: Some(QKEY),
            path: Some(path()),
            path_mtu: Some(Mtu::ALL[usize::from(number(self.mtu as u8 - 1, 5))]),
            timeout: Some(number(1, 4)),
            retry_count: Some(number(1, 8)),
            rnr_retry: Some(number(6, 8)),
            rq_psn: Some(FIRST_PSN),
            sq_psn: Some(FIRST_PSN + u32::from(number(0, 2))),
            max_rd_atomic: Some(number(2, 4)),
            max_dest_rd_atomic: Some(number(2, 4)),
            min_rnr_timer: Some(number(4, 32)),
            dest_qp: Some(qp.peer),
            ..QpAttributes::default()
        };
        use AttributeMask as Mask;
        let on_rc = |mask| if rc { mask } else { Mask::empty() };
        let rights = if rc { Mask::ACCESS_FLAGS } else { Mask::QKEY };
        let route = Mask::AV | Mask::PATH_MTU | Mask::DEST_QPN | Mask::RQ_PSN;
        let retries = Mask::TIMEOUT | Mask::RETRY_CNT | Mask::RNR_RETRY | Mask::MAX_QP_RD_ATOMIC;
        let moves = [
            (QpState::Reset, Mask::empty()),
            (QpState::Init, Mask::PKEY_INDEX | Mask::PORT | rights),
            (QpState::Rtr, on_rc(route | Mask::MAX_DEST_RD_ATOMIC | Mask::MIN_RNR_TIMER)),
            (QpState::Rts, Mask::SQ_PSN | on_rc(retries)),
        ];
        for (state, mask) in moves.into_iter().take(number(3, 4) as usize + 1) {
            let change = QpAttributes { state: Some(state), ..all.masked(mask) };
            // An overrun CQ or a retrying neighbour can fail the QP on the way.
            if let Err(error) = nic.modify_qp(qp.number, &change) {
                assert_eq!(nic.query_qp(qp.number).unwrap().state, Some(QpState::Error), "{error}");
                break;
            }
        }
        qp.sends.tail = 0;
        qp.receives.iter_mut().for_each(|receives| receives.tail = 0);
        self.stock(index, input);
    }

    /// Usually posts good receives, so that sends get further than an RNR NAK.
    pub fn stock(&mut self, index: usize, input: &mut Input) {
        (0..input.pick(&[1, 1, 4, 0])).for_each(|_| self.receive(index, &mut Input::new(&[])));
    }

    /// Does one thing.
    pub fn step(&mut self, input: &mut Input) {
        let (nic, index) = (&self.device.nic, input.pick(&[0, 0, 0, 1, 1, 2, 3]));
        match input.below(32) {
            0..10 => self.send(index, input),
            10..14 => self.receive(index, input),
            14..20 => self.poll(),
            20 | 21 => self.nap(),
            22 => [index, index ^ 1].into_iter().for_each(|index| self.connect(index, input)),
            23 => self.connect(index, input),
            24 | 25 => {
                use QpState::*;
                let state = input.pick(&[Rts, Sqd, Rts, Sqd, Error, Reset, Init, Rtr, Sqe]);
                let notify_drained = (state == Sqd).then(|| input.any());
                let change = QpAttributes { notify_drained, ..QpAttributes::to(state) };
                let _ = nic.modify_qp(self.qps[index].number, &change);
            }
            26 | 27 => nic.ring(self.any_doorbell(index, input)),
            28 => {
                let qp = &self.qps[index];
                let receives = &qp.receives.as_ref().unwrap_or(&self.srq.1).spec.ring;
                scribble(if input.any() { receives } else { &qp.sends.ring }, input);
                self.memory.expose(None);
            }
            29 => self.memory.deregister(nic, input),
            30 => self.resize(input),
            _ => {
                let _ = nic.set_srq_limit(self.srq.0, input.below(8) as u32);
                nic.query_qp(self.qps[index].number).unwrap();
                let cause =
                    nic.cause(self.qps[index].number, input.pick(&[Side::Send, Side::Receive]));
                assert!(cause.is_none_or(|cause| !cause.to_string().is_empty()));
            }
        }
    }

    pub fn send(&mut self, index: usize, input: &mut Input) {
        self.stock(index ^ 1, input);
        let qp = &mut self.qps[index];
        let wqe = match qp.transport {
            Transport::Rc => wqe::connected(&mut self.memory, input),
            Transport::Ud => wqe::datagram(qp.peer, self.ah, &mut self.memory, input),
        };
        // Zero doorbells leaves the WQE for the next doorbell, and a burst fills the link's ring.
        let (doorbells, chained) = input.pick(&[(1, 1), (1, 1), (1, 1), (0, 1), (1, 3), (20, 4)]);
        for _ in 0..doorbells.max(1) {
            (0..chained).for_each(|_| qp.sends.push(&wqe));
            if doorbells != 0 {
                self.device.nic.ring(qp.sends.doorbell(qp.number.0));
            }
        }
    }

    fn receive(&mut self, index: usize, input: &mut Input) {
        let (qp, wqe) = (&mut self.qps[index], wqe::receive(&mut self.memory, input));
        let doorbell = match &mut qp.receives {
            Some(own) => own.push(&wqe, Doorbell::start(DoorbellType::RQ, qp.number.0)),
            None => self.srq.1.push(&wqe, Doorbell::start(DoorbellType::SRQ, self.srq.0.0)),
        };
        if input.any() {
            self.device.nic.ring(doorbell);
        }
    }

    /// Runs the device, and checks that every CQE is one that a driver could place.
    pub fn poll(&mut self) {
        for (id, ring) in &mut self.cqs {
            self.device.nic.progress(*id);
            for cqe in (0..ring.entries()).map_while(|_| ring.read()) {
                let handles = HANDLE..HANDLE + TRANSPORTS.len() as u64;
                assert!(handles.contains(&cqe.handle()), "{cqe}");
                assert_ne!(cqe.control.kind(), CqeType::CUT_OFF);
            }
        }
    }

    /// Gives the progress thread time to accept a direct mapping or a link, or to retransmit.
    pub fn nap(&mut self) {
        if self.naps_left != 0 {
            self.naps_left -= 1;
            std::thread::sleep(Duration::from_micros(100));
        }
    }

    fn any_doorbell(&self, index: usize, input: &mut Input) -> Doorbell {
        let kind = DoorbellType(input.below(16) as u8);
        let id = match kind {
            DoorbellType::SQ | DoorbellType::RQ => self.qps[index].number.0,
            DoorbellType::SRQ | DoorbellType::SRQ_ARM => self.srq.0.0,
            _ => self.cqs[index % 2].0.0,
        };
        let doorbell = Doorbell::start(kind, id).with_index(input.below(80) as u32);
        Doorbell::from_bits(input.mostly(doorbell.into_bits()))
    }

    fn resize(&mut self, input: &mut Input) {
        let ((id, completions), ring) = (&mut self.cqs[input.below(2)], cq_ring(input));
        if self.device.nic.resize_cq(*id, ring.clone()).is_ok() {
            *completions = Completions::new(CqSpec { ring, ..completions.spec.clone() });
            if !input.rarely() {
                self.device.nic.ring(Doorbell::start(DoorbellType::CQ_CUT_OFF_ACK, id.0));
            }
        }
    }

    /// Destroys everything, which must work whatever came before.
    pub fn finish(mut self) {
        self.poll();
        self.poll();
        let nic = &self.device.nic;
        self.qps.iter().for_each(|qp| nic.destroy_qp(qp.number).unwrap());
        self.memory.finish(nic);
        nic.destroy_srq(self.srq.0).unwrap();
        self.cqs.iter().for_each(|&(id, _)| nic.destroy_cq(id).unwrap());
        nic.destroy_ah(self.ah).unwrap();
        self.pds.into_iter().for_each(|pd| nic.dealloc_pd(pd).unwrap());
        assert_eq!((nic.events().pop(), self.device.channel.pop()), (None, None));
        self.device.report();
    }
}
