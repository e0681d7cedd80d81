//! What `/proc` says of a process: `"self"`, its number, or that and `/task/THREAD`.

use std::fmt::Display;
use std::fs;
use std::path::PathBuf;

/// A number from its `status`. Sizes are in KiB.
pub fn status(process: impl Display, field: &str) -> u64 {
    let text = fs::read_to_string(format!("/proc/{process}/status")).unwrap();
    let rest = text.lines().find_map(|line| line.strip_prefix(field)?.strip_prefix(':')).unwrap();
    rest.split_whitespace().next().unwrap().parse().unwrap()
}

fn entries(folder: String) -> impl Iterator<Item = PathBuf> {
    fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path())
}

/// What each of its descriptors is open on.
pub fn descriptors(process: impl Display) -> Vec<String> {
    let targets = entries(format!("/proc/{process}/fd")).flat_map(fs::read_link);
    targets.map(|target| target.display().to_string()).collect()
}

/// Its threads, as [`status`] takes them.
pub fn threads(process: impl Display) -> Vec<String> {
    let name = |task: PathBuf| task.strip_prefix("/proc").unwrap().display().to_string();
    entries(format!("/proc/{process}/task")).map(name).collect()
}

/// Whether this process may make cross-memory writes to it. If not, every WRITE must use the
/// shared-memory ring.
pub fn may_reach(process: impl Display) -> bool {
    let flags = fs::read_to_string("/proc/cpuinfo").unwrap();
    let is_wanted = bnxt_re_emulator::outputs::env_switch("BNXT_RE_CROSS_MEMORY");
    is_wanted && flags.contains(" fsrm") && fs::File::open(format!("/proc/{process}/mem")).is_ok()
}
