//! The folder for one run's counters and private fabric.

use std::fs::{self, DirEntry, File};
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::time::Duration;
use tempfile::TempDir;

const FABRIC: &str = "fabric";
const PREFIX: &str = ".run-";
/// A younger folder may belong to a launcher that has not locked it yet.
const MIN_STALE_AGE: Duration = Duration::from_secs(60);

/// A run's directory, which is removed on drop. If the launcher is killed with SIGKILL, or a daemon
/// is still on the private fabric, a later run removes the directory.
pub struct Scratch {
    folder: TempDir,
    _lock: File,
}

/// The entries of a folder whose names have this prefix, and that have not changed for `age`.
pub fn stale_entries(
    folder: &Path,
    prefix: &str,
    age: Duration,
) -> io::Result<impl Iterator<Item = PathBuf>> {
    let is_stale = move |entry: &DirEntry| {
        let idle = || entry.metadata().ok()?.modified().ok()?.elapsed().ok();
        entry.file_name().as_bytes().starts_with(prefix.as_bytes()) && idle() > Some(age)
    };
    Ok(fs::read_dir(folder)?.flatten().filter(is_stale).map(|entry| entry.path()))
}

fn is_locked(folder: &Path) -> bool {
    File::open(folder).is_ok_and(|folder| folder.try_lock().is_err())
}

impl Scratch {
    pub fn new(home: &Path) -> io::Result<Self> {
        for old in stale_entries(home, PREFIX, MIN_STALE_AGE)? {
            if !is_locked(&old) && !is_locked(&old.join(FABRIC)) {
                let _ = fs::remove_dir_all(old);
            }
        }
        let folder = TempDir::with_prefix_in(PREFIX, home)?;
        let lock = File::open(&folder)?;
        lock.lock()?;
        Ok(Self { folder, _lock: lock })
    }

    pub fn path(&self) -> &Path {
        self.folder.path()
    }

    /// The folder for a private fabric. The processes that use one hold a shared lock on it.
    pub fn fabric(&self) -> PathBuf {
        self.path().join(FABRIC)
    }
}

impl Drop for Scratch {
    fn drop(&mut self) {
        self.folder.disable_cleanup(is_locked(&self.fabric()));
    }
}
