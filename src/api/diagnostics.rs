//! The calls that the `diag` feature adds: the checker, the tracer and fault injection.

use super::{Device, DeviceBuilder};
use bnxt_re_backend::Result;
use bnxt_re_diag::{Checker, Diagnostics, Faults, Finding, Injector, Trace};
use std::path::PathBuf;

const CHECKER: &str = "the checker";
const FAULTS: &str = "fault injection";

/// The diagnostics that a builder's calls have chosen.
#[derive(Clone, Debug, Default)]
pub(super) struct DiagnosticOptions {
    check: bool,
    faults: Option<Faults>,
    trace: Option<PathBuf>,
}

impl DiagnosticOptions {
    /// The name of one that has been chosen, if any has.
    pub fn first_chosen(&self) -> Option<&'static str> {
        let faults = self.faults.as_ref().and(Some(FAULTS));
        self.check.then_some(CHECKER).or(faults).or(self.trace.as_ref().and(Some("tracing")))
    }

    /// Takes from the environment whatever has not been chosen.
    pub fn or_from_env(self) -> Result<Diagnostics> {
        let from_env = Diagnostics::from_env()?;
        Ok(Diagnostics {
            check: self.check || from_env.check,
            faults: self.faults.unwrap_or(from_env.faults),
            trace: self.trace.or(from_env.trace),
        })
    }
}

impl DeviceBuilder {
    /// Injects these faults from the start.
    pub fn faults(mut self, faults: Faults) -> Self {
        self.diagnostics.faults = Some(faults);
        self
    }

    /// Turns on the checker, which looks for bugs that pass by luck. See [`Device::findings`].
    pub fn check(mut self) -> Self {
        self.diagnostics.check = true;
        self
    }

    /// Records the device's WQEs, doorbells and CQEs in this trace.
    pub fn trace(mut self, trace: &Trace) -> Self {
        self.diagnostics.trace = Some(trace.recording().into());
        self
    }
}

impl Device {
    /// The mistakes that [`DeviceBuilder::check`] has found so far. With that off, there are none.
    pub fn findings(&self) -> Result<Vec<Finding>> {
        Ok(self.nic(CHECKER)?.hooks()?.map(Checker::findings).unwrap_or_default())
    }

    /// Adds fault rules for this open device alone. From then on its requests take a slower path.
    pub fn inject(&self, faults: &Faults) -> Result<()> {
        Injector::of(self.nic(FAULTS)?)?.inject(faults)
    }

    /// Forgets its own fault rules and its chaos, and ends their conditions. A fatal error stays, and
    /// so do the rules that a launcher or `bnxt-re fault` has given the whole NIC.
    pub fn clear_faults(&self) -> Result<()> {
        Injector::of(self.nic(FAULTS)?).map(Injector::clear)
    }

    /// How often each of its fault rules has fired.
    pub fn faults_fired(&self) -> Result<Vec<u64>> {
        Injector::of(self.nic(FAULTS)?).map(Injector::fired)
    }
}
