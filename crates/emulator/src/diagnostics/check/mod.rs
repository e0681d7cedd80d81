//! The checker: finds mistakes that this device, or a card on a good day, would let pass.
//!
//! It keeps a picture of its own of what is outstanding, from what an [`Observer`] is told.

mod completions;
mod findings;
mod ledger;
mod pairing;
mod privileges;
mod receives;
mod regions;
mod report;
mod rings;
mod sends;
mod stack;
mod stale;
mod state;

pub use findings::{Finding, Mistake, Severity};
pub use privileges::{Capability, Privileges, check_port};
pub use report::{Report, read_reports};

use super::observer::{Object, Observer, PostedReceive, PostedSend, Receiver};
use crate::Nic;
use crate::keys::{Claim, Region};
use crate::qp::Qp;
use crate::transport::shm::Fragment;
use bnxt_re_backend::{CqId, Identity, QpNum, QpSpec, Result, SrqId};
use bnxt_re_hw::{Cqe, Doorbell};
use bnxt_re_os::{AtExit, ForkGeneration, QueueRegisters, after_destructors, lock_at_exit};
use findings::Findings;
use report::Outlet;
use sends::Inspector;
use stack::Stack;
use state::State;
use std::path::Path;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

pub struct Checker {
    state: Mutex<State>,
    fork_generation: ForkGeneration,
}

impl Checker {
    /// Its findings go to a file in `reports`, or else to standard error.
    pub fn start(identity: Identity, reports: Option<&Path>) -> Arc<Self> {
        let state = State::new(Findings::new(Outlet::new(identity, reports)));
        let checker =
            Arc::new(Self { state: Mutex::new(state), fork_generation: ForkGeneration::current() });
        after_destructors(Arc::<Self>::downgrade(&checker));
        checker
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl AtExit for Checker {
    fn at_exit(&self) {
        if !self.fork_generation.is_inherited()
            && let Some(mut state) = lock_at_exit(&self.state)
        {
            state.finish("the process exited");
        }
    }
}

impl Observer for Checker {
    fn doorbell(&self, doorbell: Doorbell) {
        self.state().doorbell(doorbell);
    }

    fn send(&self, qp: &Qp, posted: &PostedSend<'_>) {
        self.state().send(qp, posted);
    }

    fn receive(&self, queue: Receiver, posted: &PostedReceive<'_>) {
        self.state().receive(queue, posted);
    }

    fn arriving(&self, qp: &Qp, fragment: &Fragment) {
        let mut state = self.state();
        pairing::check(qp, fragment, &mut state.findings);
        if qp.check_open(qp.transport).is_ok() {
            state.before_news();
        }
    }

    fn indirect_access(&self, qp: QpNum, claim: Claim, region: &Region) {
        let State { regions, ledger, findings, .. } = &mut *self.state();
        Inspector { regions, ledger, findings }.check_remote(qp, claim, region);
    }

    fn landing(&self) {
        self.state().before_news();
    }

    fn completion(&self, cq: CqId, cqe: Cqe) {
        self.state().completion(cq, cqe);
    }

    fn qp_created(&self, qp: &Qp, spec: &QpSpec) {
        self.created(Object::Qp(qp.number));
        self.state().add_qp(qp.number, spec);
    }

    fn qp_changed(&self, qp: &Qp) {
        self.state().change_qp(qp.number, qp.state);
    }

    fn cq_created(&self, cq: CqId, entries: u32, registers: &Arc<QueueRegisters>) {
        self.created(Object::Cq(cq));
        self.state().add_cq(cq, entries, registers);
    }

    fn cq_resized(&self, cq: CqId, entries: u32) {
        self.state().resize_cq(cq, entries);
    }

    fn srq_created(&self, srq: SrqId, entries: u32) {
        self.created(Object::Srq(srq));
        self.state().add_srq(srq, entries);
    }

    fn registered(&self, region: &Region) {
        self.created(Object::Region(region.key));
        self.state().regions.add(region);
    }

    fn created(&self, object: Object) {
        let made = Stack::capture();
        self.state().ledger.add(object, made);
    }

    fn destroyed(&self, object: Object) {
        self.state().remove(object);
    }
}

impl Nic {
    fn checker(&self) -> Option<&Checker> {
        self.common.checker.as_deref().filter(|_| !self.fork_generation.is_inherited())
    }

    /// What the checker has found so far: nothing, if it is off.
    pub fn findings(&self) -> Result<Vec<Finding>> {
        self.check_owner()?;
        Ok(self.checker().map_or_else(Vec::new, |checker| checker.state().findings.all()))
    }

    /// Gives the checker a way to count an object's events that have been taken and not
    /// acknowledged. It is used only while the object exists.
    pub fn count_events(&self, object: Object, count: impl Fn() -> u32 + Send + 'static) {
        if let Some(checker) = self.checker() {
            checker.state().ledger.count_events(object, Box::new(count));
        }
    }

    /// Tells the checker that the destruction of an object is stuck on its events.
    pub fn report_stuck(&self, object: Object) {
        if let Some(checker) = self.checker() {
            let State { ledger, findings, .. } = &mut *checker.state();
            ledger.report_stuck(object, findings);
        }
    }

    /// Tells the checker that the program has closed the device, so what is left has leaked.
    pub fn report_closed(&self) {
        if let Some(checker) = self.checker() {
            checker.state().finish("the device was closed");
        }
    }
}
