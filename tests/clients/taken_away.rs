//! Registered memory that the program has unmapped or protected fails requests, not the process.

use crate::conformance::HARNESS;
use crate::harness::{Lab, Stack};

#[test]
fn lost_memory_gives_error_completions() {
    for (stack, driver) in [(Stack::Debian, ""), (Stack::Conda, "--driver stock")] {
        let lab = Lab::new(stack).options(driver);
        let sources = [HARNESS, &["tests/clients/programs/taken_away.c"]].concat();
        lab.compile("taken_away", &sources, "-libverbs");
        let run = lab.run("./taken_away");
        assert!(run.output.ends_with("8 passed, 0 failed, 0 skipped\n"), "{}", run.output);
        // Six kinds of request on four kinds of loss at four lengths, less the eight that only
        // read. Three more are about signals, and the 60 that the responder refuses stop two QPs.
        assert_eq!(run.counters.failures, 6 * 4 * 4 - 8 + 3 + 60);
    }
}
