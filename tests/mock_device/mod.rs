//! A device that keeps the rings which a driver gives it, and runs no request.
#![allow(dead_code)] // Each user takes a different part.

use bnxt_re::hw::Cqe;
use bnxt_re::{
    Capabilities, Cause, CqId, Error, Mtu, PdId, Profile, QpAttributes, QpNum, QpState, Result,
    SrqId, Transport,
};
use bnxt_re_backend::{
    Backend, CqSpec, CqUsage, DoorbellPage, EventQueue, Progress, QpSpec, ReceiveRing,
    ReceiveSource, Side, SrqSpec,
};
use bnxt_re_driver::{Cq, Qp, QpConfig, Token};
use bnxt_re_os::{DoorbellRegister, QueueRegisters, Words};
use std::collections::HashMap;
use std::sync::{Arc, Mutex, MutexGuard};

/// The byte that [`poison`] fills a ring with.
pub const POISON: u8 = 0xa5;

/// If it `LISTENS`, it notes every doorbell in order. Otherwise its data path does nothing.
pub struct MockDevice<const LISTENS: bool = true> {
    profile: Profile,
    state: Mutex<State>,
}

#[derive(Default)]
pub struct State {
    /// The id for the next queue.
    pub next_id: u32,
    pub cqs: HashMap<u32, CqSpec>,
    pub srqs: HashMap<u32, ReceiveRing>,
    pub qps: HashMap<u32, QpSpec>,
    /// The counts of the newest CQ.
    pub usage: Arc<CqUsage>,
    pub refuses_resize: bool,
    attributes: HashMap<u32, QpAttributes>,
    /// How many CQEs [`MockDevice::complete`] has put in each CQ's present ring.
    written: HashMap<u32, usize>,
    doorbells: Vec<u64>,
}

impl State {
    fn take_id(&mut self) -> u32 {
        self.next_id += 1;
        self.next_id - 1
    }
}

impl<const LISTENS: bool> MockDevice<LISTENS> {
    pub fn new(profile: Profile) -> Arc<Self> {
        Arc::new(Self { profile, state: Mutex::new(State { next_id: 1, ..State::default() }) })
    }

    pub fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(std::sync::PoisonError::into_inner)
    }

    /// The doorbells since the last call.
    pub fn take_doorbells(&self) -> Vec<u64> {
        std::mem::take(&mut self.state().doorbells)
    }

    /// The ring of a QP's own receives.
    pub fn receive_ring(&self, qp: u32) -> ReceiveRing {
        match &self.state().qps[&qp].receives {
            ReceiveSource::Own(ring) => ring.clone(),
            ReceiveSource::Shared(_) => panic!("QP {qp} is on an SRQ"),
        }
    }

    /// Appends a CQE, and sets its phase.
    pub fn complete(&self, cq: CqId, mut words: [u64; Cqe::WORDS]) {
        let state = &mut *self.state();
        let (ring, written) = (&state.cqs[&cq.0].ring, state.written.entry(cq.0).or_default());
        let entries = ring.all().len() / Cqe::WORDS;
        words[3] |= u64::from((*written / entries).is_multiple_of(2)).to_le();
        ring.store(*written % entries * Cqe::WORDS, words);
        *written += 1;
    }

    fn listen_to(registers: &QueueRegisters) {
        if LISTENS {
            registers.watch();
        }
    }
}

impl<const LISTENS: bool> DoorbellPage for MockDevice<LISTENS> {
    fn doorbell(&self, register: &DoorbellRegister) {
        if LISTENS {
            self.state().doorbells.push(register.read().into_bits());
        }
    }
}

impl<const LISTENS: bool> Backend for MockDevice<LISTENS> {
    fn profile(&self) -> Profile {
        self.profile
    }

    fn share_cq_usage(&self, _: CqId, usage: Arc<CqUsage>) {
        self.state().usage = usage;
    }

    fn create_cq(&self, spec: CqSpec) -> Result<CqId> {
        Self::listen_to(&spec.registers);
        let id = self.state().take_id();
        self.state().cqs.insert(id, spec);
        Ok(CqId(id))
    }

    fn attach_channel(&self, _: CqId, _: Arc<EventQueue<CqId>>) -> Result<()> {
        Err(Error::Unsupported("events"))
    }

