//! `--check`: it finds the mistakes of C programs, and no error in other people's correct ones.

use crate::conformance::HARNESS;
use crate::harness::{Finished, Lab, Stack, free_port};
use crate::rdma_cm::call_with_rping;

const DRIVERS: [(Stack, &str); 4] = [
    (Stack::Debian, "--driver native"),
    (Stack::Debian, "--driver stock"),
    (Stack::Conda, "--driver stock"),
    (Stack::Conda, "--driver stock --profile thor2"),
];

fn checked(stack: Stack, options: &str) -> Lab {
    Lab::new(stack).options("--check").options(options)
}

#[track_caller]
fn assert_says(run: &Finished, code: i32, phrases: &[&str]) {
    assert_eq!(run.status.code(), Some(code));
    for phrase in phrases {
        assert!(run.output.contains(phrase), "no {phrase:?}");
    }
}

#[test]
fn each_mistake_is_found_with_either_driver() {
    for (stack, driver) in [DRIVERS[0], DRIVERS[2]] {
        let lab = checked(stack, driver);
        let sources = [HARNESS, &["tests/clients/programs/lucky.c"]].concat();
        lab.compile("lucky", &sources, "-O0 -libverbs");
        let run = |case| lab.start(&format!("./lucky {case}")).wait();
        let (passed, send) = ("1 passed", "error: the 100-byte buffer at 0x");
        let changed = [passed, send, "changed before its completion", "fresh_region (", "1 error"];
        assert_says(&run("changes_a_send_buffer"), 1, &changed);
        let deregistered = ["error: region 0x", "deregisters_under_a_send ("];
        assert_says(&run("deregisters_under_a_send"), 1, &deregistered);
        assert_says(&run("is_killed_after_a_mistake"), 1, &deregistered[..1]);
        for case in ["unmaps_under_a_send", "unmaps_under_a_receive"] {
            let (unmapped, stack) = ("was unmapped before its completion", format!("{case} ("));
            assert_says(&run(case), 1, &[passed, send, unmapped, "released at:", &stack]);
        }
        let left = ["exited with 1 event of CQ 0x3 taken", "and 1 more not destroyed. The QP was"];
        assert_says(&run("leaves_an_event_unacknowledged"), 0, &left);
        let closed =
            ["closed with CQ 0x0 not", "closes_with_a_cq_left (", "0 errors and 1 warning"];
        assert_says(&run("closes_with_a_cq_left"), 0, &closed);
        let tidy = run("cleans_up_in_a_destructor");
        assert!(tidy.status.success() && !tidy.output.contains("bnxt-re:"));
        if driver.contains("native") {
            let stuck = ["destroying CQ 0x3 waits for the acknowledgement of 1 event"];
            assert_says(&run("waits_for_an_acknowledgement"), 0, &stuck);
        }
    }
}

/// A finding's stacks of the registration and of the release.
fn stacks(run: &Finished) -> (&str, &str) {
    let both = run.output.split_once("The region was made at:").expect("a stack").1;
    both.split_once("The memory was released at:").expect("a second stack")
}

#[test]
fn memory_that_was_given_up_is_found_with_both_stacks() {
    for (stack, driver) in [DRIVERS[0], DRIVERS[2]] {
        let lab = checked(stack, driver);
        let sources = [HARNESS, &["tests/clients/programs/lucky.c"]].concat();
        lab.compile("lucky", &sources, "-O0 -libverbs");
        let run = |case| lab.start(&format!("./lucky {case}")).wait();
        for (case, request) in [
            ("sends_from_a_stale_region", "of a RDMA_WRITE (request 1"),
            ("receives_in_a_stale_region", "of a receive on QP"),
            ("lets_a_peer_write_to_a_stale_region", "of a peer's WRITE on QP"),
        ] {
            let run = run(case);
            let stale = "was unmapped after its registration";
            assert_says(&run, 1, &["1 passed", request, stale, "1 error"]);
            let (made, released) = stacks(&run);
            assert!(made.contains("ibv_reg_mr") && made.contains("stale_region ("));
            assert!(released.trim_start().starts_with("stale_region ("));
        }
        assert_says(&run("uses_what_is_left_and_what_is_protected"), 0, &["1 passed"]);
        for (case, code, finding) in [
            ("frees_a_posted_receive", 1, "freed before its completion, and then a message came"),
            ("reallocates_a_posted_receive", 1, "freed by realloc before its completion"),
            ("frees_a_receive_before_its_queue", 0, "safe only if no message can come"),
        ] {
            let run = run(case);
            assert_says(&run, code, &["1 passed", finding]);
            let (made, released) = stacks(&run);
            assert!(made.contains("post_from_the_heap ("));
            assert!(released.trim_start().starts_with(&format!("{case} (")));
        }
    }
}

