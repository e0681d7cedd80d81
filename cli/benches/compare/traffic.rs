//! Running our own C programs, which have shapes of traffic that perftest cannot make.

use crate::case::{Ours, Program, Rig};
use crate::peers::{self, Running};
use anyhow::{Context, Result};
use bnxt_re::Fabric;
use std::process::Command;

const PROGRAM: &str = concat!(env!("CARGO_TARGET_TMPDIR"), "/traffic");
const ECHO: &str = concat!(env!("CARGO_TARGET_TMPDIR"), "/echo");
const RING: &str = concat!(env!("CARGO_TARGET_TMPDIR"), "/ring");

pub fn compile() -> Result<()> {
    let traffic = "traffic/main.c traffic/twins.c traffic/verbs.c";
    for (program, sources) in [(PROGRAM, traffic), (ECHO, "echo.c"), (RING, "ring.c")] {
        let mut cc = Command::new("cc");
        cc.current_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/benches/compare"));
        cc.args(sources.split(' ')).args(["-O2", "-libverbs", "-lpthread", "-o", program]);
        Running::start(&mut cc)?.output().context("is libibverbs-dev installed?")?;
    }
    Ok(())
}

/// The figure of an echo server and its clients, in C or on tokio.
pub fn echo(ours: &Ours, rig: Rig) -> Result<f64> {
    let (fabric, words) = (Fabric::private()?, Vec::from_iter(ours.operation.split(' ')));
    let mut command = match (ours.program, words[0]) {
        (Program::TokioEcho, _) => Command::new(std::env::current_exe()?),
        (_, "tcp") => Command::new(ECHO),
        _ => peers::on_device(&fabric, ECHO),
    };
    command.args((ours.program == Program::TokioEcho).then_some("--echo"));
    // The programs take a count and not a time, so this guesses at their speed.
    let rate = match words[..] {
        [_, _, _pause] => 3e3,
        ["tcp", "1"] => 5e4,
        _ => 6e5,
    };
    let rounds = (rate * rig.seconds / words[1].parse::<f64>()?).ceil().to_string();
    command.env(Fabric::VARIABLE, fabric.path()).args(&words[..2]).arg(rounds).args(&words[2..]);
    ours.figure_in(&Running::start(&mut command)?.output()?)
}

/// The figure of a bare ring, with no WQE, key or CQE.
pub fn ring(ours: &Ours, rig: Rig) -> Result<f64> {
    let numbers =
        [ours.size, peers::iterations(ours.size, false, rig) as usize, rig.cpus[0], rig.cpus[1]];
    ours.figure_in(
        &Running::start(Command::new(RING).args(numbers.map(|it| it.to_string())))?.output()?,
    )
}

/// The figure of a work with its settings, under `bnxt-re run`.
pub fn on_device(ours: &Ours, rig: Rig) -> Result<f64> {
    figure(&mut peers::on_device(&Fabric::private()?, PROGRAM), ours, rig)
}

/// The figure of one that uses no verbs.
pub fn alone(ours: &Ours, rig: Rig) -> Result<f64> {
    figure(&mut Command::new(PROGRAM), ours, rig)
}

fn figure(command: &mut Command, ours: &Ours, rig: Rig) -> Result<f64> {
    let ([first, second], size, millis) = (rig.cpus, ours.size, (rig.seconds * 1e3).ceil());
    let work = ours.operation;
    let words = format!("{work} size={size} millis={millis} cpu0={first} cpu1={second}");
    ours.figure_in(&Running::start(command.args(words.split(' ')))?.output()?)
}
