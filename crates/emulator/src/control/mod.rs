//! The control calls, and what every one of them passes.

mod attach;
mod backend;
mod counters;
mod doorbells;
mod inventory;
mod nic;
mod objects;
mod registration;
mod resolution;
mod snapshot;
mod users;

pub use counters::sum_counters;
pub use inventory::{CqResource, QpResource, RegionResource, Resources};
pub use nic::{Nic, NicConfig, RunningNic};
pub use snapshot::Snapshot;
pub use users::Used;

use crate::qp::Qp;
use bnxt_re_backend::{Attempt, Call, OsContext, Result, Subject};
use bnxt_re_os::check_address_space;

impl Nic {
    /// Makes a control call.
    pub(crate) fn control<R>(&self, call: Call, act: impl FnOnce() -> Result<R>) -> Result<R> {
        self.control_on(call, None, act)
    }

    /// Makes a control call on a queue, which the explanation of a refusal will name.
    pub(crate) fn control_on<R>(
        &self,
        call: Call,
        subject: Option<Subject>,
        act: impl FnOnce() -> Result<R>,
    ) -> Result<R> {
        // A destructor cannot fail, and drivers make queries of their own.
        let admitted =
            if call.is_teardown() || call.is_query() { Ok(()) } else { self.admit(call) };
        let attempt = Attempt { subject, ..Attempt::of(call.name()) };
        let outcome = admitted.and_then(|()| self.check_address_space(call)).and_then(|()| act());
        // A change to a QP may be a teardown too, so `modify_qp` decides for itself.
        if outcome.is_ok() && !(call.is_teardown() || call.is_query() || call == Call::ModifyQp) {
            self.common.journal.note_success(attempt);
        }
        outcome.map_err(|error| attempt.refused(error, self))
    }

    /// Under a cap on memory, refuses a new object unless every table could still double, since one
    /// that cannot would abort the process.
    fn check_address_space(&self, call: Call) -> Result<()> {
        const PER_QUEUE: usize = 2 * size_of::<Qp>() + 1024;
        const PER_OTHER: usize = 256;
        let growth = || {
            let Ok(objects) = self.objects() else { return 0 };
            let queues = objects.qps.len() + objects.cqs.count() + objects.srqs.count();
            let handles = self.common.address_handles.lock().len();
            let others = objects.pds.count() + handles + self.common.keys().count();
            queues * PER_QUEUE + others * PER_OTHER
        };
        match call.takes_memory() {
            true => check_address_space(growth)
                .in_order_to("make an object within the process's memory cap"),
            false => Ok(()),
        }
    }

    /// Applies the fault rules to a call. A verbs library does this for the program's queries
    /// and teardowns, and the device for the rest.
    pub fn admit(&self, call: Call) -> Result<()> {
        // In a `fork` child each call keeps its own answer, and queries of the device still work.
        let fault =
            self.check_owner().ok().and_then(|()| self.common.fault(|it| it.call_fault(call)));
        fault.map_or(Ok(()), Err)
    }
}
