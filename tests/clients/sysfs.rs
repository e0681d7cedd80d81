//! What programs find in `/sys` and `/dev`.

use crate::harness::{Lab, Stack, free_port};

#[test]
fn every_device_is_listed() {
    let lab = Lab::new(Stack::Debian).options("--devices 2");
    assert_eq!(lab.run("ls /sys/class/infiniband").output, "bnxt_re0\nbnxt_re1\n");
    assert_eq!(lab.run("ls /dev/infiniband").output, "rdma_cm\nuverbs0\nuverbs1\n");
}

#[test]
fn the_files_work_through_each_form_of_libc_call() {
    let lab = Lab::new(Stack::Debian);
    for flags in ["-U_FORTIFY_SOURCE", "-D_FORTIFY_SOURCE=2 -D_FILE_OFFSET_BITS=64"] {
        lab.compile("hooks", &["tests/clients/programs/hooks.c"], flags);
        lab.run("./hooks");
    }
}

#[test]
fn counters_are_live_and_kept_for_each_device() {
    let (lab, port) = (Lab::new(Stack::Debian).options("--devices 2"), free_port());
    let script = format!(
        "{}; cd /; cat /sys/class/infiniband/bnxt_re?/ports/1/hw_counters/tx_send_req",
        crate::pingpong::both_ends(port, "-d bnxt_re1 -n 25")
    );
    let finished = lab.run(&format!("sh -ec '{script}'"));
    assert!(finished.output.ends_with("\n0\n50\n"));
    assert_eq!(finished.counters.requested.sends, 50);
}
