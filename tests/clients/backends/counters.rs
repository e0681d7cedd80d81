//! Soft-RoCE's own packet counters.

use crate::hosts::Guest;
use std::collections::BTreeMap;

/// How much each of the kernel's counters for `rxe0` grows while a line runs, and the line's output.
pub fn counted(guest: &Guest, line: &str) -> (BTreeMap<String, u64>, String) {
    let read = || -> BTreeMap<String, u64> {
        let text = guest.run(
            "cd /sys/class/infiniband/rxe0/ports/1/hw_counters && echo 0 >lifespan && grep . *",
        );
        let pairs = text.lines().filter_map(|line| line.split_once(':'));
        pairs.map(|(name, value)| (name.into(), value.parse().unwrap())).collect()
    };
    let (before, output) = (read(), guest.run(line));
    (
        read().into_iter().map(|(name, value)| (name.clone(), value - before[&name])).collect(),
        output,
    )
}
