//! Where a NIC sends its explanations, counters and captured packets.

use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};

/// A NIC's outputs. By default it has none.
#[derive(Clone, Debug, Default)]
pub struct Outputs {
    /// Whether explanations go to standard error as they arise.
    pub explain: bool,
    /// The capture to add packets to. With one, every request travels as packets.
    pub pcap: Option<PathBuf>,
    /// The folder in which to leave explanations and findings for a launcher.
    pub reports: Option<PathBuf>,
    /// The folder in which to keep counters for a launcher, under the device's name.
    pub counters: Option<PathBuf>,
}

impl Outputs {
    /// The variable behind [`Self::explain`].
    pub const EXPLAIN: &str = "BNXT_RE_EXPLAIN";
    /// The variable behind [`Self::pcap`].
    pub const PCAP: &str = "BNXT_RE_PCAP";
    /// The variable that names a capture to which the NICs of every other host write too.
    pub const CLUSTER_PCAP: &str = "BNXT_RE_CLUSTER_PCAP";
    /// The variable behind [`Self::reports`].
    pub const REPORTS: &str = "BNXT_RE_REPORTS";
    /// The variable behind [`Self::counters`].
    pub const COUNTERS: &str = "BNXT_RE_COUNTERS";

    /// The outputs that the environment asks for.
    pub fn from_env() -> Self {
        Self {
            explain: env_switch(Self::EXPLAIN),
            pcap: env_path(Self::PCAP),
            reports: env_path(Self::REPORTS),
            counters: env_path(Self::COUNTERS),
        }
    }
}

/// The path in an environment variable, unless that is unset or empty.
pub fn env_path(name: &str) -> Option<PathBuf> {
    std::env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from)
}

/// Whether an environment variable is set to anything but a word that the command takes for "off".
pub fn env_switch(name: &str) -> bool {
    let off = ["", "0", "n", "no", "f", "false", "off"];
    std::env::var_os(name).is_some_and(|value| !off.iter().any(|it| value.eq_ignore_ascii_case(it)))
}

/// The files that NICs have left in a launcher's folder, which is made only with the first.
pub fn files_in(folder: &Path) -> io::Result<Vec<PathBuf>> {
    match std::fs::read_dir(folder) {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(Vec::new()),
        entries => entries?.map(|entry| Ok(entry?.path())).collect(),
    }
}
