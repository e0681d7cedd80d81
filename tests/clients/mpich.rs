//! MPICH, over each of its two network modules.

use crate::harness::{Lab, Stack};
use bnxt_re::Counters;

/// Runs four ranks, which would otherwise use shared memory.
fn run(module: &str, variables: &[(&str, &str)]) -> Counters {
    let lab =
        Lab::new(Stack::Mpich).env("MPIR_CVAR_CH4_NETMOD", module).env("MPIR_CVAR_NOLOCAL", 1);
    let lab = variables.iter().fold(lab, |lab, (name, value)| lab.env(name, value));
    lab.compile_mpi();
    let finished = lab.run("mpiexec -n 4 ./mpi");
    assert_eq!(finished.output.matches("of 4 is right").count(), 4);
    finished.counters
}

#[test]
fn over_libfabric() {
    let counters = run("ofi", &[("FI_PROVIDER", "verbs;ofi_rxm")]);
    assert!(counters.requested.bytes > 32 << 20 && counters.served.reads > 0);
}

#[test]
fn over_ucx() {
    let variables = [("UCX_TLS", "rc_verbs,ud_verbs,self"), ("UCX_NET_DEVICES", "bnxt_re0:1")];
    let counters = run("ucx", &variables);
    assert!(counters.requested.bytes > 32 << 20 && counters.served.sends > 100);
}
