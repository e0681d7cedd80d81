//! Diagnostics for the emulated NIC: a checker, a tracer, fault injection and admin requests.
//!
//! Each diagnostic implements the emulator's [`Hooks`] trait. [`Diagnostics::open`] creates a
//! [`Nic`], passes the hooks to [`Nic::attach`], and starts the NIC. The emulator then calls the
//! hooks as it handles doorbells, WQEs, incoming requests, CQEs and control calls. The emulator does
//! not depend on this crate, and the diagnostics work the same under every driver.
//!
//! | Module | Attached | What its hooks do |
//! | --- | --- | --- |
//! | `check` | With `--check` | Shadow the queues and objects, and report a [`Finding`] for each bug |
//! | `trace` | With `--trace` | Append records to a shared file, which [`Trace`] converts at the end |
//! | `faults` | Always; idle until given [`Faults`] | Tell the emulator what to fail, delay or drop |
//! | `admin` | Always | Serve an [`AdminClient`] in another process |
//!
//! Most hooks run under the NIC's locks, so they must not call the NIC. A hook only observes or
//! returns a decision: the emulator alone changes a QP.

mod admin;
mod check;
mod faults;
mod trace;

pub use admin::{AdminClient, AdminOutcome, AdminRequest, AdminResponse};
pub use check::{
    Capability, Checker, Finding, Mistake, Report, Severity, check_port, read_reports,
};
pub use faults::parse_duration;
pub use faults::{
    ClusterAction, ClusterRule, FaultError, Faults, HostFabric, Injector, LiveFaults,
    RemovalObserver, Run, SharedRules, fired_rules, is_port_down, removed_devices,
};
pub use trace::{Trace, TraceOptions, TraceSummary};

use bnxt_re_backend::{Error, Result};
use bnxt_re_emulator::hooks::Hooks;
use bnxt_re_emulator::outputs::{env_path, env_switch};
use bnxt_re_emulator::{Nic, NicConfig, RunningNic};
use std::path::PathBuf;
use std::sync::Arc;

/// The diagnostics to attach to a NIC. All are off by default.
#[derive(Clone, Debug, Default)]
pub struct Diagnostics {
    /// Whether to run the [`Checker`].
    pub check: bool,
    /// The file to record in, from [`Trace::recording`].
    pub trace: Option<PathBuf>,
    /// The faults to inject, and the seed for chaos.
    pub faults: Faults,
}

impl Diagnostics {
    /// The environment variable for [`Self::check`].
    pub const CHECK: &str = "BNXT_RE_CHECK";
    /// The environment variable for [`Self::trace`].
    pub const TRACE: &str = "BNXT_RE_TRACE";
    /// The environment variable for [`Self::faults`].
    pub const FAULTS: &str = "BNXT_RE_FAULTS";

    /// Reads the settings from the environment.
    pub fn from_env() -> Result<Self> {
        let faults = std::env::var_os(Self::FAULTS).unwrap_or_default().to_string_lossy().parse();
        Ok(Self {
            check: env_switch(Self::CHECK),
            trace: env_path(Self::TRACE),
            faults: faults.map_err(|error| Error::Invalid(format!("{}: {error}", Self::FAULTS)))?,
        })
    }

    /// Whether any diagnostic is on.
    pub fn is_any_on(&self) -> bool {
        self.check || self.trace.is_some() || !self.faults.is_empty()
    }

    /// Creates and starts a NIC with these diagnostics. The NIC always serves admin requests, and
    /// accepts fault rules later.
    pub fn open(&self, config: NicConfig) -> Result<RunningNic> {
        let nic = Nic::new(config)?;
        let injector = Arc::new(Injector::new(&nic, &self.faults));
        let mut hooks: Vec<Arc<dyn Hooks>> =
            vec![injector.clone(), Arc::new(admin::AdminServer(Arc::downgrade(&nic)))];
        if self.check {
            hooks.push(Checker::start(&nic));
        }
        if let Some(path) = &self.trace {
            hooks.push(Arc::new(trace::Recorder::open(path, &nic)?));
        }
        nic.attach(hooks)?;
        injector.start(&nic)?;
        RunningNic::start(nic)
    }
}
