//! Diagnostics for the emulated NIC: the checker, the tracer, fault rules, and inquiries from other
//! processes.
//!
//! Each implements the emulator's [`Hooks`], so it serves every driver alike. [`Diagnostics::open`]
//! opens a NIC with them attached.

mod check;
mod faults;
mod inquiry;
mod trace;

pub use check::{
    Capability, Checker, Finding, Mistake, Report, Severity, check_port, read_reports,
};
pub use faults::{FaultError, Faults, Injector, fired_rules, is_port_down};
pub use inquiry::{Answer, Inquirer, Inquiry, Reply, inquire};
pub use trace::{Trace, TraceOptions, TraceSummary};

use bnxt_re_backend::{Error, Result};
use bnxt_re_emulator::hooks::Hooks;
use bnxt_re_emulator::outputs::{env_path, env_switch};
use bnxt_re_emulator::{Nic, NicConfig, RunningNic};
use std::path::PathBuf;
use std::sync::Arc;

/// Which diagnostics are on. By default none is.
#[derive(Clone, Debug, Default)]
pub struct Diagnostics {
    /// Whether to look for bugs that pass by luck.
    pub check: bool,
    /// The recording of the [`Trace`] to join.
    pub trace: Option<PathBuf>,
    /// The faults to inject, and the seed for chaos.
    pub faults: Faults,
}

impl Diagnostics {
    /// The variable behind [`Self::check`].
    pub const CHECK: &str = "BNXT_RE_CHECK";
    /// The variable behind [`Self::trace`].
    pub const TRACE: &str = "BNXT_RE_TRACE";
    /// The variable behind [`Self::faults`].
    pub const FAULTS: &str = "BNXT_RE_FAULTS";

    /// The diagnostics that the environment asks for.
    pub fn from_env() -> Result<Self> {
        let faults = std::env::var_os(Self::FAULTS).unwrap_or_default().to_string_lossy().parse();
        Ok(Self {
            check: env_switch(Self::CHECK),
            trace: env_path(Self::TRACE),
            faults: faults.map_err(|error| Error::Invalid(format!("{}: {error}", Self::FAULTS)))?,
        })
    }

    /// Whether any is on.
    pub fn is_any_on(&self) -> bool {
        self.check || self.trace.is_some() || !self.faults.is_empty()
    }

    /// Opens and starts a NIC that has these diagnostics. Whichever are on, it answers inquiries and
    /// can be given fault rules later.
    pub fn open(&self, config: NicConfig) -> Result<RunningNic> {
        let nic = Nic::new(config)?;
        let injector = Arc::new(Injector::new(&nic, &self.faults));
        let mut hooks: Vec<Arc<dyn Hooks>> =
            vec![injector.clone(), Arc::new(inquiry::InquiryServer(Arc::downgrade(&nic)))];
        if self.check {
            let checker = Checker::start(nic.identity(), nic.outputs().reports.as_deref());
            hooks.extend([checker.clone() as _, Arc::new(check::Privileges::new(checker)) as _]);
        }
        if let Some(path) = &self.trace {
            hooks.push(Arc::new(trace::Recorder::open(path, nic.identity(), nic.fabric())?));
        }
        nic.attach(hooks)?;
        injector.inject(&self.faults)?;
        RunningNic::start(nic)
    }
}
