//! The C cases of `tests/conformance`, which any RC and UD device should pass.

use crate::harness::{Finished, Lab, Stack, source};
use bnxt_re::Counters;

/// The files that every program of cases is compiled with.
pub const HARNESS: &[&str] = &[
    "tests/conformance/harness/processes.c",
    "tests/conformance/harness/queues.c",
    "tests/conformance/harness/requests.c",
    "tests/conformance/harness/runner.c",
];

/// Compiles files of cases with the suite's harness, as `./cases`.
pub fn compile(lab: &Lab, cases: &[&str]) {
    let flags = format!("-I{} -libverbs", source("tests/conformance").display());
    lab.compile("cases", &[HARNESS, cases].concat(), &flags);
}

/// Runs the compiled cases, and gives the line of each that failed or was skipped.
pub fn run(lab: &Lab) -> (Vec<String>, Finished) {
    let count = lab.run("./cases --list").output.lines().count();
    let finished = lab.start("./cases").wait();
    let starting = |word| finished.output.lines().filter(move |line| line.starts_with(word));
    let others: Vec<_> = starting("FAIL ").chain(starting("skip ")).map(String::from).collect();
    assert_eq!(starting("ok ").count() + others.len(), count, "each case has a verdict");
    (others, finished)
}

/// Compiles and runs the whole suite.
pub fn verdicts(lab: &Lab) -> (Vec<String>, Finished) {
    let files = std::fs::read_dir(source("tests/conformance/cases")).unwrap();
    let paths: Vec<_> = files.map(|file| file.unwrap().path().display().to_string()).collect();
    compile(lab, &paths.iter().map(String::as_str).collect::<Vec<_>>());
    run(lab)
}

pub fn every_case_passes(lab: Lab) -> (Lab, Counters) {
    // Ten thousand wake-ups can take more than the usual 20 seconds on a crowded machine.
    let lab = lab.env("SEMANTICS_TIME_LIMIT", 60);
    let (others, finished) = verdicts(&lab);
    assert_eq!(others, [""; 0]);
    assert!(finished.output.ends_with(" passed, 0 failed, 0 skipped\n"));
    let served = finished.counters.served;
    assert!(served.sends > 0 && served.writes > 0 && served.reads > 0 && served.atomics > 0);
    (lab, finished.counters)
}

#[test]
fn thor_under_debian() {
    every_case_passes(Lab::new(Stack::Debian).options("--profile thor"));
}

#[test]
fn thor2_under_conda() {
    every_case_passes(Lab::new(Stack::Conda).options("--profile thor2"));
}
