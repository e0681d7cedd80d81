//! UCX on its verbs transports, alone and under Open MPI.

use crate::harness::{Lab, Stack, free_port};
use bnxt_re::Traffic;

/// With no other transport allowed, shared memory cannot carry the traffic.
pub fn lab(stack: Stack, transports: &str) -> Lab {
    Lab::new(stack).env("UCX_TLS", transports).env("UCX_NET_DEVICES", "bnxt_re0:1")
}

/// The request counters of both ends of `ucx_perftest`.
pub fn perftest(lab: Lab, test: &str) -> Traffic {
    // 1.22's strong fence READs address 0 with a key that UCX makes only for Mellanox's devices.
    let (lab, port) = (lab.env("UCX_FENCE_MODE", "weak"), free_port());
    let server = lab.start(&format!("ucx_perftest -p {port}")).listening_on(port);
    let client = lab.run(&format!("ucx_perftest 127.0.0.1 -p {port} -n 100 -w 10 -t {test}"));
    let mut counters = server.finish().counters;
    counters += client.counters;
    counters.requested
}

#[test]
fn perftest_on_rc() {
    for stack in Stack::BOTH {
        let run = |test| perftest(lab(stack, "rc_verbs,ud_verbs"), test);
        assert!(run("tag_lat -s 8").sends >= 200);
        assert!(run("tag_bw -s 1048576").bytes >= 100 << 20);
        assert!(run("ucp_put_bw -s 4096").writes >= 100);
        assert!(run("ucp_get -s 65536").reads >= 100);
    }
}

#[test]
fn perftest_on_ud() {
    for stack in Stack::BOTH {
        assert!(perftest(lab(stack, "ud_verbs"), "tag_bw -s 65536").bytes >= 100 << 16);
    }
}

/// Without the last two, Open MPI takes UCX only for Mellanox's devices.
pub const FOR_OPEN_MPI: &str =
    "--mca pml ucx --mca osc ucx --mca opal_common_ucx_tls any --mca opal_common_ucx_devices any";

pub fn open_mpi(lab: Lab) {
    let finished = lab.run_mpi(FOR_OPEN_MPI);
    assert!(finished.counters.requested.bytes > 32 << 20 && finished.counters.served.sends > 100);
}

#[test]
fn open_mpi_4() {
    open_mpi(lab(Stack::Debian, "rc_verbs,ud_verbs,self"));
}

#[test]
fn open_mpi_5() {
    open_mpi(lab(Stack::Conda, "rc_verbs,ud_verbs,self"));
}

#[test]
fn openshmem_fences_order_puts_and_atomics() {
    let lab = lab(Stack::Conda, "rc_verbs,ud_verbs,self");
    lab.compile("shmem", &["tests/clients/programs/shmem.c"], "-loshmem -lmpi");
    let finished = lab.run(&format!("oshrun -n 2 --oversubscribe {FOR_OPEN_MPI} ./shmem"));
    assert_eq!(finished.output.matches("of 2 is right").count(), 2);
    let counters = finished.counters;
    assert!(counters.requested.writes >= 24 && counters.requested.bytes > 6 << 20);
    assert_eq!(counters.failures, 0);
}

#[test]
fn the_users_choice_of_fence_is_kept() {
    let line = "sh -c 'echo $OSHMEM_UCX_FENCE_MODE/$OMPI_MCA_spml_ucx_strong_sync/$UCX_FENCE_MODE'";
    for (name, value, seen) in [
        ("UCX_TLS", "all", "weak/3/"),
        ("UCX_FENCE_MODE", "strong", "/3/strong"),
        ("OSHMEM_UCX_FENCE_MODE", "auto", "auto/3/"),
        ("OMPI_MCA_spml_ucx_strong_sync", "0", "/0/"),
    ] {
        assert_eq!(Lab::new(Stack::Debian).env(name, value).run(line).output.trim(), seen);
    }
}
