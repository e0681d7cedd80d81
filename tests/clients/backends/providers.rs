//! The suite on libibverbs over the emulator, with Broadcom's provider and with ours.

use super::verdicts::{Exclusion, Plan};
use crate::harness::{Finished, Lab, Stack};

const PINS_NOTHING: Exclusion = Exclusion {
    tests: &["opening::only_a_real_device_is_held_to_the_limit_on_locked_memory"],
    symptom: Some("2 MiB were registered"),
    reason: "the emulator under the provider locks no memory",
};

const STOCK: &[Exclusion] = &[PINS_NOTHING];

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
