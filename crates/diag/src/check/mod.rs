//! The checker: finds mistakes that this device, or a card on a good day, would let pass.
//!
//! It keeps a picture of its own of what is outstanding, from what an [`Hooks`] is told.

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

use bnxt_re_backend::{CqId, Identity, QpNum, QpSpec, SrqId};
use bnxt_re_emulator::Nic;
use bnxt_re_emulator::hooks::QpView;
use bnxt_re_emulator::hooks::{Claim, Region};
use bnxt_re_emulator::hooks::{Hooks, Object, PostedReceive, PostedSend, Receiver};
use bnxt_re_emulator::transport::shm::Fragment;
use bnxt_re_hw::{Cqe, Doorbell};
use bnxt_re_os::{AtExit, ForkGeneration, QueueRegisters, after_destructors, lock_at_exit};
use findings::Findings;
use report::Outlet;
use sends::Inspector;
use stack::Stack;
use state::State;
use std::path::Path;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

/// Finds the mistakes of one NIC's program.
pub struct Checker {
    state: Mutex<State>,
    fork_generation: ForkGeneration,
}

impl Checker {
    /// Its findings go to a file in `reports`, or else to standard error.
    pub(crate) fn start(identity: Identity, reports: Option<&Path>) -> Arc<Self> {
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

impl Hooks for Checker {
    fn doorbell(&self, doorbell: Doorbell) {
        self.state().doorbell(doorbell);
    }

    fn send(&self, qp: &QpView<'_>, posted: &PostedSend<'_>) {
        self.state().send(qp, posted);
    }

    fn receive(&self, queue: Receiver, posted: &PostedReceive<'_>) {
        self.state().receive(queue, posted);
    }

    fn arriving(&self, qp: &QpView<'_>, fragment: &Fragment) {
        let mut state = self.state();
        pairing::check(qp, fragment, &mut state.findings);
        if qp.is_open() {
            state.before_news();
        }
    }

    fn indirect_access(&self, qp: QpNum, claim: Claim, region: &Region) {
        let State { regions, ledger, findings, .. } = &mut *self.state();
        Inspector { regions, ledger, findings }.check_remote(qp, claim, region);
    }

    fn storing_response(&self) {
        self.state().before_news();
    }

    fn completion(&self, cq: CqId, cqe: Cqe) {
        self.state().completion(cq, cqe);
    }

    fn qp_created(&self, qp: &QpView<'_>, spec: &QpSpec) {
        self.created(Object::Qp(qp.number));
        self.state().add_qp(qp.number, spec);
    }

    fn qp_changed(&self, qp: &QpView<'_>) {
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

    fn closed(&self) {
        self.state().finish("the device was closed");
    }
}

impl Checker {
    /// A NIC's checker, if it has one and this is the process that opened it.
    pub fn of(nic: &Nic) -> Option<&Self> {
        nic.hooks().ok()?
    }

    /// What it has found so far.
    pub fn findings(&self) -> Vec<Finding> {
        self.state().findings.all()
    }

    /// Gives it a way to count an object's events that have been taken and not acknowledged. That is
    /// used only while the object exists.
    pub fn count_events(&self, object: Object, count: impl Fn() -> u32 + Send + 'static) {
        self.state().ledger.count_events(object, Box::new(count));
    }

    /// Reports that the destruction of an object is stuck on its events.
    pub fn report_stuck(&self, object: Object) {
        let State { ledger, findings, .. } = &mut *self.state();
        ledger.report_stuck(object, findings);
    }
}
