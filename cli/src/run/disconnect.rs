//! Tells other hosts when a process dies with rdma_cm connections to them.
//!
//! A process of its own does this, so that it still happens when the launcher is killed with SIGKILL
//! and takes the program with it.

use super::helper::{Helper, await_answer, await_end};
use anyhow::{Context, Result, ensure};
use bnxt_re::{Fabric, Faults, Identity};
use bnxt_re_cm::Disconnector;
use bnxt_re_diag::is_port_down;
use bnxt_re_emulator::transport::roce::Capture;
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use std::io::{BufRead, BufReader, Write};
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::time::Duration;

/// How long the programs of a killed launcher may take to die.
const GRACE: Duration = Duration::from_secs(1);

/// A helper that runs a [`Disconnector`]. Dropping this waits until it has told every peer.
pub struct DisconnectorProcess(Helper);

impl DisconnectorProcess {
    /// Starts it for a fabric whose processes are in the caller's network namespace.
    pub fn start(fabric: &Fabric, pcap: Option<&Path>) -> Result<Self> {
        const ACTION: &str = "cannot start a process to disconnect killed programs";
        let helper = Helper::start(c"rdma-disconnect", |owner| serve(fabric, pcap, owner));
        let helper = helper.context(ACTION)?;
        await_answer(helper.socket()).context(ACTION)?;
        let mut error = String::new();
        // Nothing after the line may be consumed.
        BufReader::with_capacity(1, helper.socket()).read_line(&mut error).context(ACTION)?;
        ensure!(error == "\n", "{ACTION}: {}", error.trim_end());
        Ok(Self(helper))
    }

    /// Lets go of one that has been killed on purpose, with no warning.
    pub fn discard(mut self) {
        _ = self.0.end();
    }
}

/// Sends the launcher a line, which is empty on success, and works until it is ended.
fn serve(fabric: &Fabric, pcap: Option<&Path>, mut launcher: &UnixStream) {
    // Each process that it watches takes two descriptors.
    if let Ok((_, most)) = getrlimit(Resource::RLIMIT_NOFILE) {
        _ = setrlimit(Resource::RLIMIT_NOFILE, most, most);
    }
    // Only the rules that the fabric shares outlive a process.
    let (shared, no_rules) = (fabric.clone(), Faults::default());
    let is_down_by_rule = move |device| is_port_down(&no_rules, &shared, Identity::here(device));
    let mut disconnector = match Disconnector::open(fabric, Box::new(is_down_by_rule)) {
        Ok(disconnector) => disconnector,
        Err(error) => return drop(writeln!(launcher, "{error}")),
    };
    disconnector.capture(pcap.and_then(|path| Capture::join(path).ok()));
    _ = writeln!(launcher);
    disconnector.run_until(launcher.as_fd());
    let was_killed = await_end(launcher);
    disconnector.finish(if was_killed { GRACE } else { Duration::ZERO });
}
