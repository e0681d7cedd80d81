//! `bnxt-re run` and `bnxt-re env`: preload the emulated device into unmodified programs.

mod check;
mod deadline;
mod descendants;
mod disconnect;
mod explain;
mod fault_options;
pub mod helper;
mod library;
mod machine;
mod openshmem;
mod preloadable;
mod ranks;
mod real_nics;
mod scratch;
mod site;
mod stats;
mod supervise;
mod trace;
mod watchdog;

use crate::text::warning;
use crate::top;
use anyhow::{Context, Result};
use bnxt_re::{Fabric, Pcap};
use bnxt_re_backend::MAX_HOSTS;
use bnxt_re_diag::Diagnostics;
use bnxt_re_emulator::Outputs;
use clap::Args;
use deadline::Deadline;
use descendants::Descendants;
pub use disconnect::DisconnectorProcess;
pub use machine::{Machine, print_environment};
use nix::unistd::Pid;
use scratch::Scratch;
use site::{Needs, Site};
pub use stats::print_stats;
use std::cell::Cell;
use std::ffi::OsString;
use std::os::unix::process::ExitStatusExt;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitStatus};
use std::time::Duration;
pub use supervise::{exec, exit_like};

#[derive(Args)]
pub struct Options {
    /// Give this program and its children a fabric of their own
    #[arg(long, conflicts_with = "fabric")]
    private: bool,
    /// Make a cluster of N hosts, each with its own network and NICs, and run the program on host0
    #[arg(long, value_name = "N", conflicts_with_all = ["fabric", "address"])]
    #[arg(value_parser = clap::value_parser!(u8).range(1..=MAX_HOSTS as i64))]
    hosts: Option<u8>,
    /// After this time, such as 90s, say who waits for whom, end the program and exit with 124
    #[arg(long, value_name = "TIME", value_parser = deadline::parse_limit)]
    timeout: Option<Duration>,
    #[command(flatten)]
    stats: stats::Options,
    /// Write every packet to this file, for Wireshark; local requests then travel as packets too
    #[arg(long, value_name = "FILE")]
    pcap: Option<PathBuf>,
    /// Start the program N times, as the ranks of one job, and end them all if one fails
    #[arg(long, value_name = "N")]
    #[arg(value_parser = clap::value_parser!(u16).range(1..=Fabric::MAX_RANKS as i64))]
    ranks: Option<u16>,
    #[command(flatten)]
    explain: explain::Explain,
    #[command(flatten)]
    check: check::Check,
    #[command(flatten)]
    trace: trace::Options,
    #[command(flatten)]
    faults: fault_options::Options,
    #[command(flatten)]
    machine: Machine,
    /// The program and its arguments
    #[arg(required = true, trailing_var_arg = true, value_name = "PROGRAM")]
    command: Vec<OsString>,
}

/// Prints which QPs of the run's processes wait, and for what.
fn report_waits(fabric: &Fabric, descendants: &Descendants) -> Result<()> {
    let own = descendants.list()?;
    let waits = top::waits(fabric, |pid| own.contains(&Pid::from_raw(pid as i32)))?;
    waits.iter().for_each(|wait| warning!("{wait}"));
    Ok(())
}

/// Runs the program to its end.
pub fn run(options: &Options) -> Result<ExitStatus> {
    if let Some(size) = options.ranks
        && real_nics::are_named()?
    {
        return real_nics::run(options, size);
    }
    let Options { private, timeout, stats, pcap, ranks, explain, check, trace, .. } = options;
    let Options { faults, machine, command, .. } = options;
    let (hosts, devices) =
        (options.hosts.map(usize::from), machine.devices(options.hosts.is_some())?);
    let faults = faults.prepare()?;
    let signals = supervise::Signals::hold()?;
    let scratch = Scratch::new(&Fabric::home()?).context("cannot make a folder for this run")?;
    let counting = stats.begin(scratch.path(), hosts)?;
    let reports = scratch.path().join("reports");
    let fabric = match *private || hosts.is_some() {
        true => Fabric::at(scratch.fabric())?,
        false => machine.fabric()?,
    };
    let mut variables = machine.shared_variables(devices)?;
    let trace = trace.begin(scratch.path())?;
    let pcap = pcap.as_ref().map(Pcap::create).transpose()?;
    variables.push((Outputs::REPORTS, reports.clone().into()));
    variables.push((Outputs::COUNTERS, counting.folder().into()));
    variables.extend([explain.variable(), check.variable()].into_iter().flatten());
    variables.extend(trace.iter().map(|trace| (Diagnostics::TRACE, trace.recording().into())));
    variables.extend(pcap.iter().map(|pcap| (Outputs::PCAP, pcap.path().into())));
    let pcap = pcap.as_ref().map(Pcap::path);
    let needs = Needs { fabric: &fabric, devices, ranks: *ranks, faults: &faults, pcap, variables };
    let (site, rules) = match hosts {
        None => Site::on_fabric(needs, machine)?,
        Some(hosts) => Site::in_cluster(needs, hosts, scratch.path(), counting.folder())?,
    };
    if let Site::Cluster { running, .. } = &site {
        signals.fail_on_hang_up(running.controller_socket())?;
    }
    let program = |rank| {
        let mut program = Command::new(&command[0]);
        site.place(program.args(&command[1..]), rank).map(|()| program)
    };
    let name = Path::new(&command[0]);
    // The program runs all the same, since its children may load the library.
    if let Some(obstacle) = preloadable::obstacle(name) {
        warning!("{} cannot see the device: {obstacle}", name.display());
    }
    // What the program's end causes would hide why it hung, so a timeout is explained before it.
    let is_explained = Cell::new(false);
    let diagnose = |descendants: &Descendants| {
        if let Err(error) = report_waits(&fabric, descendants) {
            warning!("cannot tell who waits for whom: {error:#}");
        }
        explain.report(&reports);
        is_explained.set(true);
    };
    let deadline = Deadline::after(*timeout, &diagnose);
    let outcome = match *ranks {
        None => program(0).and_then(|program| signals.supervise(program, &deadline)),
        Some(size) => ranks::run(&signals, &fabric, size.into(), &deadline, program),
    };
    let length = rules.began.elapsed();
    // The loss of the cluster is the cause of whatever became of the program.
    let status = match site.end() {
        Ok(()) => outcome?,
        Err(error) => {
            warning!("{error:#}");
            ExitStatus::from_raw(1 << 8)
        }
    };
    let traced = trace.map_or(Ok(()), trace::finish);
    rules.report(length, &reports);
    let status = check.report(&reports, status)?;
    let counted = counting.finish(devices, status);
    let has_failed = !counted.as_ref().unwrap_or(&status).success();
    if (has_failed || signals.was_interrupted()) && !is_explained.get() {
        explain.report(&reports);
    }
    traced.and(counted)
}
