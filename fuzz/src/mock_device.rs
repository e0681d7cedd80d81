//! A device that accepts every call, and writes whatever CQEs it is told to.

use crate::rings::Completions;
use bnxt_re::Profile;
use bnxt_re::hw::{Cqe, CqeControl, CqeType};
use bnxt_re::internals::control::*;
use bnxt_re::internals::memory::{DoorbellRegister, Words};
use std::sync::{Arc, Mutex, MutexGuard};

#[derive(Default)]
pub struct State {
    /// By CQ number.
    pub cqs: Vec<Completions>,
    /// By QP number, the handle and the state. Those of destroyed QPs stay.
    pub qps: Vec<(u64, QpState)>,
    /// What the next poll hears.
    pub progress: Option<Progress>,
}

pub struct MockDevice {
    profile: Profile,
    state: Mutex<State>,
}

impl MockDevice {
    pub fn new(profile: Profile) -> Self {
        Self { profile, state: Mutex::default() }
    }

    pub fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap()
    }
}

impl Control for MockDevice {
    fn profile(&self) -> Profile {
        self.profile
    }

    fn create_cq(&self, spec: CqSpec) -> Result<CqId> {
        let cqs = &mut self.state().cqs;
        cqs.push(Completions::new(spec));
        Ok(CqId(cqs.len() as u32 - 1))
    }

    fn resize_cq(&self, cq: CqId, ring: Words) -> Result<()> {
        let old = &mut self.state().cqs[cq.0 as usize];
        old.write(Cqe { body: [0; 3], control: CqeControl::new().with_kind(CqeType::CUT_OFF) });
        *old = Completions::new(CqSpec { ring, ..old.spec.clone() });
        Ok(())
    }

    fn check_cq(&self, _: CqId) -> Result<()> {
        Err(Error::Invalid("the CQ has stopped".into()))
    }

    fn create_qp(&self, spec: QpSpec) -> Result<QpNum> {
        let qps = &mut self.state().qps;
        qps.push((spec.handle, QpState::Reset));
        Ok(QpNum(qps.len() as u32 - 1))
    }

    fn modify_qp(&self, qp: QpNum, change: &QpAttributes) -> Result<()> {
        let (_, state) = &mut self.state().qps[qp.0 as usize];
        *state = change.state.unwrap_or(*state);
        Ok(())
    }

    fn query_qp(&self, qp: QpNum) -> Result<QpAttributes> {
        Ok(QpAttributes::to(self.state().qps[qp.0 as usize].1))
    }

    fn progress(&self, _: CqId) -> Progress {
        self.state().progress.take().unwrap_or(Progress::Idle)
    }

    fn doorbell(&self, _: &DoorbellRegister) {}

    fn cause(&self, _: QpNum, _: Side) -> Option<Arc<Cause>> {
        None
    }

    fn attach_channel(&self, _: CqId, _: Arc<EventQueue<CqId>>) -> Result<()> {
        Ok(())
    }

    fn create_srq(&self, _: SrqSpec) -> Result<SrqId> {
        Ok(SrqId(0))
    }

    fn set_srq_limit(&self, _: SrqId, _: u32) -> Result<()> {
        Ok(())
    }

    fn srq_limit(&self, _: SrqId) -> Result<u32> {
        Ok(0)
    }

    fn destroy_cq(&self, _: CqId) -> Result<()> {
        Ok(())
    }

    fn destroy_srq(&self, _: SrqId) -> Result<()> {
        Ok(())
    }

    fn destroy_qp(&self, _: QpNum) -> Result<()> {
        Ok(())
    }
}
