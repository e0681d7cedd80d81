//! Running the C program in `traffic/`, which has shapes of traffic that perftest cannot make.

use crate::case::{Ours, Rig};
use crate::peers::{self, Running};
use anyhow::{Context, Result};
use bnxt_re::Fabric;
use std::process::Command;

const PROGRAM: &str = concat!(env!("CARGO_TARGET_TMPDIR"), "/traffic");

pub fn compile() -> Result<()> {
    let folder = concat!(env!("CARGO_MANIFEST_DIR"), "/benches/compare/traffic");
    let mut cc = Command::new("cc");
    cc.current_dir(folder).args(["-O2", "main.c", "twins.c", "verbs.c"]);
    cc.args(["-libverbs", "-lpthread", "-o", PROGRAM]);
    Running::start(&mut cc)?.output().map(drop).context("is libibverbs-dev installed?")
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
