//! The folder for one run's counters and private fabric.

use std::fs::{self, DirEntry, File};
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::time::Duration;
use tempfile::TempDir;

const FABRIC: &str = "fabric";
const PREFIX: &str = ".run-";
/// A folder that is younger may be about to be locked.
const SETTLED: Duration = Duration::from_secs(60);

/// It is removed when dropped. If the launcher is killed outright, or a daemon is still on the
/// private fabric, a later run removes it.
pub struct Scratch {
    folder: TempDir,
    _lock: File,
}

pub fn is_older(entry: &DirEntry, than: Duration) -> bool {
    let modified = entry.metadata().and_then(|metadata| metadata.modified());
    modified.is_ok_and(|time| time.elapsed().is_ok_and(|age| age > than))
}

fn is_locked(folder: &Path) -> bool {
    File::open(folder).is_ok_and(|folder| folder.try_lock().is_err())
}

impl Scratch {
    pub fn new(home: &Path) -> io::Result<Self> {
        for entry in fs::read_dir(home)?.flatten() {
            if entry.file_name().as_bytes().starts_with(PREFIX.as_bytes())
                && is_older(&entry, SETTLED)
                && !is_locked(&entry.path())
                && !is_locked(&entry.path().join(FABRIC))
            {
                let _ = fs::remove_dir_all(entry.path());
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
