//! The pytest plugin, and the examples in the guide to test runners.

use crate::harness::{Lab, Stack, source};
use std::fs;
use std::process::Command;

/// The guide's example in a language.
fn example(language: &str) -> &'static str {
    let guide = include_str!("../../../docs/guide/testing.md");
    guide.split_once(&format!("```{language}\n")).unwrap().1.split_once("```").unwrap().0
}

/// Starts a command line with `bnxt-re` on the path, and as if it were not under the lab's launcher.
fn outside(line: &str) -> String {
    format!("sh -c 'unset LD_PRELOAD BNXT_RE_COUNTERS; PATH=$PWD:$PATH; {line}'")
}

/// Installs the plugin, and runs a file of tests. Returns whether they passed, and the output.
fn pytest(lab: &Lab, tests: &str) -> (bool, String) {
    let copied = Command::new("cp").arg("-r").arg(source("python")).arg(lab.path()).status();
    assert!(copied.unwrap().success());
    fs::write(lab.path().join("test_it.py"), tests).unwrap();
    let finished = lab.start(&outside(
        "python3 -m pip install -q --no-index --no-deps --no-build-isolation --target site ./python &&
        PYTHONPATH=site python3 -m pytest -v --strict-markers --junitxml=junit.xml test_it.py",
    ));
    let finished = finished.wait();
    (finished.status.success(), finished.output)
}

#[test]
fn the_guides_pytest_example_passes() {
    let (has_passed, output) = pytest(&Lab::new(Stack::Debian), example("python"));
    assert!(has_passed && output.contains(" 1 passed"));
}

#[test]
fn pytest_reports_each_outcome_with_its_explanation() {
    let lab = Lab::new(Stack::Debian);
    let (has_passed, output) = pytest(&lab, include_str!("outcomes.py"));
    assert!(!has_passed && output.contains(" 8 failed, 7 passed, 1 skipped, 1 xfailed in "));
    assert_eq!(output.matches("test session starts").count(), 1);
    assert!(output.contains("the test's own words") && output.contains(" in test_hang\n"));
    let junit = fs::read_to_string(lab.path().join("junit.xml")).unwrap();
    for (test, fact) in [
        ("explained", "REMOTE_WRITE also needs LOCAL_WRITE"),
        ("no_traffic", "a device was opened, but no request succeeded"),
        ("skipped", "not today"),
        ("hang", "bnxt-re: timed out after 4s"),
        ("crash", "was killed: Killed"),
        ("early_exit", "exited before the test had ended"),
        ("teardown", "OSError: in teardown"),
        ("typo_in_rule", "matches nothing"),
        ("typo_in_marker", "unexpected argument '--host'"),
    ] {
        let name = format!("name=\"test_{test}\"");
        let case = junit.split("<testcase").find(|case| case.contains(&name)).unwrap();
        assert!(case.contains(fact), "{case}");
    }
}

#[test]
fn the_guides_ctest_example_fails_without_rdma_traffic() {
    let lab = Lab::new(Stack::Debian);
    let project = "cmake_minimum_required(VERSION 3.13)\nproject(it NONE)\nenable_testing()
        add_executable(transfer IMPORTED)
        set_target_properties(transfer PROPERTIES IMPORTED_LOCATION ${PROGRAM})\n";
    fs::write(lab.path().join("CMakeLists.txt"), [project, example("cmake")].concat()).unwrap();
    let ctest = |program| {
        let line = format!("cmake -DPROGRAM={program} . && ctest --output-on-failure");
        lab.start(&outside(&line)).wait()
    };
    let rping = "#!/bin/sh\nrping -s & until rdma resource show cm_id | grep -q LISTEN; do :; done
        rping -c -C 1 -a 127.0.0.1";
    fs::write(lab.path().join("source"), rping).unwrap();
    lab.run("install source transfer");
    assert!(ctest("$PWD/transfer").output.contains("100% tests passed"));
    let idle = ctest("/usr/bin/ibv_devinfo");
    assert!(!idle.status.success() && idle.output.contains("moved no RDMA traffic"));
}

#[test]
fn the_guides_cargo_runner_gives_tests_the_device() {
    let lab = Lab::new(Stack::Debian);
    let manifest = "[package]\nname = 'it'\nedition = '2021'\n[lib]\npath = 'lib.rs'\n[workspace]";
    let test = r#"#[test] fn sees_it() {
        let listed = std::process::Command::new("ibv_devices").output().unwrap().stdout;
        assert!(String::from_utf8(listed).unwrap().contains("bnxt_re0"));
    }"#;
    fs::create_dir(lab.path().join(".cargo")).unwrap();
    for (name, text) in
        [("Cargo.toml", manifest), ("lib.rs", test), (".cargo/config.toml", example("toml"))]
    {
        fs::write(lab.path().join(name), text).unwrap();
    }
    // The lab's user may not be able to reach the toolchain.
    let mut cargo = Command::new(env!("CARGO"));
    cargo.args(["test", "--lib", "--offline", "--target-dir", "target"]).current_dir(lab.path());
    let path = format!("{}:{}", lab.path().display(), std::env::var("PATH").unwrap());
    let output = cargo.env("PATH", path).output().unwrap();
    assert!(String::from_utf8_lossy(&output.stdout).contains("ok. 1 passed"), "{output:?}");
}
