//! Our libibverbs: its ABI, and what the conformance cases leave out.

mod layouts;
mod pyverbs;

use crate::conformance;
use crate::harness::{Lab, Stack};
use bnxt_re::Counters;
use std::collections::BTreeSet;

/// The real library's functions that need no device, or that only a provider calls.
const LEFT_TO_THE_REAL_LIBRARY: &str = "
    ibv_copy_ah_attr_from_kern ibv_copy_path_rec_from_kern ibv_copy_path_rec_to_kern
    ibv_copy_qp_attr_from_kern ibv_dofork_range ibv_dontfork_range ibv_event_type_str
    ibv_get_sysfs_path ibv_node_type_str ibv_port_state_str ibv_rate_to_mbps ibv_rate_to_mult
    ibv_read_sysfs_file ibv_register_driver ibv_wc_status_str mbps_to_ibv_rate mult_to_ibv_rate";

fn public_functions(lab: &Lab, library: &str) -> BTreeSet<String> {
    let listing = lab.run(&format!("sh -c 'nm -D --defined-only {library}'")).output;
    let functions = listing.lines().filter_map(|line| line.split_once(" T "));
    let public = functions.map(|(_, symbol)| symbol).filter(|symbol| !symbol.contains("PRIVATE"));
    public.map(|symbol| symbol.split('@').next().unwrap().into()).collect()
}

/// A function that we lack would hand our objects to the real library, and crash there.
#[test]
fn we_export_what_the_newest_library_does() {
    let (lab, newest) =
        (Lab::new(Stack::Debian), Stack::Conda.prefix().join("lib/libibverbs.so.1"));
    let theirs = public_functions(&lab, newest.to_str().unwrap());
    let ours = public_functions(&lab, "$LD_PRELOAD");
    let missing: Vec<_> = theirs.difference(&ours).collect();
    assert_eq!(missing, LEFT_TO_THE_REAL_LIBRARY.split_whitespace().collect::<Vec<_>>());
    let extra: Vec<_> = ours.difference(&theirs).filter(|name| name.contains("ibv_")).collect();
    assert_eq!(extra, ["ibv_query_gid_type"], "its version is private, but programs use it");
}

#[test]
fn a_program_can_load_the_library_itself() {
    for stack in Stack::BOTH {
        // Only our driver has a clock.
        for (driver, clock) in [("", "yes"), ("--driver stock", "no")] {
            let lab = Lab::new(stack).options(driver);
            lab.compile("loader", &["tests/clients/verbs/loader.c"], "-ldl");
            for line in ["./loader", "./loader unversioned"] {
                let finished = lab.run(line);
                assert!(finished.output.ends_with(&format!("clock: {clock}\nhello\n")));
                assert_eq!(finished.counters.served.writes, 1);
            }
        }
    }
}

fn cases_pass(stack: Stack, file: &str) -> Counters {
    let lab = Lab::new(stack);
    conformance::compile(&lab, &[file]);
    let (others, finished) = conformance::run(&lab);
    assert_eq!(others, [""; 0]);
    finished.counters
}

#[test]
fn lifetimes() {
    assert!(cases_pass(Stack::Debian, "tests/clients/verbs/lifetimes.c").served.sends > 4);
}

#[test]
fn waits() {
    assert_eq!(cases_pass(Stack::Debian, "tests/clients/verbs/waits.c").served.sends, 2001);
}

#[test]
fn lists() {
    assert_eq!(cases_pass(Stack::Debian, "tests/clients/verbs/lists.c").served.sends, 1);
}

#[test]
fn extensions() {
    let counters = cases_pass(Stack::Conda, "tests/clients/verbs/extensions.c");
    // Of the 102 writes to allocated buffers, half are to a second region, which peers cannot map
    // directly.
    assert!(counters.served.writes > 12_000 && (1..=51).contains(&counters.direct), "{counters:?}");
    assert_eq!(counters.requested.writes, counters.served.writes + counters.direct);
}

#[test]
fn a_qp_may_be_told_that_it_has_migrated() {
    for driver in ["native", "stock"] {
        let lab = Lab::new(Stack::Conda).options(&format!("--driver {driver}"));
        conformance::compile(&lab, &["tests/clients/verbs/migration.c"]);
        let (others, finished) = conformance::run(&lab);
        assert_eq!((others, finished.counters.served.sends), (vec![], 1));
    }
}
