//! The `bnxt-re` command.

mod arguments;
mod bench;
mod cluster;
mod decode;
mod demo;
mod devices;
mod fault;
mod on;
mod pair;
mod process;
mod run;
mod text;
mod top;

use anyhow::Result;
use clap::{Parser, Subcommand};
use pair::{Partner, Role};
use std::io::{self, ErrorKind, Write};
use std::process::ExitCode;

/// RDMA with no card, root or kernel module, on an emulated Broadcom bnxt_re NIC.
#[derive(Parser)]
#[command(name = "bnxt-re", version, after_help = ENVIRONMENT)]
struct Arguments {
    #[command(subcommand)]
    command: Command,
}

const ENVIRONMENT: &str = "Environment:
  BNXT_RE_PROFILE  The chip: thor (the default) or thor2
  BNXT_RE_ADDRESS  The IP addresses from which the NICs speak RoCEv2, with commas between
  BNXT_RE_FABRIC   The fabric on which devices meet, by name or by path
  BNXT_RE_NIC      The real NICs for `devices`, `bench` and Rust programs, with commas between";

#[derive(Subcommand)]
enum Command {
    /// Run a verbs program, unmodified, with the device
    Run(run::Options),
    /// Run a program on a host of the cluster that `run --hosts` made
    On(on::Options),
    /// Print the settings that give the device to a shell, a debugger or an IDE
    Env(run::Machine),
    /// Inject faults into the programs that are running
    Fault(fault::Options),
    /// Do each kind of RDMA between two processes, and show what goes through the rings
    Demo,
    /// Describe the devices that a program would open, emulated or real
    Devices(devices::Options),
    /// Show the processes and queues of a fabric, and who waits for whom
    Top(top::Options),
    /// Print the counters of the enclosing run so far, as JSON
    Stats,
    /// Measure latency and rate between two processes
    Bench(bench::Options),
    /// Show the fields of a WQE, CQE or doorbell, from its bytes in hex
    Decode(decode::Options),
    /// The second process of a demo or a benchmark
    #[command(hide = true)]
    Partner,
    /// Print where the preloaded library keeps its sysfs tree
    #[command(hide = true)]
    SysfsRoot,
}

impl Command {
    /// Why it would be wrong to expect this command to use a real NIC.
    fn emulator_only(&self) -> Option<&'static str> {
        match self {
            Self::Demo => {
                Some("the demo shows the emulator's rings; `bnxt-re bench` uses a real NIC")
            }
            Self::Top(_) => Some("only emulated NICs show their queues; try `rdma resource show`"),
            Self::Fault(_) => Some("faults can be injected only into emulated NICs"),
            _ => None,
        }
    }
}

fn run(command: Command, out: &mut impl Write) -> Result<ExitCode> {
    if let Some(reason) = command.emulator_only() {
        arguments::warn_of_real_nic(reason);
    }
    let done = match command {
        Command::Run(options) => return run::run(&options).map(run::exit_like),
        Command::On(options) => return on::run(&options).map(run::exit_like),
        Command::SysfsRoot => cluster::print_tree_root(out),
        Command::Env(machine) => run::print_environment(&machine, out),
        Command::Decode(options) => decode::run(&options, out),
        Command::Fault(options) => fault::run(&options, out),
        Command::Demo => demo::run(out),
        Command::Devices(options) => devices::run(&options, out),
        Command::Top(options) => top::run(&options, out),
        Command::Stats => run::print_stats(out),
        Command::Bench(options) => bench::run(&options, out),
        Command::Partner => match Partner::join()? {
            (Role::Demo, mut partner) => demo::serve(&mut partner),
            (Role::Bench, mut partner) => bench::serve(&mut partner),
        },
    };
    done.map(|()| ExitCode::SUCCESS)
}

fn main() -> ExitCode {
    let is_closed_pipe = |error: &io::Error| error.kind() == ErrorKind::BrokenPipe;
    match run(Arguments::parse().command, &mut io::stdout()) {
        Err(error) if !error.downcast_ref().is_some_and(is_closed_pipe) => {
            text::warning!("{error:#}");
            ExitCode::FAILURE
        }
        result => result.unwrap_or(ExitCode::SUCCESS),
    }
}
