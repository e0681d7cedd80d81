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
    // By the whole path, by `openat`, by a relative one, by `fopen`, and by the tree's own.
    let script = format!(
        "{}; mkdir own; echo own >own/tx_send_req; cat own/tx_send_req
        cat /sys/class/infiniband/bnxt_re?/ports/1/hw_counters/tx_send_req
        grep -rh --include tx_send_req . /sys/class/infiniband/bnxt_re1/ports
        cd /sys/class/infiniband/bnxt_re1/ports/1/counters; cat ../hw_counters/tx_send_req
        sed -n p port_xmit_packets; cat $(/bin/pwd -P)/port_xmit_packets",
        crate::pingpong::both_ends(port, "-d bnxt_re1 -n 25")
    );
    let finished = lab.run(&format!("sh -ec '{script}'"));
    assert!(finished.output.ends_with("\nown\n0\n50\n50\n50\n50\n50\n"));
    assert_eq!(finished.counters.requested.sends, 50);
}

#[test]
fn a_port_that_a_rule_has_taken_down_shows_so() {
    let lab = Lab::new(Stack::Debian).options("--devices 2 --fault port=down,device=bnxt_re1");
    let script = "show() { (cd /sys/class/infiniband; echo $(cat */ports/1/*state)); }
        fault() { ./bnxt-re fault $1 >/dev/null; show; }
        show; mkfifo news; ibv_asyncwatch -d bnxt_re1 >news & exec <news; read opened
        show; fault --clear; fault port=down; fault port=up; kill -9 $!; wait; show";
    let up = "5: LinkUp 4: ACTIVE";
    let lines = [false, false, true, false, true, false]
        .map(|is_up| format!("{up} {}", if is_up { up } else { "3: Disabled 1: DOWN" }));
    let output = lab.run(&format!("sh -ec '{script}'")).output;
    assert_eq!(Vec::from_iter(output.lines().filter(|it| !it.starts_with("bnxt-re:"))), lines);
}
