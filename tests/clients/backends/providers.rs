//! The suite on libibverbs over the emulator, with Broadcom's provider and with ours.

use super::verdicts::{Exclusion, Plan, bring_suite};
use crate::harness::{Finished, Lab, Stack};

const PINS_NOTHING: Exclusion = Exclusion {
    tests: &["opening::only_a_real_device_is_held_to_the_limit_on_locked_memory"],
    symptom: "2 MiB were registered",
    reason: "the emulator under the provider locks no memory",
};

const STOCK: &[Exclusion] = &[
    PINS_NOTHING,
    Exclusion {
        tests: &[
            "windows::",
            "drop_order::bound_windows_can_be_among_them",
            "foreign::a_window_binds_only_through_its_own_device_and_to_its_own_regions",
        ],
        symptom: "the device does not support type",
        reason: "the provider has no memory windows",
    },
    Exclusion {
        tests: &[
            "posting::an_unsignalled_success_keeps_its_buffer_through_a_flush_or_a_destruction",
        ],
        symptom: "(id 0) on QP",
        reason: "the provider flushes the unsignalled requests that have succeeded",
    },
    Exclusion {
        tests: &["posting::an_unsignalled_failure_is_reported_and_brings_back_the_earlier_buffers"],
        symptom: "(id 0) on QP",
        reason: "the provider blames a failure on the oldest unsignalled request",
    },
];

const NATIVE: &[Exclusion] = &[PINS_NOTHING];

fn run(stack: Stack, options: &str, exclusions: &'static [Exclusion]) -> Finished {
    let lab = Lab::new(stack).options(options).env("BNXT_RE_NIC", "bnxt_re0");
    let (plan, libraries) = (Plan::new(&lab, exclusions), stack.prefix().join("lib"));
    let line = format!("env LD_LIBRARY_PATH={} sh -c '{}'", libraries.display(), plan.line());
    let finished = lab.start(&line).wait();
    plan.check(&finished.output);
    let served = finished.counters.served;
    assert!([served.sends, served.writes, served.reads, served.atomics].iter().all(|&n| n >= 100));
    finished
}

/// Release 44 of the provider misplaces the addend of FETCH_AND_ADD.
#[test]
fn the_suite_passes_on_broadcoms_provider() {
    run(Stack::Conda, "--driver stock", STOCK);
}

#[test]
fn the_suite_passes_on_our_provider() {
    run(Stack::Debian, "", NATIVE);
}

/// These tests forget no handle, so whatever the checker finds is the library's doing.
#[test]
fn the_checker_finds_nothing_in_our_use_of_libibverbs() {
    let lab = Lab::new(Stack::Debian).options("--check").env("BNXT_RE_NIC", "bnxt_re0");
    bring_suite(&lab);
    let modules =
        "transfers:: posting:: ownership:: completion_queues:: shared_receives:: waiting::";
    let finished =
        lab.run(&format!("./backends --test-threads 1 {modules} in_any_order among_them"));
    // A lab's `ulimit -l` is too low for the tests on a real device.
    let mut warnings = finished.output.lines().filter(|line| line.contains("warning:"));
    assert!(warnings.all(|line| line.contains("RLIMIT_MEMLOCK")));
    assert!(finished.counters.served.sends > 1000);
}
