//! Tells other hosts when a process dies with rdma_cm connections to them.
//!
//! A process of its own does this, so that it still happens when the launcher is killed with SIGKILL
//! and takes the program with it.

use super::supervise::fork_off;
use anyhow::{Context, Result, ensure};
use bnxt_re::{Fabric, Faults, Identity};
use bnxt_re_cm::Disconnector;
use bnxt_re_diag::is_port_down;
use bnxt_re_emulator::transport::roce::Capture;
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use nix::sys::wait::waitpid;
use nix::unistd::Pid;
use std::io::{BufRead, BufReader, Read, Write};
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::time::Duration;

/// How long the programs of a killed launcher may take to die.
const GRACE: Duration = Duration::from_secs(1);

/// A child that runs a [`Disconnector`]. Dropping this waits until it has told every peer.
pub struct DisconnectorProcess {
    id: Pid,
    control: UnixStream,
}

impl DisconnectorProcess {
    /// Starts it for a fabric whose processes are in the caller's network namespace.
    pub fn start(fabric: &Fabric, pcap: Option<&Path>) -> Result<Self> {
        const ACTION: &str = "cannot start a process to disconnect killed programs";
        let (control, launcher) = UnixStream::pair().context(ACTION)?;
        let mut control = Some(control);
        let work = || {
            control = None;
            serve(fabric, pcap, launcher);
        };
        let id = fork_off(work).context(ACTION)?;
        let process = Self { id, control: control.expect("only the copy closes it") };
        let mut error = String::new();
        BufReader::new(&process.control).read_line(&mut error).context(ACTION)?;
        ensure!(error == "\n", "{ACTION}: {}", error.trim_end());
        Ok(process)
    }
}

/// Sends the launcher a line, which is empty on success. A byte or a hang-up then ends the work.
fn serve(fabric: &Fabric, pcap: Option<&Path>, mut launcher: UnixStream) {
    // A SIGKILL for the launcher's process group, or for every `bnxt-re`, must spare this process.
    _ = nix::unistd::setsid();
    _ = nix::sys::prctl::set_name(c"rdma-disconnect");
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
    let was_killed = !matches!(launcher.read(&mut [0]), Ok(1));
    disconnector.finish(if was_killed { GRACE } else { Duration::ZERO });
}

impl Drop for DisconnectorProcess {
    fn drop(&mut self) {
        // It has been killed already if its host has lost power.
        _ = self.control.write_all(&[0]);
        _ = waitpid(self.id, None);
    }
}
