//! `bnxt-re run` and `bnxt-re env`: preload the emulated device into unmodified programs.

mod check;
mod descendants;
mod disconnect;
mod explain;
mod fault_options;
mod library;
mod openshmem;
mod preloadable;
mod ranks;
mod scratch;
mod supervise;
mod trace;
mod watchdog;

use crate::arguments::{self, profile};
use crate::text::warning;
use anyhow::{Context, Result};
use bnxt_re::{Counters, Device, Fabric, Identity, Pcap, Profile};
use bnxt_re_backend::device_name;
use bnxt_re_diag::{Diagnostics, is_port_down};
use bnxt_re_emulator::transport::roce::{Addresses, Interface, UdpHost};
use bnxt_re_emulator::{Outputs, sum_counters};
use clap::{Args, ValueEnum};
use scratch::Scratch;
use std::collections::BTreeMap;
use std::ffi::OsString;
use std::fs::File;
use std::io::Write;
use std::net::IpAddr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitStatus};
pub use supervise::exit_like;

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Driver {
    /// This project's driver
    Native,
    /// Broadcom's provider from the installed rdma-core, unmodified
    Stock,
}

/// The devices that the program will see.
#[derive(Args)]
pub struct Machine {
    /// Join this fabric, by name or by path, and not the user's default one
    #[arg(long, value_name = "NAME")]
    fabric: Option<String>,
    /// Speak RoCEv2 to other hosts from this IPv4 or IPv6 address. Repeat it for one NIC each
    #[arg(long, value_name = "IP", value_parser = Interface::parse, value_delimiter = ',')]
    address: Vec<IpAddr>,
    /// How many NICs there are [env: BNXT_RE_DEVICES] [default: 1, or one for each address]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u8).range(1..=32))]
    devices: Option<u8>,
    /// The chip: thor or thor2
    #[arg(long, env = Device::PROFILE_VARIABLE, default_value = "thor", value_parser = profile)]
    profile: Profile,
    /// What writes the WQEs and reads the CQEs
    #[arg(long, env = "BNXT_RE_DRIVER", default_value = "native")]
    driver: Driver,
}

#[derive(Args)]
pub struct Options {
    /// Give this program and its children a fabric of their own
    #[arg(long, conflicts_with = "fabric")]
    private: bool,
    /// When the program ends, write the counters of all its processes to this file, as JSON
    #[arg(long, value_name = "FILE")]
    stats: Option<PathBuf>,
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

/// A sanitizer's options variable, with one option prepended. The user's options take precedence.
fn sanitizer_options(variable: &'static str, ours: &str) -> (&'static str, OsString) {
    let mut options = OsString::from(format!("{ours}:"));
    options.push(std::env::var_os(variable).unwrap_or_default());
    (variable, options)
}

impl Machine {
    fn fabric(&self) -> Result<Fabric> {
        arguments::fabric(self.fabric.as_deref())
    }

    fn addresses(&self) -> Result<Addresses> {
        Ok(match self.address[..] {
            [] => Addresses::from_env()?,
            _ => Addresses::new(self.address.clone())?,
        })
    }

    fn devices(&self) -> Result<u8> {
        let asked = match self.devices {
            // Several `--address` options override the variable, as `--devices` does.
            None if self.address.len() < 2 => Addresses::devices_from_env()?,
            given => given.map(usize::from),
        };
        Ok(self.addresses()?.device_count(asked)? as u8)
    }

