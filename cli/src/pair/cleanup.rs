//! Removes the child process and the fabric, however a run ends.
//!
//! The main thread may be spinning on a process that has died, so a second thread handles signals.

use crate::text::warning;
use anyhow::{Context, Result, ensure};
use bnxt_re::Fabric;
use nix::sys::signal::{SigSet, Signal};
use std::path::PathBuf;
use std::process::{Child, Command, ExitStatus};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Duration;

const WATCHED: [Signal; 4] = [Signal::SIGINT, Signal::SIGTERM, Signal::SIGHUP, Signal::SIGCHLD];

struct Leftovers {
    child: Option<Child>,
    fabric: Option<PathBuf>,
    watched: bool,
}

fn leftovers() -> MutexGuard<'static, Leftovers> {
    static LEFTOVERS: Mutex<Leftovers> =
        Mutex::new(Leftovers { child: None, fabric: None, watched: false });
    LEFTOVERS.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Leftovers {
    /// Errors are ignored, since the other process may have cleaned up first.
    fn clear(&mut self) {
        if let Some(mut child) = self.child.take() {
            let _ = child.kill();
            let _ = child.wait();
        }
        if let Some(fabric) = self.fabric.take() {
            let _ = std::fs::remove_dir_all(fabric);
        }
    }

    /// The child's status once it has exited. A failure is an error.
    fn check_child(&mut self) -> Result<Option<ExitStatus>> {
        let status = self.child.as_mut().map(Child::try_wait).transpose()?.flatten();
        if let Some(status) = status {
            ensure!(status.success(), "the other process failed ({status})");
        }
        Ok(status)
    }
}

/// Cleans up on drop, on a fatal signal, or when the child fails.
pub struct Cleanup(());

impl Cleanup {
    /// Call this before any other thread starts, so that none of them takes a signal.
    pub fn begin() -> Result<Self> {
        if !std::mem::replace(&mut leftovers().watched, true) {
            let signals = SigSet::from_iter(WATCHED);
            signals.thread_block()?;
            std::thread::Builder::new().spawn(move || watch(signals))?;
        }
        Ok(Self(()))
    }

    /// Makes or joins a fabric that is to be removed.
    pub fn own_fabric(&self, open: impl FnOnce() -> Result<Fabric>) -> Result<Fabric> {
        let mut leftovers = leftovers();
        let fabric = open()?;
        leftovers.fabric = Some(fabric.path().to_owned());
        Ok(fabric)
    }

    pub fn spawn(&self, command: &mut Command) -> Result<()> {
        let mut leftovers = leftovers();
        leftovers.child = Some(command.spawn().context("cannot start the second process")?);
        Ok(())
    }

    /// Polls for the child's exit, so that the signal thread can take the lock meanwhile.
    pub fn wait(&self) -> Result<()> {
        while leftovers().check_child()?.is_none() {
            std::thread::sleep(Duration::from_millis(1));
        }
        Ok(())
    }
}

impl Drop for Cleanup {
    fn drop(&mut self) {
        leftovers().clear();
    }
}

fn watch(signals: SigSet) {
    while let Ok(signal) = signals.wait() {
        // The lock is held until the exit, so the main thread cannot start anything new.
        let mut leftovers = leftovers();
        if signal != Signal::SIGCHLD {
            leftovers.clear();
            // A shell stops its script only if the command dies of the signal.
            let _ = crate::process::raise_blocked(signal);
            std::process::exit(128 + signal as i32);
        }
        if let Err(error) = leftovers.check_child() {
            leftovers.clear();
            warning!("{error:#}");
            std::process::exit(1);
        }
    }
}
