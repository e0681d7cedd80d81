//! The suite and the command on Linux's Soft-RoCE. The guest takes a while to boot, so one test
//! runs everything.

use super::command;
use super::connections;
use super::counters::counted;
use super::verdicts::{Exclusion, Plan};
use crate::harness::{Lab, Stack};
use crate::hosts::Guest;
use crate::network::{Family, Host};

/// Linux 6.12, with release 44 of the provider. `tests/conformance/soft-roce.txt` says more of the causes
/// that have numbers.
const EXCLUSIONS: &[Exclusion] = &[
    Exclusion {
        tests: &[
            "protection::a_local_failure_has_its_own_status",
            "protection::a_local_failure_waits_for_the_requests_before_it",
        ],
        symptom: "WR_FLUSH_ERR",
        reason: "a bad lkey flushes its own request, and the unfinished ones before it (cause 1)",
    },
    Exclusion {
        tests: &["raw_memory::a_receive_needs_local_write"],
        symptom: "LOC_QP_OP_ERR",
        reason: "a receive with a bad lkey counts as malformed (cause 2)",
    },
    Exclusion {
        tests: &["protection::a_receive_one_byte_too_short_fails_both_ends"],
        symptom: "REM_OP_ERR",
        reason: "a receive that is too short counts as malformed (cause 3)",
    },
    Exclusion {
        tests: &["waiting::a_flush_counts_as_solicited"],
        symptom: "notified(&b, PATIENCE)",
        reason: "a flush is not solicited (cause 5)",
    },
    Exclusion {
        tests: &[
            "events::an_access_violation_raises_the_responders_event",
            "states::rtr_responds_and_announces_its_first_request",
        ],
        symptom: "an event",
        reason: "it never raises QP_ACCESS_ERR or COMM_EST (causes 6 and 7)",
    },
    Exclusion {
        tests: &["states::the_error_state_flushes_later_receives"],
        symptom: "nothing completed",
        reason: "a receive that is posted in the error state is not flushed (cause 9)",
    },
    Exclusion {
        tests: &["waiting::a_post_to_a_failed_qp_wakes_a_sleeper"],
        symptom: "notified(&a, PATIENCE)",
        reason: "a receive that is posted in the error state is not flushed (cause 9)",
    },
    Exclusion {
        tests: &["datagrams::a_short_receive_fails_alone"],
        symptom: "nothing completed",
        reason: "rxe_resp_check_length drops a datagram that is too long, and keeps the receive",
    },
    Exclusion {
        tests: &["protection::a_misaligned_atomic_is_refused"],
        symptom: "cannot post a send",
        reason: "the provider's validate_send_wr refuses it at the post",
    },
    Exclusion {
        tests: &["windows::a_window_opens_only_its_range"],
        symptom: "left: (2989, Success)",
        reason: "check_rkey checks the range of the window's region, and not of the window",
    },
    Exclusion {
        tests: &["windows::a_receive_names_the_key_that_it_invalidated"],
        symptom: "left: (None, None)",
        reason: "do_complete sets the kernel's flag for an invalidation, which verbs calls IP_CSUM_OK",
    },
    Exclusion {
        tests: &["windows::a_send_invalidates_a_window_only_through_the_qp_that_bound_it"],
        symptom: "left: (2989, Success)",
        reason: "rxe_invalidate_mw does not check the QP",
    },
    Exclusion {
        tests: &["windows::a_send_invalidates_no_other_key"],
        symptom: "left: (2989, Success)",
        reason: "an invalidation that fails stops the responder, but its SEND is acknowledged",
    },
];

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
    let (host, lab) =
        (Host::new(Family::V4, 1), connections::with_examples(Lab::new(Stack::Debian)));
    let plan = Plan::new(&lab, EXCLUSIONS);
    let guest = Guest::boot(&host, &lab);
    tests_move_their_own_number_of_packets(&guest);
    connections::run_on_soft_roce(&guest, &host);
    command::devices_describes_the_nic(&guest);
    command::bench_measures_the_nic(&guest);
    // With CAP_IPC_LOCK, `ulimit -l` would not apply.
    let line = format!("BNXT_RE_NIC=rxe0 setpriv --bounding-set -ipc_lock sh -c '{}'", plan.line());
    let (grown, output) = counted(&guest, &line);
    plan.check(&output);
    assert!(grown["rcvd_pkts"] > 50_000 && grown["retry_exceeded_err"] > 0, "{grown:?}");
}
