//! Registered memory that the program unmaps, frees or protects.

use crate::conformance::HARNESS;
use crate::harness::{Finished, Lab, Stack};

const DRIVERS: [(Stack, &str); 2] = [(Stack::Debian, ""), (Stack::Conda, "--driver stock")];

fn run_cases(stack: Stack, driver: &str, file: &str) -> Finished {
    let lab = Lab::new(stack).options(driver);
    lab.compile("cases", &[HARNESS, &[file]].concat(), "-libverbs");
    lab.run("./cases")
}

#[test]
fn a_region_keeps_its_pages() {
    // The stock provider has no windows.
    let verdicts = ["23 passed, 0 failed, 0 skipped\n", "22 passed, 0 failed, 1 skipped\n"];
    for ((stack, driver), verdict) in DRIVERS.into_iter().zip(verdicts) {
        let run = run_cases(stack, driver, "tests/clients/programs/taken_away.c");
        assert!(run.output.ends_with(verdict), "{}", run.output);
        assert_eq!(run.counters.failures, 0);
    }
}

#[test]
fn the_rest_of_a_locked_mapping_stays_locked() {
    let lab = Lab::new(Stack::Debian);
    lab.compile("locked", &["tests/clients/programs/locked.c"], "-libverbs");
    lab.run("./locked");
}

#[test]
fn memory_that_no_hook_sees_go_gives_error_completions() {
    for (stack, driver) in DRIVERS {
        let run = run_cases(stack, driver, "tests/clients/programs/lost.c");
        assert!(run.output.ends_with("8 passed, 0 failed, 0 skipped\n"), "{}", run.output);
        // Six kinds of request on four kinds of loss at four lengths, less the eight that only
        // read. Three more are about signals, and the 60 that the responder refuses stop two QPs.
        assert_eq!(run.counters.failures, 6 * 4 * 4 - 8 + 3 + 60);
    }
}

/// It has a heap of its own, and stops at a block that is freed twice or by the wrong `free`.
#[test]
fn glibcs_debugging_allocator_gets_its_blocks_back() {
    for options in ["", "--check"] {
        let lab = Lab::new(Stack::Debian).options(options);
        lab.compile("resize", &["tests/clients/programs/resize.c"], "-fno-builtin -libverbs");
        for order in ["$LD_PRELOAD:libc_malloc_debug.so.0", "libc_malloc_debug.so.0:$LD_PRELOAD"] {
            let line = format!("sh -c 'LD_PRELOAD={order} MALLOC_CHECK_=3 ./resize'");
            assert!(lab.run(&line).output.starts_with("done\n"));
        }
    }
}
