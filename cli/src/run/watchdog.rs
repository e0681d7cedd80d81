//! Ends a job whose launcher has been killed with SIGKILL.
//!
//! `PR_SET_PDEATHSIG` kills the launcher's own children. But a rank's program is often the child of
//! a script, and would keep waiting for its peers.

use super::descendants::started_with;
use super::helper::{Helper, await_end};
use anyhow::{Context, Result};
use bnxt_re::comm::FabricExchange;
use nix::sys::signal::{Signal, kill};
use std::time::Duration;

/// Starts a process that kills what is left of a job, unless it is ended before the launcher dies.
pub fn start(job: &str) -> Result<Helper> {
    let helper = Helper::start(c"rdma-watchdog", |launcher| {
        if await_end(launcher) {
            kill_job(&format!("{}={job}", FabricExchange::JOB_VARIABLE));
        }
    });
    helper.context("cannot start a process to watch over the ranks")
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
