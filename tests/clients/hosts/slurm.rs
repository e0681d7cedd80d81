//! `comm` under Slurm's `srun`.

use crate::comm::{EXAMPLES, assert_all_right, lab};
use crate::harness::{Stack, source};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use std::io::{BufRead, BufReader};
use std::process::{Command, Stdio};

/// A command line that runs each example in turn under a Slurm cluster of the test's own.
pub fn srun_line(size: usize, examples: &[&str]) -> String {
    let steps = examples.iter().map(|name| format!("srun --mpi=pmix -n {size} ./{name}"));
    let steps = Vec::from_iter(steps).join(" && ");
    format!("{} -- sh -c '{steps}'", source("scripts/private-slurm").display())
}

#[test]
fn the_examples_are_right_under_srun() {
    let lab = lab(Stack::Debian);
    let mut command = Command::new("sh");
    command.args(["-c", &format!("timeout 120 {} 2>&1", srun_line(4, &EXAMPLES))]);
    command.current_dir(lab.path()).env("BNXT_RE_FABRIC", lab.path().join("fabric"));
    let output = command.output().unwrap();
    let text = String::from_utf8_lossy(&output.stdout);
    assert!(output.status.success(), "{text}");
    assert_all_right(&text, 4, EXAMPLES.len());
}

#[test]
fn the_cluster_ends_when_its_script_is_terminated() {
    let mut command = Command::new(source("scripts/private-slurm"));
    command.args(["--", "sh", "-c", "echo up; sleep 20; echo survived"]).stdout(Stdio::piped());
    let mut script = command.spawn().unwrap();
    let mut lines = BufReader::new(script.stdout.take().unwrap()).lines().map(Result::unwrap);
    assert_eq!(lines.next().unwrap(), "up");
    kill(Pid::from_raw(script.id() as i32), Signal::SIGTERM).unwrap();
    assert_eq!((lines.next(), script.wait().unwrap().code()), (None, Some(143)));
}