/// The cache learns of each unmapping from its own hooks, or else the data arrives corrupted.
fn registration_cache_is_clean(lab: &Lab, options: &str) {
    lab.compile_with_mpi("recycle");
    let run = lab.run(&format!("mpirun -n 2 --oversubscribe {options} ./recycle"));
    assert_eq!(run.output.matches("of 2 is right").count(), 2);
    assert!(run.counters.requested.reads > 0, "the buffers were registered");
    assert!(!run.output.contains("released at:"));
}

#[test]
fn ucxs_registration_cache_is_clean() {
    for stack in Stack::BOTH {
        let lab = crate::ucx::lab(stack, "rc_verbs,ud_verbs,self").options("--check");
        let lab = lab.env("UCX_RNDV_THRESH", 16384).env("UCX_RNDV_SCHEME", "get_zcopy");
        registration_cache_is_clean(&lab, crate::ucx::FOR_OPEN_MPI);
    }
}

#[test]
fn libfabrics_registration_cache_is_clean() {
    for stack in Stack::BOTH {
        let provider = "--mca mtl_ofi_provider_include 'verbs;ofi_rxm'";
        let options = format!("--mca pml cm --mca mtl ofi {provider}");
        // Open MPI 5 feeds the cache from its hook on `brk`, which UCX's hook on `sbrk` would bypass.
        let lab = checked(stack, "").env("UCX_MEM_EVENTS", "no").env("FI_OFI_RXM_SAR_LIMIT", 16384);
        registration_cache_is_clean(&lab, &options);
    }
}

/// Runs a server and its client, each of which fails if the checker finds an error.
fn pair(lab: &Lab, line: &str) {
    let port = free_port();
    let server = lab.start(&format!("{line} -p {port}")).listening_on(port);
    let client = lab.run(&format!("{line} -p {port} 127.0.0.1"));
    server.finish();
    assert!(client.counters.requested.bytes > 0);
}

#[test]
fn the_pingpongs_and_rping_have_no_error() {
    for (stack, driver) in DRIVERS {
        let lab = checked(stack, driver);
        for kind in ["rc", "ud", "srq"] {
            pair(&lab, &format!("ibv_{kind}_pingpong -g 3 -c -e -r 32 -n 320"));
        }
        let server = lab.start("rping -s -V -C 20 -a 127.0.0.1").listening_on_cm(&lab);
        call_with_rping(&lab, stack, "-a 127.0.0.1");
        assert_eq!(server.finish().counters.requested.reads, 20);
    }
}

#[test]
fn perftest_has_no_error() {
    for (stack, driver) in &DRIVERS[..2] {
        let lab = checked(*stack, driver);
        for tool in ["send_bw", "send_bw -c UD", "write_lat -I 0", "read_bw", "atomic_bw"] {
            pair(&lab, &format!("ib_{tool} -F -n 100"));
        }
    }
}

#[test]
fn open_mpi_on_ucx_has_no_error() {
    let lab = checked(Stack::Conda, "").env("UCX_TLS", "rc_verbs,ud_verbs,self");
    let any = "--mca opal_common_ucx_tls any --mca opal_common_ucx_devices any";
    let finished = lab.run_mpi(&format!("--mca pml ucx --mca osc ucx {any}"));
    assert!(finished.counters.requested.bytes > 32 << 20);
}

#[test]
fn our_examples_have_no_error() {
    for name in ["histogram", "halo", "tour"] {
        let lab = checked(Stack::Debian, "--ranks 4").with_built(&format!("examples/{name}"));
        assert_eq!(lab.run(&format!("./{name}")).output.matches("of 4 is right").count(), 4);
    }
}