    fn variables(&self, fabric: &Fabric) -> Result<Vec<(&'static str, OsString)>> {
        let driver = if self.driver == Driver::Stock { "stock" } else { "native" };
        let mut variables = vec![
            ("LD_PRELOAD", library::preload_list(&library::unpack()?)),
            (Fabric::VARIABLE, fabric.path().into()),
            (Device::PROFILE_VARIABLE, self.profile.name().into()),
            (Addresses::DEVICES_VARIABLE, self.devices()?.to_string().into()),
            ("BNXT_RE_DRIVER", driver.into()),
            // AddressSanitizer would refuse to start after a preloaded library.
            sanitizer_options("ASAN_OPTIONS", "verify_asan_link_order=0"),
            // ThreadSanitizer would kill a `fork` child that opens a device, which starts a thread.
            sanitizer_options("TSAN_OPTIONS", "die_after_fork=0"),
        ];
        variables.extend(openshmem::defaults());
        let addresses = self.addresses()?;
        if !addresses.all().is_empty() {
            // Check here, since most programs would report only that the device did not open.
            addresses.all().iter().try_for_each(|&address| UdpHost::check(fabric, address))?;
            variables.push((Addresses::VARIABLE, addresses.to_string().into()));
        }
        Ok(variables)
    }
}

/// Prints the settings as commands for a shell.
pub fn print_environment(machine: &Machine, out: &mut impl Write) -> Result<()> {
    for (name, value) in machine.variables(&machine.fabric()?)? {
        let quoted = shlex::bytes::try_quote(value.as_bytes())?;
        out.write_all(&[b"export ", name.as_bytes(), b"=", &quoted, b"\n"].concat())?;
    }
    Ok(())
}

fn write_stats(mut file: File, counters: &Path, devices: u8) -> Result<()> {
    let (mut total, mut each) = (Counters::default(), BTreeMap::new());
    for name in (0..devices.into()).map(device_name) {
        let sum = sum_counters(&counters.join(&name))?;
        total += sum;
        each.insert(name, sum);
    }
    Ok(writeln!(file, "{:#}", serde_json::json!({ "total": total, "devices": each }))?)
}

/// Runs the program to its end.
pub fn run(options: &Options) -> Result<ExitStatus> {
    let Options { private, stats, pcap, ranks, explain, check, trace, faults, machine, command } =
        options;
    let faults = faults.prepare()?;
    let create = |path: &PathBuf| {
        File::create(path).with_context(|| format!("cannot write {}", path.display()))
    };
    let stats = stats.as_ref().map(create).transpose()?;
    let signals = supervise::Signals::hold()?;
    let scratch = Scratch::new(&Fabric::home()?).context("cannot make a folder for this run")?;
    let counters = scratch.path().join("counters");
    let reports = scratch.path().join("reports");
    let fabric = match private {
        true => Fabric::at(scratch.fabric())?,
        false => machine.fabric()?,
    };
    let variables = machine.variables(&fabric)?;
    let is_down_by_rule = {
        let (faults, fabric) = (faults.clone(), fabric.clone());
        let outputs = Outputs { counters: Some(counters.clone()), ..Outputs::default() };
        move |device| is_port_down(&faults, &outputs, &fabric, Identity::here(device))
    };
    let _disconnector = (!machine.addresses()?.all().is_empty())
        .then(|| disconnect::DisconnectorProcess::start(&fabric, is_down_by_rule))
        .transpose()?;
    let trace = trace.begin(scratch.path())?;
    let pcap = pcap.as_ref().map(Pcap::create).transpose()?;
    let program = || {
        let mut program = Command::new(&command[0]);
        program.args(&command[1..]).envs(variables.clone()).env(Outputs::REPORTS, &reports);
        explain.apply(&mut program);
        check.apply(&mut program);
        program.envs(trace.iter().map(|trace| (Diagnostics::TRACE, trace.recording())));
        program.envs(pcap.iter().map(|pcap| (Outputs::PCAP, pcap.path())));
        program.envs((!faults.is_empty()).then(|| (Diagnostics::FAULTS, faults.to_string())));
        // In a nested run, the counters go to the outer run unless this one has `--stats`.
        if stats.is_some() || std::env::var_os(Outputs::COUNTERS).is_none() {
            program.env(Outputs::COUNTERS, &counters);
        }
        program
    };
    let name = Path::new(&command[0]);
    // The program runs all the same, since its children may load the library.
    if let Some(obstacle) = preloadable::obstacle(name) {
        warning!("{} cannot see the device: {obstacle}", name.display());
    }
    let status = match *ranks {
        None => signals.supervise(program())?,
        Some(size) => ranks::run(&signals, &fabric, size.into(), program)?,
    };
    let traced = trace.map_or(Ok(()), trace::finish);
    let counted = stats.map_or(Ok(()), |file| write_stats(file, &counters, machine.devices()?));
    fault_options::report(&faults, &reports);
    let status = check.report(&reports, status)?;
    if !status.success() || signals.was_interrupted() {
        explain.report(&reports);
    }
    traced.and(counted.context("cannot write the counters"))?;
    Ok(status)
}
