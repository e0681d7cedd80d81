//! The examples of `bnxt_re::comm` as whole jobs, under each launcher.

use crate::harness::{Finished, Lab, Stack};
use std::fs;

pub const EXAMPLES: [&str; 3] = ["histogram", "halo", "tour"];
const MPIRUN: &str = "mpirun --oversubscribe";

/// Copies in the examples, and the tests of `tests/comm` as `comm-tests`.
pub fn with_programs(lab: Lab) -> Lab {
    let bring = |lab: Lab, name| lab.with_built(&format!("examples/{name}"));
    EXAMPLES.into_iter().fold(lab, bring).with_built("comm-tests")
}

pub fn lab(stack: Stack) -> Lab {
    let lab = with_programs(Lab::new(stack));
    match stack {
        Stack::Debian => lab,
        _ => lab.env("BNXT_RE_PMIX_LIBRARY", stack.prefix().join("lib/libpmix.so.2").display()),
    }
}

#[track_caller]
pub fn assert_all_right(output: &str, size: usize, jobs: usize) {
    for rank in 0..size {
        assert_eq!(output.matches(&format!("rank {rank} of {size} is right")).count(), jobs);
    }
}

#[track_caller]
fn assert_right(finished: Finished, size: usize) {
    assert_all_right(&finished.output, size, 1);
    assert_eq!(finished.counters.rnr_naks_sent, 0);
}

#[track_caller]
fn assert_fails(lab: &Lab, line: &str, reason: &str) {
    let finished = lab.start(line).wait();
    assert!(!finished.status.success() && finished.output.contains(reason), "no {reason:?}");
}

#[test]
fn the_examples_are_right_as_ranks_of_our_launcher() {
    let lab = lab(Stack::Debian).options("--ranks 4");
    EXAMPLES.iter().for_each(|name| assert_right(lab.run(&format!("./{name}")), 4));
}

#[test]
fn the_examples_are_right_under_mpirun() {
    for lab in Stack::BOTH.map(lab) {
        for name in EXAMPLES {
            assert_right(lab.run(&format!("{MPIRUN} -n 4 ./{name}")), 4);
        }
    }
}

#[test]
fn the_examples_are_right_over_libibverbs() {
    let lab = lab(Stack::Debian).options("--ranks 4").env("BNXT_RE_NIC", "bnxt_re0");
    EXAMPLES.iter().for_each(|name| assert_right(lab.run(&format!("./{name}")), 4));
}

#[test]
fn the_tests_of_any_device_pass_over_libibverbs() {
    // The other modules need the emulator's faults or counters, or a rank that is a process.
    const TESTS: &str = "message_model::messages_arrive window_model:: collectives::every_size";
    let lab = lab(Stack::Debian).env("BNXT_RE_NIC", "bnxt_re0").env("PROPTEST_CASES", 4);
    let Finished { output, counters, .. } = lab.run(&format!("./comm-tests {TESTS}"));
    assert!(output.contains("test window_model::") && counters.requested.reads > 0);
    assert_eq!(counters.rnr_naks_sent, 0);
}

/// Runs a job over libibverbs, and checks that every rule fired.
fn assert_right_despite(faults: &str) {
    let lab = lab(Stack::Debian).options("--ranks 4").env("BNXT_RE_NIC", "bnxt_re0");
    let finished = lab.env("BNXT_RE_FAULTS", faults).run("./tour");
    assert!(!finished.output.contains("never fired"), "{}", finished.output);
    assert_right(finished, 4);
}

#[test]
fn a_device_need_not_resize_its_cqs() {
    assert_right_despite("on=resize_cq errno=EOPNOTSUPP");
}

#[test]
fn a_device_need_not_have_inline_data() {
    // A device's first QPs are those of the binary search for its inline limit. The rules
    // count only the steps that are within the chip's limit.
    const SEARCH_STEPS: usize = 8;
    let refusing = |count| {
        let rules = (1..=count).map(|nth| format!("on=create_qp nth={nth} errno=EINVAL"));
        Vec::from_iter(rules).join(";")
    };
    assert_right_despite(&refusing(SEARCH_STEPS));
    // The next QP is one that the job needs, so every size was refused.
    let lab = lab(Stack::Debian).env("BNXT_RE_NIC", "bnxt_re0");
    assert_fails(&lab.env("BNXT_RE_FAULTS", refusing(SEARCH_STEPS + 1)), "./tour", "create a QP");
}

