//! The control calls, with the validation of their arguments.

mod attach;
mod backend;
mod counters;
mod doorbells;
mod netdev;
mod nic;
mod objects;
mod registration;
mod resolution;
mod resources;
mod snapshot;
mod users;

pub use counters::sum_counters;
pub use nic::{Nic, NicConfig, RunningNic};
pub use resources::{CqResource, QpResource, RegionResource, Resources};
pub use snapshot::Snapshot;

use crate::qp::Qp;
use bnxt_re_backend::{Attempt, Call, OsContext, Result, Subject};
use bnxt_re_os::check_address_space;

impl Nic {
    /// Runs a control call, with fault injection, the memory check and the logging of a refusal.
    pub(crate) fn control<R>(&self, call: Call, act: impl FnOnce() -> Result<R>) -> Result<R> {
        self.control_on(call, None, act)
    }

    /// As [`Self::control`], with the queue for the log to name.
    pub(crate) fn control_on<R>(
        &self,
        call: Call,
        subject: Option<Subject>,
        act: impl FnOnce() -> Result<R>,
    ) -> Result<R> {
        // No fault is injected into these: a destructor cannot fail, and the driver itself queries.
        let admitted =
            if call.is_teardown() || call.is_query() { Ok(()) } else { self.admit(call) };
        let attempt = Attempt { subject, ..Attempt::of(call.name()) };
        let outcome = admitted.and_then(|()| self.check_address_space(call)).and_then(|()| act());
        // A move to RESET or ERR is a teardown too, so `modify_qp` notes its own successes.
        if outcome.is_ok() && !(call.is_teardown() || call.is_query() || call == Call::ModifyQp) {
            self.common.journal.note_success(attempt);
        }
        outcome.map_err(|error| attempt.refused(error, self))
    }

    /// Under a memory limit, refuses a new object unless every table could still double, since a
    /// failed allocation would abort the process.
    fn check_address_space(&self, call: Call) -> Result<()> {
        const PER_QUEUE: usize = 2 * size_of::<Qp>() + 1024;
        const PER_OTHER: usize = 256;
        if !call.takes_memory() {
            return Ok(());
        }
        let growth = || {
            let Ok(objects) = self.objects() else { return 0 };
            let queues = objects.qps.len() + objects.cqs.count() + objects.srqs.count();
            let handles = self.common.address_handles.lock().len();
            let others = objects.pds.count() + handles + self.common.keys().count();
            queues * PER_QUEUE + others * PER_OTHER
        };
        check_address_space(growth).in_order_to("make an object within the process's memory cap")
    }

    /// Applies the fault rules to a call. A verbs library does this for the program's queries
    /// and teardowns, and the device for the rest.
    pub fn admit(&self, call: Call) -> Result<()> {
        // A `fork` child gets no injected faults, so that its device queries still work.
        let fault =
            self.check_owner().ok().and_then(|()| self.common.fault(|it| it.call_fault(call)));
        fault.map_or(Ok(()), Err)
    }
}
