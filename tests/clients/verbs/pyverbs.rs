//! rdma-core 44's own suite. It turns a refusal into a skip, so the passing tests are pinned.

use crate::harness::{Lab, Stack, source};

const UNPACK: &str = "sh -c 'cp -r /usr/share/doc/rdma-core/tests . && gunzip tests/*.gz'";

#[test]
fn the_pinned_tests_pass_and_none_fails() {
    let lab = Lab::new(Stack::Debian);
    lab.run(UNPACK);
    std::fs::copy(source("tests/clients/verbs/pyverbs-each.py"), lab.path().join("each.py"))
        .unwrap();
    let finished = lab.run("python3 each.py --dev bnxt_re0 --gid 3");
    let passed = finished.output.lines().filter_map(|line| line.strip_prefix("pass tests."));
    let mut passed: Vec<_> = passed.collect();
    passed.sort_unstable();
    assert_eq!(passed, include_str!("pyverbs-passing.txt").lines().collect::<Vec<_>>());
    let served = finished.counters.served;
    assert!(served.sends > 0 && served.writes > 0 && served.reads > 0 && served.atomics > 0);
}
