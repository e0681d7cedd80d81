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
    /// A part of what each prints as it fails, or `None` if they cannot be run: they hang or crash,
    /// or fail only at times.
    pub symptom: Option<&'static str>,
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

/// The suite's tests, divided by what one device must do with them.
pub struct Plan {
    passing: Vec<String>,
    failing: BTreeMap<String, &'static Exclusion>,
}

impl Plan {
    /// Also gives the lab the program, as `./backends`.
    pub fn new(lab: &Lab, exclusions: &'static [Exclusion]) -> Self {
        lab.bring(PROGRAM.as_ref(), "backends");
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
                Some(Exclusion { symptom: None, .. }) => {}
                Some(exclusion) => _ = plan.failing.insert(test.into(), exclusion),
            }
        }
        plan
    }

    /// A shell's line that runs the tests. Many of those that fail wait for a timeout, so they all
    /// run at once, beside the others.
    pub fn line(&self) -> String {
        let failing: Vec<_> = self.failing.keys().map(String::as_str).collect();
        let (threads, failing, passing) =
            (failing.len() + 1, failing.join(" "), self.passing.join(" "));
        // With no name at all, it would run every test.
        format!(
            "./backends --exact --test-threads {threads} none {failing} >failing.log 2>&1 & \
             ./backends --exact --test-threads 2 {passing}; wait; cat failing.log"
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
            let report = rest.split("\n---- ").next().unwrap();
            assert!(report.contains(symptom.unwrap()), "{test} fails for a new reason: {report}");
        }
    }
}
