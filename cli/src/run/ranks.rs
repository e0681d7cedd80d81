//! `--ranks`: one program several times, as a job that fails as a whole.

use super::deadline::Deadline;
use super::descendants::Descendants;
use super::supervise::{Signals, reap, stop_with};
use super::watchdog;
use crate::cluster::Cluster;
use crate::text::warning;
use anyhow::Result;
use bnxt_re::Fabric;
use bnxt_re::comm::FabricExchange;
use nix::poll::PollTimeout;
use nix::sys::signal::Signal;
use nix::unistd::Pid;
use std::collections::BTreeMap;
use std::os::unix::process::ExitStatusExt;
use std::process::{Command, ExitStatus, Stdio};

struct Job<'a> {
    signals: &'a Signals,
    fabric: &'a Fabric,
    name: String,
    /// The ranks that are not yet reaped.
    running: BTreeMap<Pid, usize>,
}

/// Runs `size` ranks until all have succeeded or one has failed. They meet on `fabric`.
pub fn run(
    signals: &Signals,
    fabric: &Fabric,
    size: usize,
    deadline: &Deadline<'_>,
    program: impl Fn(usize) -> Result<Command>,
) -> Result<ExitStatus> {
    let name = format!("{:016x}", fastrand::u64(..));
    // The watchdog starts first, so as not to count among the job's descendants.
    let _watchdog = watchdog::start(&name)?;
    let descendants = Descendants::watch()?;
    let mut job = Job { signals, fabric, name, running: BTreeMap::new() };
    let mut start_and_wait = || {
        for rank in 0..size {
            if let Err(status) = job.start(program(rank)?, rank, size) {
                return Ok(status);
            }
        }
        job.wait(deadline, &descendants)
    };
    let outcome = start_and_wait();
    if !outcome.as_ref().is_ok_and(ExitStatus::success) {
        job.end(&descendants)?;
    }
    outcome
}

impl Job<'_> {
    fn start(&mut self, mut program: Command, rank: usize, size: usize) -> Result<(), ExitStatus> {
        program.env(FabricExchange::JOB_VARIABLE, &self.name);
        program.env(FabricExchange::RANK_VARIABLE, rank.to_string());
        program.env(FabricExchange::SIZE_VARIABLE, size.to_string());
        match Cluster::of(self.fabric) {
            Some(_) => program.env(FabricExchange::FABRIC_VARIABLE, self.fabric.path()),
            None => program.env_remove(FabricExchange::FABRIC_VARIABLE),
        };
        // The ranks belong to this job, and not to that of an `mpirun` around it.
        program.env_remove("PMIX_NAMESPACE").env_remove("PMIX_RANK");
        if rank > 0 {
            program.stdin(Stdio::null());
        }
        self.running.insert(self.signals.start(program)?, rank);
        Ok(())
    }

    /// Passes signals on for a while, and returns the ranks that have ended.
    fn relay(&mut self, timeout: PollTimeout) -> Result<Vec<(usize, ExitStatus)>> {
        self.signals.relay(&Vec::from_iter(self.running.keys().copied()), timeout)?;
        Ok(reap().filter_map(|(id, status)| Some((self.running.remove(&id)?, status))).collect())
    }

    fn wait(&mut self, deadline: &Deadline<'_>, descendants: &Descendants) -> Result<ExitStatus> {
        let mut notices = Vec::new();
        while let Some((&first, _)) = self.running.first_key_value() {
            stop_with(first)?;
            let Some(timeout) = deadline.remaining() else {
                return Ok(deadline.expire(descendants));
            };
            let ended = self.relay(timeout)?;
            // Of several that end at once, one that was killed is the likely cause.
            let failed = ended.iter().filter(|(_, status)| !status.success());
            if let Some(&(rank, status)) = failed.min_by_key(|(_, status)| status.code().is_some())
            {
                let others = if self.running.is_empty() { "" } else { "; ending the other ranks" };
                warning!("rank {rank} {}{others}", describe_exit(status));
                return Ok(status);
            }
            for (rank, _) in ended {
                notices.push(self.fabric.report_exit(&self.name, rank)?);
            }
        }
        Ok(ExitStatus::default())
    }

    fn end(&mut self, descendants: &Descendants) -> Result<()> {
        descendants.end(|timeout| self.relay(timeout).map(drop))?;
        Ok(self.fabric.forget_job(&self.name)?)
    }
}

fn describe_exit(status: ExitStatus) -> String {
    match status.signal().map(|number| (number, Signal::try_from(number))) {
        Some((_, Ok(signal))) => format!("was killed by {signal}"),
        Some((number, Err(_))) => format!("was killed by signal {number}"),
        None => format!("exited with status {}", status.code().unwrap_or(1)),
    }
}
