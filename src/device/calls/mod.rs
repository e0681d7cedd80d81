//! The control calls, and what every one of them passes.

pub mod objects;
mod queues;
mod resources;

use super::Nic;
use crate::control::{Attempt, Call, Result, Subject};

impl Nic {
    /// Makes a control call.
    pub(in crate::device) fn control<R>(
        &self,
        call: Call,
        act: impl FnOnce() -> Result<R>,
    ) -> Result<R> {
        self.control_on(call, None, act)
    }

    /// Makes a control call on a queue, which the explanation of a refusal will name.
    pub(in crate::device) fn control_on<R>(
        &self,
        call: Call,
        subject: Option<Subject>,
        act: impl FnOnce() -> Result<R>,
    ) -> Result<R> {
        // A destructor cannot fail, and drivers make queries of their own.
        let admitted =
            if call.is_teardown() || call.is_query() { Ok(()) } else { self.admit(call) };
        let attempt = Attempt { subject, ..Attempt::of(call.name()) };
        admitted.and_then(|()| act()).map_err(|error| attempt.refused(error, self))
    }

    /// Applies the fault rules to a call. A verbs library does this for the program's queries
    /// and teardowns, and the device for the rest.
    pub fn admit(&self, call: Call) -> Result<()> {
        // In a `fork` child each call keeps its own answer, and queries of the device still work.
        if self.common.injector.is_used() && self.check_owner().is_ok() {
            self.common.injector.on_call(call, &self.common)
        } else {
            Ok(())
        }
    }
}
