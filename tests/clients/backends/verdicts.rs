//! Runs `tests/backends`, and holds its results to a list of exclusions.

use crate::harness::{Lab, source};
use serde_json::Value;
use std::collections::BTreeMap;
use std::process::Command;
use std::sync::LazyLock;

/// Tests that a device does not pass.
pub struct Exclusion {
    /// Their names. One that ends in `::` stands for a whole module.
    pub tests: &'static [&'static str],
    /// A part of what each prints as it fails.
    pub symptom: &'static str,
    pub reason: &'static str,
}

impl Exclusion {
    fn covers(&self, test: &str) -> bool {
        self.tests
            .iter()
            .any(|&name| name == test || name.ends_with("::") && test.starts_with(name))
    }
}

/// The suite's program, which `cargo test` has usually built already.
static PROGRAM: LazyLock<String> = LazyLock::new(|| {
    let mut cargo = Command::new(env!("CARGO"));
    cargo.args([
        "test",
        "--test",
        "backends",
        "--no-run",
        "--message-format",
        "json-render-diagnostics",
    ]);
    let output = cargo.current_dir(source("")).env_remove("CARGO_MANIFEST_DIR").output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    let messages = serde_json::Deserializer::from_slice(&output.stdout).into_iter::<Value>();
    let built = messages.flatten().find(|it| it["target"]["name"] == "backends").unwrap();
    built["executable"].as_str().unwrap().into()
});

/// Gives a lab the program, as `./backends`.
pub fn bring_suite(lab: &Lab) {
    lab.bring(PROGRAM.as_ref(), "backends");
}

/// The suite's tests, divided by what one device must do with them.
pub struct Plan {
    passing: Vec<String>,
    failing: BTreeMap<String, &'static Exclusion>,
}

impl Plan {
    /// Also gives the lab the program.
    pub fn new(lab: &Lab, exclusions: &'static [Exclusion]) -> Self {
        bring_suite(lab);
        let list = Command::new(&*PROGRAM).arg("--list").output().unwrap().stdout;
        let list = String::from_utf8(list).unwrap();
        let all: Vec<_> = list.lines().filter_map(|line| line.strip_suffix(": test")).collect();
        for name in exclusions.iter().flat_map(|exclusion| exclusion.tests) {
            assert!(all.iter().any(|test| test.starts_with(name)), "there is no test {name}");
        }
        let mut plan = Self { passing: Vec::new(), failing: BTreeMap::new() };
        for test in all {
            match exclusions.iter().find(|exclusion| exclusion.covers(test)) {
                None => plan.passing.push(test.into()),
                Some(exclusion) => _ = plan.failing.insert(test.into(), exclusion),
            }
        }
        plan
    }

    /// A shell's line that runs the tests. Many of those that fail wait for a timeout, so each has
    /// a process, beside the others. Those run in turn: opening a device briefly zeroes the limits that
    /// Broadcom's provider checks another thread's new QP against.
    pub fn line(&self) -> String {
        let failing: Vec<_> = self.failing.keys().map(String::as_str).collect();
        let (failing, passing) = (failing.join(" "), self.passing.join(" "));
        format!(
            "for test in {failing}; do ./backends --exact $test >$test.out 2>&1 & done; \
             ./backends --exact --test-threads 1 {passing}; wait; cat *.out"
        )
    }

    /// Checks the output of [`Self::line`].
    pub fn check(&self, output: &str) {
        let has =
            |test: &str, verdict: &str| output.contains(&format!("test {test} ... {verdict}\n"));
        let failed: Vec<_> = self.passing.iter().filter(|test| !has(test, "ok")).collect();
        assert!(failed.is_empty(), "these did not pass: {failed:#?}");
        for (test, Exclusion { symptom, reason, .. }) in &self.failing {
            assert!(
                has(test, "FAILED"),
                "{test} does not fail, so it is no longer true that {reason}"
            );
            let (_, rest) = output.split_once(&format!("---- {test} stdout ----")).unwrap();
            let report = rest.split("\nfailures:").next().unwrap();
            assert!(report.contains(symptom), "{test} fails for a new reason: {report}");
        }
    }
}