#[test]
fn the_innermost_launcher_makes_the_job() {
    let lab = lab(Stack::Debian);
    assert_right(lab.run("./tour"), 1);
    assert_right(lab.run(&format!("{MPIRUN} -n 1 ./bnxt-re run --ranks 3 ./tour")), 3);
    assert_right(lab.run(&format!("./bnxt-re run --ranks 1 {MPIRUN} -n 3 ./tour")), 3);
}

#[test]
fn a_rank_that_never_joins_is_named() {
    let tour = |rank, absence| format!("sh -c '[ ${rank} = 1 ] && exec {absence}; exec ./tour'");
    let ours = lab(Stack::Debian).options("--ranks 3");
    assert_fails(&ours, &tour("BNXT_RE_RANK", "true"), "rank 1 ");
    for stack in Stack::BOTH {
        let line = format!("{MPIRUN} -n 2 {}", tour("PMIX_RANK", "sleep 60"));
        assert_fails(&lab(stack).env("BNXT_RE_JOIN_TIMEOUT", 1), &line, "rank 1 has exited, or");
    }
}

#[test]
fn an_environment_that_makes_no_job_is_explained() {
    let lab = lab(Stack::Debian);
    for (settings, reason) in [
        ("BNXT_RE_RANK=0", "must be set together"),
        ("BNXT_RE_JOB=a BNXT_RE_RANK=x BNXT_RE_RANKS=2", "BNXT_RE_RANK is \"x\", and must be"),
        ("BNXT_RE_JOIN_TIMEOUT=soon", "BNXT_RE_JOIN_TIMEOUT is \"soon\""),
        ("BNXT_RE_DEVICES=33", "1 to 32 devices"),
        ("SLURM_STEP_NUM_TASKS=2", "srun --mpi=pmix"),
        ("PMI_SIZE=2", "PMI_SIZE shows a launcher that offers no PMIx"),
        ("PMIX_NAMESPACE=a BNXT_RE_PMIX_LIBRARY=./absent.so", "library does not load"),
        ("BNXT_RE_PAIRINGS=absent.toml", "cannot use the pairings in absent.toml"),
    ] {
        assert_fails(&lab, &format!("env {settings} ./tour"), reason);
    }
    assert_right(lab.run("env PMI_SIZE=1 BNXT_RE_RANK= BNXT_RE_PAIRINGS= ./tour"), 1);
}

#[test]
fn a_file_of_pairings_chooses_the_devices() {
    let lab = lab(Stack::Debian).options("--ranks 2 --devices 2").env("BNXT_RE_PAIRINGS", "pairs");
    let pair_with = |device| {
        let text = format!("[[pair]]\nlocal.device = 'bnxt_re1'\nremote.device = '{device}'\n");
        fs::write(lab.path().join("pairs"), text).unwrap();
    };
    pair_with("bnxt_re1");
    assert_right(lab.run("./halo"), 2);
    let stats = fs::read(lab.path().join("0.json")).unwrap();
    let stats: serde_json::Value = serde_json::from_slice(&stats).unwrap();
    let sends = |device| stats["devices"][device]["requested"]["sends"].as_u64().unwrap();
    assert!(sends("bnxt_re0") == 0 && sends("bnxt_re1") > 0, "{stats}");
    pair_with("bnxt_re2");
    assert_fails(&lab, "./halo", "no [[pair]] of the pairings joins them");
}

#[test]
fn stats_cover_every_rank() {
    let lab = lab(Stack::Debian).options("--ranks 4");
    // Each rank sends one message of 1 MiB, and little else.
    assert_eq!(lab.run("./tour").counters.requested.bytes >> 20, 4);
}
