//! The launcher's fabrics and warnings, which take real programs to show.

use crate::harness::{Lab, Stack, free_port};
use crate::pingpong::both_ends;
use std::fs;

#[test]
fn twenty_private_fabrics_run_at_once_without_meeting() {
    let lab = Lab::new(Stack::Debian).options("--private");
    let start = |index| {
        let rally = both_ends(free_port(), &format!("-n {}", 100 + index));
        let meet = format!("touch here.{index}; until [ -e go ]; do sleep 0.1; done");
        let script = format!("sh -ec '{meet}; {rally}'");
        lab.start(&script).until("start", |_| lab.path().join(format!("here.{index}")).exists())
    };
    let runs: Vec<_> = (0..20).map(start).collect();
    fs::write(lab.path().join("go"), "").unwrap();
    let mut numbers = std::collections::BTreeSet::new();
    for (index, run) in (0..).zip(runs) {
        let finished = run.finish();
        assert_eq!(finished.counters.served.sends, 2 * (100 + index));
        let qps = finished.output.split("QPN ").skip(1);
        numbers.extend(qps.map(|rest| rest.split(',').next().unwrap().to_owned()));
    }
    // On one fabric, no two QPs could have the same number.
    assert_eq!(numbers.len(), 2);
}

#[test]
fn a_static_program_is_told_why_it_has_no_device() {
    let lab = Lab::new(Stack::Debian);
    for (flags, is_static) in [("-static", true), ("-static-pie", true), ("", false)] {
        lab.compile("program", &["tests/clients/programs/exit_3.c"], flags);
        let finished = lab.start("./program").wait();
        assert_eq!(finished.status.code(), Some(3));
        assert_eq!(finished.output.contains("cannot see the device: it is statically"), is_static);
    }
}

#[test]
fn a_variable_that_is_spoilt_after_the_launch_is_refused_by_name() {
    let lab = Lab::new(Stack::Debian);
    for (name, value) in [("PROFILE", "thor3"), ("DEVICES", "1000"), ("DRIVER", "stok")] {
        let finished = lab.start(&format!("env BNXT_RE_{name}={value} ibv_devinfo")).wait();
        assert!(!finished.status.success());
        assert!(finished.output.contains(&format!("BNXT_RE_{name} is {value:?}, and must be")));
    }
}

#[test]
fn a_program_with_address_sanitizer_starts() {
    let lab = Lab::new(Stack::Debian);
    lab.compile("program", &["tests/clients/programs/exit_3.c"], "-fsanitize=address");
    assert_eq!(lab.start("./program").wait().status.code(), Some(3));
}

#[test]
fn a_setuid_program_is_told_why_it_has_no_device() {
    let output = Lab::new(Stack::Debian).run("mount --version").output;
    assert!(output.contains("mount cannot see the device: it is setuid"));
}

#[test]
fn only_an_old_stock_provider_gets_the_warning_about_its_addend() {
    for stack in Stack::BOTH {
        for driver in ["native", "stock"] {
            let output =
                Lab::new(stack).options(&format!("--driver {driver}")).run("ibv_devinfo").output;
            let is_old = (stack, driver) == (Stack::Debian, "stock");
            assert_eq!(output.contains("bnxt-re:"), is_old);
            assert_eq!(output.contains("rdma-core 44 puts the addend"), is_old);
        }
    }
}

#[test]
fn a_newer_libibverbs_gets_a_warning() {
    let lab = Lab::new(Stack::Debian).env("LD_LIBRARY_PATH", ".");
    let mut library = fs::read(Stack::Conda.prefix().join("lib/libibverbs.so.1")).unwrap();
    library.extend(b"\0IBVERBS_1.19\0");
    fs::write(lab.path().join("libibverbs.so.1"), library).unwrap();
    // This one imports nothing private, so it runs on either library.
    let port = free_port();
    let finished = lab.run(&format!("sh -ec '{}'", both_ends(port, "-n 5")));
    assert!(finished.output.contains("has IBVERBS_1.19, and this build knows up to IBVERBS_1.18"));
    assert_eq!(finished.counters.served.sends, 10);
}
