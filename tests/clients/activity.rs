//! What the threads of a process group are doing, by `/proc`.

use std::fs;
use std::path::{Path, PathBuf};

#[derive(Clone, Copy, Default)]
pub struct Activity {
    /// Whether any is running, or waiting for a core or a disk.
    pub is_busy: bool,
    /// Their processor time, in hundredths of a second.
    pub ticks: u64,
}

/// Processes and threads may start or exit during the scan.
fn entries(folder: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path())
}

impl Activity {
    pub fn of_group(group: u32) -> Self {
        let threads =
            entries(Path::new("/proc")).flat_map(|process| entries(&process.join("task")));
        let mut all = Self::default();
        for stat in threads.flat_map(|thread| fs::read_to_string(thread.join("stat"))) {
            let fields: Vec<_> = stat.rsplit(") ").next().unwrap().split(' ').collect();
            if fields[2] == group.to_string() {
                all.is_busy |= matches!(fields[0], "R" | "D");
                all.ticks += fields[11..13].iter().flat_map(|it| it.parse::<u64>()).sum::<u64>();
            }
        }
        all
    }
}
