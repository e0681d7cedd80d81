//! What every control call passes.

use super::Nic;
use crate::control::{Call, Result};

impl Nic {
    /// Makes a control call.
    pub(super) fn control<R>(&self, call: Call, act: impl FnOnce() -> Result<R>) -> Result<R> {
        // A destructor cannot fail, and drivers make queries of their own.
        if !call.is_teardown() && !call.is_query() {
            self.admit(call)?;
        }
        act()
    }

    /// Applies the fault rules to a call. A verbs library does this for the program's queries
    /// and teardowns, and the device for the rest.
    pub fn admit(&self, call: Call) -> Result<()> {
        self.check_owner()?;
        self.common.injector.on_call(call, &self.common)
    }
}
