//! Gloo's verbs transport. It sends before its peer is ready, and counts on retries.

use crate::harness::{Lab, Stack};

#[test]
fn allreduce_on_three_ranks() {
    let lab = Lab::new(Stack::Debian);
    lab.compile("allreduce", &["tests/clients/programs/gloo.cc"], "-lgloo -libverbs");
    for rank in [0, 1, 2].map(|rank| lab.start(&format!("./allreduce {rank} 3"))) {
        let requested = rank.finish().counters.requested;
        assert!(requested.writes >= 10 && requested.bytes > 10 << 20);
    }
}
