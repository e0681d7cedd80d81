//! `--ranks` on this machine's own NICs, which the preloaded library would hide.

use super::deadline::Deadline;
use super::scratch::Scratch;
use super::{Options, ranks, supervise};
use anyhow::{Context, Result, bail};
use bnxt_re::{Device, Fabric};
use bnxt_re_diag::Run;
use std::path::Path;
use std::process::{Command, ExitStatus};

/// Whether `BNXT_RE_NIC` names a device of the kernel's. Inside another run it cannot, since sysfs
/// shows the emulated ones there.
pub fn are_named() -> Result<bool> {
    let is_real = |nic: &String| {
        let name = nic.split_once(':').map_or(&**nic, |(name, _port)| name);
        Path::new("/sys/class/infiniband").join(name).exists()
    };
    Ok(std::env::var_os(Run::VARIABLE).is_none() && Device::nics_from_env()?.iter().any(is_real))
}

/// Runs `size` ranks with nothing preloaded. They use a fabric only to exchange their addresses.
pub fn run(options: &Options, size: u16) -> Result<ExitStatus> {
    let Options { hosts, stats, pcap, check, trace, faults, machine, command, .. } = options;
    let of_the_emulator = [
        ("--hosts", hosts.is_some()),
        ("--stats or --require-rdma", stats.is_given()),
        ("--pcap", pcap.is_some()),
        ("--check", check.variable().is_some()),
        ("--trace", trace.is_given()),
        ("a fault rule", !faults.prepare()?.is_empty()),
        ("--address or --devices", machine.has_nic_options()),
        ("--driver stock or --profile thor2", machine.has_chip_options()),
    ];
    if let Some((what, _)) = of_the_emulator.iter().find(|(_, is_given)| *is_given) {
        bail!("{what} needs the emulator, and BNXT_RE_NIC names a real device");
    }
    let signals = supervise::Signals::hold()?;
    let scratch = Scratch::new(&Fabric::home()?).context("cannot make a folder for this run")?;
    let fabric = if options.private { Fabric::at(scratch.fabric())? } else { machine.fabric()? };
    let program = |_rank| {
        let mut program = Command::new(&command[0]);
        program.args(&command[1..]).env(Fabric::VARIABLE, fabric.path());
        Ok(program)
    };
    ranks::run(&signals, &fabric, size.into(), &Deadline::after(options.timeout, &|_| ()), program)
}
