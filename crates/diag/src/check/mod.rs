//! The checker behind `--check`: finds bugs that this device tolerates, or that a card usually does.
//!
//! The checker keeps a shadow copy of the NIC's queues and objects, built only from [`Hooks`] calls.

mod capabilities;
mod completion_queue;
mod connection;
mod context;
mod finding;
mod objects;
mod receive_queue;
mod regions;
mod report;
mod rings;
mod send_queue;
mod stack;
mod state;

pub use capabilities::{Capability, check_port};
pub use finding::{Finding, Mistake, Severity};
pub use report::{Report, read_reports};

use bnxt_re_backend::{CqId, QpNum, QpSpec, QpState, SrqId};
use bnxt_re_emulator::Nic;
use bnxt_re_emulator::hooks::{
    Claim, Hooks, Object, PostedReceive, PostedSend, QpView, Receiver, Region,
};
use bnxt_re_emulator::transport::shm::Fragment;
use bnxt_re_hw::{Cqe, Depths, Doorbell, ReceiveGeometry};
use bnxt_re_os::{AtExit, CallStack, ForkGeneration, QueueRegisters};
use bnxt_re_os::{after_destructors, lock_at_exit, page_size};
use report::Findings;
use state::State;
use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

/// Checks a program's use of one NIC.
pub struct Checker {
    state: Mutex<State>,
    /// The pages that Linux would pin for each region and queue. Overlapping regions each count.
    pinned_pages: bnxt_re_os::sync::Mutex<BTreeMap<Object, u64>>,
    fork_generation: ForkGeneration,
}

impl Checker {
    pub(crate) fn start(nic: &Nic) -> Arc<Self> {
        let state = Mutex::new(State::new(Findings::new(nic.identity(), nic.outputs())));
        let fork_generation = ForkGeneration::current();
        let checker = Arc::new(Self { state, pinned_pages: Default::default(), fork_generation });
        after_destructors(Arc::<Self>::downgrade(&checker));
        checker
    }

    /// The NIC's checker, if checking is on and this process opened the NIC.
    pub fn of(nic: &Nic) -> Option<&Self> {
        nic.hooks().ok()?
    }

    /// The findings so far.
    pub fn findings(&self) -> Vec<Finding> {
        self.state().context.findings.all().to_vec()
    }

    /// Registers a counter of an object's unacknowledged events. `count` is called only while the
    /// object exists.
    pub fn count_events(&self, object: Object, count: impl Fn() -> u32 + Send + 'static) {
        self.state().context.objects.add_event_counter(object, Box::new(count));
    }

    /// Reports that destroying an object is blocked on unacknowledged events.
    pub fn report_stuck(&self, object: Object) {
        self.state().context.report_blocked_destroy(object);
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
        self.state().post_send(qp, posted);
    }

    fn receive(&self, queue: Receiver, posted: &PostedReceive<'_>) {
        self.state().post_receive(queue, posted);
    }

    fn arriving(&self, qp: &QpView<'_>, fragment: &Fragment) {
        let mut state = self.state();
        connection::check(qp, fragment, &mut state.context.findings);
        if qp.is_open() {
            state.before_incoming_data();
        }
    }

    fn indirect_access(&self, qp: QpNum, claim: Claim, region: &Region) {
        self.state().context.check_remote_access(qp, claim, region);
    }

    fn storing_response(&self) {
        self.state().before_incoming_data();
    }

    fn completion(&self, cq: CqId, cqe: Cqe) {
        self.state().completion(cq, cqe);
    }

    fn qp_created(&self, qp: &QpView<'_>, spec: &QpSpec) {
        self.created(Object::Qp(qp.number));
        self.state().add_qp(qp.number, spec);
        self.pin_qp(qp.number, spec);
    }

    fn qp_changed(&self, qp: &QpView<'_>) {
        if qp.state == QpState::Reset {
            self.state().reset_qp(qp.number);
        }
        self.check_qkey(qp);
    }

    fn cq_created(&self, cq: CqId, entries: u32, registers: &Arc<QueueRegisters>) {
        self.created(Object::Cq(cq));
        self.state().add_cq(cq, entries, registers);
        self.pin_cq(cq, entries);
    }

    fn cq_resized(&self, cq: CqId, entries: u32) {
        self.state().resize_cq(cq, entries);
        self.pin_cq(cq, entries);
    }

    fn srq_created(&self, srq: SrqId, entries: u32) {
        self.created(Object::Srq(srq));
        self.state().add_srq(srq, entries);
        let geometry = ReceiveGeometry::shared(Depths::Exact, entries - 1);
        self.pin(Object::Srq(srq), &[8 * geometry.words()]);
    }

    fn registered(&self, region: &Region) {
        self.created(Object::Region(region.key));
        self.state().context.regions.add(region);
        let memory = region.memory.span();
        self.pin(Object::Region(region.key), &[memory.address() % page_size() + memory.len()]);
    }

    fn created(&self, object: Object) {
        // Unwinding is slow, so it happens outside the lock.
        let created_at = CallStack::capture();
        self.state().context.objects.add(object, created_at);
    }

    fn destroyed(&self, object: Object) {
        self.state().remove(object);
        self.unpin(object);
    }

    fn closed(&self) {
        self.state().finish("the device was closed");
    }
}
