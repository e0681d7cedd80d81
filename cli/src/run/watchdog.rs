//! Ends a job whose launcher has been killed with SIGKILL.
//!
//! `PR_SET_PDEATHSIG` kills the launcher's own children. But a rank's program is often the child of
//! a script, and would keep waiting for its peers.

use super::descendants::started_with;
use super::supervise::fork_off;
use anyhow::{Context, Result};
use bnxt_re::comm::FabricExchange;
use nix::sys::signal::{Signal, kill};
use nix::sys::wait::waitpid;
use nix::unistd::Pid;
use std::io::{PipeWriter, Read, Write};
use std::time::Duration;

/// A process that kills what is left of a job, unless this is dropped before the launcher ends.
pub struct Watchdog {
    id: Pid,
    cancel: PipeWriter,
}

impl Watchdog {
    pub fn start(job: &str) -> Result<Self> {
        let (mut launcher, cancel) = std::io::pipe()?;
        let mut cancel = Some(cancel);
        let watch = || {
            cancel = None;
            if matches!(launcher.read(&mut [0]), Ok(0)) {
                kill_job(&format!("{}={job}", FabricExchange::JOB_VARIABLE));
            }
        };
        let id = fork_off(watch).context("cannot start a process to watch over the ranks")?;
        Ok(Self { id, cancel: cancel.expect("only the copy closes it") })
    }
}

impl Drop for Watchdog {
    fn drop(&mut self) {
        if self.cancel.write_all(&[0]).is_ok() {
            let _ = waitpid(self.id, None);
        }
    }
}

/// Repeats until two scans in a row find nothing, since a process in `exec` shows no environment.
fn kill_job(setting: &str) {
    let mut empty_scans = 0;
    while empty_scans < 2 {
        let found = started_with(setting).unwrap_or_default().into_iter();
        let killed = found.filter(|&process| kill(process, Signal::SIGKILL).is_ok()).count();
        empty_scans = if killed == 0 { empty_scans + 1 } else { 0 };
        std::thread::sleep(Duration::from_millis(50));
    }
}
