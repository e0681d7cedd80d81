//! The suite and the command on Linux's Soft-RoCE. The guest takes a while to boot, so one test
//! runs everything.

use super::command;
use super::counters::counted;
use super::verdicts::{Exclusion, Plan};
use crate::harness::{Lab, Stack};
use crate::hosts::Guest;
use crate::network::{Family, Host};

/// The numbers are those of the causes in `tests/conformance/soft-roce.txt`.
const EXCLUSIONS: &[Exclusion] = &[];

fn tests_move_their_own_number_of_packets(guest: &Guest) {
    let cases: [(&str, &[(&str, u64)]); 3] = [
        (
            "datagrams::a_burst_is_not_lost_while_receives_last",
            &[("sent_pkts", 2000), ("rcvd_pkts", 2000), ("rdma_recvs", 2000)],
        ),
        // Each of 100 atomics has a response.
        (
            "transfers::reads_beyond_the_read_depth_wait_their_turn",
            &[("sent_pkts", 200), ("rcvd_pkts", 200)],
        ),
        // Three SENDs are tried 1, 3 and 7 times.
        (
            "retries::rnr_retries_run_out_and_spare_the_responder",
            &[("send_rnr_err", 11), ("rcvd_rnr_err", 11), ("retry_rnr_exceeded_err", 3)],
        ),
    ];
    for (test, expected) in cases {
        let (grown, _) = counted(guest, &format!("BNXT_RE_NIC=rxe0 ./backends --exact {test}"));
        expected
            .iter()
            .for_each(|&(name, count)| assert_eq!(grown[name], count, "{test}: {grown:?}"));
    }
}

#[test]
fn the_suite_and_the_command_work() {
    let (host, lab) = (Host::new(Family::V4, 1), Lab::new(Stack::Debian));
    let plan = Plan::new(&lab, EXCLUSIONS);
    let guest = Guest::boot(&host, &lab);
    tests_move_their_own_number_of_packets(&guest);
    command::devices_describes_the_nic(&guest);
    command::bench_measures_the_nic(&guest);
    // With CAP_IPC_LOCK, `ulimit -l` would not apply.
    let line = format!("BNXT_RE_NIC=rxe0 setpriv --bounding-set -ipc_lock sh -c '{}'", plan.line());
    let (grown, output) = counted(&guest, &line);
    plan.check(&output);
    assert!(grown["rcvd_pkts"] > 50_000 && grown["retry_exceeded_err"] > 0, "{grown:?}");
}
