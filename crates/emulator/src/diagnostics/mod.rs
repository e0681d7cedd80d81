//! The debugging aids, and which of them a NIC is opened with.

pub mod check;
pub mod explain;
pub mod faults;
pub mod inquiry;
pub mod observer;
pub mod resources;
pub mod snapshot;
pub mod tally;
pub mod trace;

use bnxt_re_backend::{Error, Result};
use bnxt_re_os::valgrind;
use faults::Faults;
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};

/// Which aids are on. By default none is.
#[derive(Clone, Debug, Default)]
pub struct Diagnostics {
    /// Whether explanations go to standard error as they arise.
    pub explain: bool,
    /// Whether to look for bugs that pass by luck.
    pub check: bool,
    /// The recording of the [`trace::Trace`] to join.
    pub trace: Option<PathBuf>,
    /// The capture to add packets to. With one, every request travels as packets.
    pub pcap: Option<PathBuf>,
    /// The faults to inject, and the seed for chaos.
    pub faults: Faults,
    /// The folder in which to leave reports for a launcher.
    pub reports: Option<PathBuf>,
    /// The folder in which to keep counters for a launcher, under the device's name.
    pub counters: Option<PathBuf>,
}

impl Diagnostics {
    /// The variable behind [`Self::explain`].
    pub const EXPLAIN: &str = "BNXT_RE_EXPLAIN";
    /// The variable behind [`Self::check`].
    pub const CHECK: &str = "BNXT_RE_CHECK";
    /// The variable behind [`Self::trace`].
    pub const TRACE: &str = "BNXT_RE_TRACE";
    /// The variable behind [`Self::pcap`].
    pub const PCAP: &str = "BNXT_RE_PCAP";
    /// The variable behind [`Self::faults`].
    pub const FAULTS: &str = "BNXT_RE_FAULTS";
    /// The variable behind [`Self::reports`].
    pub const REPORTS: &str = "BNXT_RE_REPORTS";
    /// The variable behind [`Self::counters`].
    pub const COUNTERS: &str = "BNXT_RE_COUNTERS";

    /// The aids that the environment asks for.
    pub fn from_env() -> Result<Self> {
        let value = |name| std::env::var_os(name).filter(|value| !value.is_empty());
        let text = |name| value(name).map(|value| value.to_string_lossy().into_owned());
        let is_on = |name| text(name).is_some_and(|text| !means_off(&text));
        let faults = text(Self::FAULTS).unwrap_or_default().parse();
        Ok(Self {
            explain: is_on(Self::EXPLAIN),
            check: is_on(Self::CHECK),
            pcap: value(Self::PCAP).map(PathBuf::from),
            trace: value(Self::TRACE).map(PathBuf::from),
            faults: faults.map_err(|error| Error::Invalid(format!("{}: {error}", Self::FAULTS)))?,
            reports: value(Self::REPORTS).map(PathBuf::from),
            counters: value(Self::COUNTERS).map(PathBuf::from),
        })
    }

    /// Whether every request must take the long way through the device, where they all look.
    /// valgrind needs that too: it would not see a peer write this process's memory directly.
    pub fn watch(&self) -> bool {
        self.check || self.trace.is_some() || !self.faults.is_empty() || valgrind::is_running()
    }
}

/// The words that the command takes for "off" too.
fn means_off(text: &str) -> bool {
    ["0", "n", "no", "f", "false", "off"].iter().any(|word| word.eq_ignore_ascii_case(text))
}

/// The files that NICs have left in a launcher's folder, which is made only with the first.
fn files_in(folder: &Path) -> io::Result<Vec<PathBuf>> {
    match std::fs::read_dir(folder) {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(Vec::new()),
        entries => entries?.map(|entry| Ok(entry?.path())).collect(),
    }
}
