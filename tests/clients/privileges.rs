//! Limits that depend on privilege: none is enforced, and `--check` warns of each by name.

use crate::conformance;
use crate::harness::{Lab, Stack};

#[test]
fn each_limit_is_named_with_either_driver() {
    for driver in ["native", "stock"] {
        let lab = Lab::new(Stack::Debian).options(&format!("--check --driver {driver}"));
        conformance::compile(&lab, &["tests/clients/programs/privileged.c"]);
        let run = |case| lab.run(&format!("./cases {case}")).output;
        assert!(!run("stays_within_the_limit").contains("warning"));
        let over = "brings the pinned memory to 68 KiB, and RLIMIT_MEMLOCK is 64 KiB";
        assert!(run("straddles_a_page").contains(over));
        assert!(run("registers_on_two_contexts").contains(over));
        assert!(run("makes_a_large_cq").contains("warning: CQ 0x0 brings the pinned memory"));
        assert!(run("sets_a_controlled_qkey").contains("has 0x80010000, a controlled Q_Key"));
    }
}

/// These take root.
mod surroundings {
    use crate::harness::{Lab, Stack, sanitize};

    #[test]
    fn the_broker_stays_out_of_a_programs_children() {
        let lab = Lab::new(Stack::Debian);
        lab.compile("orphans", &["tests/clients/programs/orphans.c"], "-libverbs");
        for line in ["./orphans unshared", "./orphans subreaper", "unshare -pf ./orphans init"] {
            let mut command = std::process::Command::new("timeout");
            command.args(format!("60 ./bnxt-re run --private -- {line}").split(' '));
            sanitize(command.current_dir(lab.path()));
            let output = command.output().unwrap();
            assert!(output.status.success(), "{line}: {}", String::from_utf8_lossy(&output.stderr));
        }
    }
}