    fn resize_cq(&self, cq: CqId, ring: Words) -> Result<()> {
        const CUT_OFF: u64 = 15 << 1;
        if self.state().refuses_resize {
            return Err(Error::Unsupported("resizing"));
        }
        self.complete(cq, [0, 0, 0, CUT_OFF.to_le()]);
        let mut state = self.state();
        state.written.remove(&cq.0);
        state.cqs.get_mut(&cq.0).expect("the CQ exists").ring = ring;
        Ok(())
    }

    fn check_cq(&self, _: CqId) -> Result<()> {
        Ok(())
    }

    fn destroy_cq(&self, cq: CqId) -> Result<()> {
        self.state().cqs.remove(&cq.0);
        Ok(())
    }

    fn create_srq(&self, spec: SrqSpec) -> Result<SrqId> {
        Self::listen_to(&spec.receives.registers);
        let id = self.state().take_id();
        self.state().srqs.insert(id, spec.receives);
        Ok(SrqId(id))
    }

    fn set_srq_limit(&self, _: SrqId, _: u32) -> Result<()> {
        Ok(())
    }

    fn srq_limit(&self, _: SrqId) -> Result<u32> {
        Err(Error::Unsupported("querying an SRQ"))
    }

    fn destroy_srq(&self, srq: SrqId) -> Result<()> {
        self.state().srqs.remove(&srq.0);
        Ok(())
    }

    fn create_qp(&self, spec: QpSpec) -> Result<QpNum> {
        if let ReceiveSource::Own(ring) = &spec.receives {
            Self::listen_to(&ring.registers);
        }
        let id = self.state().take_id();
        self.state().qps.insert(id, spec);
        Ok(QpNum(id))
    }

    fn modify_qp(&self, qp: QpNum, change: &QpAttributes) -> Result<()> {
        let merged = change.or(&self.query_qp(qp)?);
        self.state().attributes.insert(qp.0, merged);
        Ok(())
    }

    fn query_qp(&self, qp: QpNum) -> Result<QpAttributes> {
        Ok(self.state().attributes.get(&qp.0).copied().unwrap_or_default())
    }

    fn destroy_qp(&self, qp: QpNum) -> Result<()> {
        self.state().qps.remove(&qp.0);
        Ok(())
    }

    fn cause(&self, _: QpNum, _: Side) -> Option<Arc<Cause>> {
        None
    }

    fn progress(&self, _: CqId) -> Progress {
        Progress::Idle
    }
}

/// An RC QP with one CQ. The sizes are in the order of `ibv_qp_cap`.
pub fn config<T: Token>(cq: &Arc<Cq<T>>, sizes: [u32; 5]) -> QpConfig<T> {
    let [max_send_wr, max_recv_wr, max_send_sge, max_recv_sge, max_inline] = sizes;
    QpConfig {
        pd: PdId(0),
        transport: Transport::Rc,
        capabilities: Capabilities {
            max_send_wr,
            max_recv_wr,
            max_send_sge,
            max_recv_sge,
            max_inline,
        },
        signal_all: false,
        send_cq: cq.clone(),
        recv_cq: cq.clone(),
        srq: None,
    }
}

/// Takes a QP from RESET to RTS.
pub fn start<T: Token>(qp: &mut Qp<T>, psn: u32, mtu: Mtu) {
    for change in [
        QpAttributes::to(QpState::Init),
        QpAttributes { path_mtu: Some(mtu), ..QpAttributes::to(QpState::Rtr) },
        QpAttributes { sq_psn: Some(psn), ..QpAttributes::to(QpState::Rts) },
    ] {
        qp.modify(&change).expect("the mock accepts every change");
    }
}

/// Fills a ring, so that a byte which the driver leaves alone can be told from a zero.
pub fn poison(ring: &Words) {
    (0..ring.all().len()).for_each(|at| ring.store(at, [u64::from_ne_bytes([POISON; 8])]));
}

/// A copy of a ring.
pub fn bytes(ring: &Words) -> Vec<u8> {
    let mut copy = vec![0; ring.bytes().len()];
    bnxt_re_os::Span::from(&mut copy[..]).copy_from(ring.bytes());
    copy
}

/// The bytes that pairs of hex digits stand for. Spaces are ignored.
pub fn unhex(text: &str) -> Vec<u8> {
    hex::decode(text.replace(' ', "")).expect("the text is hex")
}

/// A token that lists the requests which it stands for.
#[derive(Debug, Default, PartialEq)]
pub struct Ids(pub Vec<u64>);

impl Token for Ids {
    fn absorb(&mut self, later: Self) {
        self.0.extend(later.0);
    }

    fn release(&mut self) -> Self {
        std::mem::take(self)
    }
}
