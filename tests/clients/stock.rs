//! Broadcom's own provider on our device: a check of the emulator by a driver that we did not
//! write.

use crate::conformance;
use crate::harness::{Lab, Stack, free_port};

/// The conformance cases that release 65 does not pass: how each one's line starts, and why.
const KNOWN: &[(&str, &str)] = &[
    ("skip window_binds_that_are_refused", "it has no memory windows"),
    (
        "FAIL ud_send_without_an_address_handle: expected ibv_post_send",
        "the provider drops its own error for a null address handle",
    ),
    (
        "FAIL builder_refuses_too_much_inline_data: expected too much inline data",
        "its ibv_wr_set_inline_data_list does not check the QP's limit",
    ),
    ("skip extended_poll_stops_at_the_last_entry", "it has no extended CQs"),
    (
        "FAIL qp_size_limits: expected a failed ibv_create_qp() to set errno",
        "it refuses a QP that is too large without setting errno",
    ),
    (
        "FAIL inline_lengths_that_overflow: expected a normal exit, got Segmentation fault",
        "it sums lengths in 32 bits, and then copies them in full",
    ),
    ("FAIL posting_errors_are_positive: expected try_receive", "it takes a receive in RESET"),
    ("FAIL post_send_before_rts: expected a send in RTR", "it takes a send in RTR"),
    ("FAIL post_recv_in_reset: expected a receive in RESET", "it takes a receive in RESET"),
];

/// A poll that meets a terminal CQE puts the QP on its other CQ's flush list, which a racing
/// `ibv_destroy_qp` may have cleaned already. The provider then crashes on the freed QP. It also
/// takes the two CQs' locks in either order. So this case passes only most of the time.
const RACY: &str = "FAIL destroy_qps_while_their_cqs_are_polled: expected a";

/// Release 44 cannot drive Thor2.
const PAIRINGS: [(Stack, &str); 3] =
    [(Stack::Debian, "thor"), (Stack::Conda, "thor"), (Stack::Conda, "thor2")];

fn lab(stack: Stack, profile: &str) -> Lab {
    Lab::new(stack).options(&format!("--driver stock --profile {profile}"))
}

fn only_the_known_cases_fall_short(profile: &str) {
    let lab = lab(Stack::Conda, profile).env("SEMANTICS_TIME_LIMIT", 60);
    let (mut others, finished) = conformance::verdicts(&lab);
    others.retain(|other| !other.starts_with(RACY));
    for (line, reason) in KNOWN.iter() {
        assert!(others.iter().any(|other| other.starts_with(line)), "no longer true: {reason}");
    }
    assert_eq!(others.len(), KNOWN.len(), "{others:#?}");
    let served = finished.counters.served;
    assert!([served.sends, served.writes, served.reads, served.atomics].iter().all(|&n| n > 0));
}

#[test]
fn conformance_on_thor() {
    only_the_known_cases_fall_short("thor");
}

#[test]
fn conformance_on_thor2() {
    only_the_known_cases_fall_short("thor2");
}

#[test]
fn doorbells_commands_and_events() {
    let lab = lab(Stack::Conda, "thor");
    conformance::compile(&lab, &["tests/clients/programs/uverbs.c"]);
    let (others, finished) = conformance::run(&lab);
    assert!(others.is_empty(), "{others:#?}");
    assert!(finished.counters.served.sends > 600);
}

#[test]
fn pingpongs() {
    for (stack, profile) in PAIRINGS {
        let lab = lab(stack, profile);
        // Two busy-polling processes starve the progress threads, so only the runs that sleep on
        // events are long enough to wrap the rings.
        let runs = |kind| [(kind, "", 20), (kind, "-e", 320)];
        for (kind, events, count) in ["rc", "ud", "srq"].into_iter().flat_map(runs) {
            let port = free_port();
            let line = format!("ibv_{kind}_pingpong -g 3 -c -r 32 -n {count} -p {port} {events}");
            let server = lab.start(&line).listening_on(port);
            for end in [lab.run(&format!("{line} 127.0.0.1")), server.finish()] {
                assert!(!end.output.contains("invalid data"));
                // The SRQ tool overshoots, by less than one message for each of its 16 QPs.
                let expected = count..count + if kind == "srq" { 16 } else { 1 };
                assert!(expected.contains(&end.counters.requested.sends), "{line}");
                assert!(expected.contains(&end.counters.served.sends), "{line}");
            }
        }
    }
}

#[test]
fn rping_with_a_warning_where_the_addend_is_misplaced() {
    for (stack, profile) in PAIRINGS {
        let lab = lab(stack, profile);
        let server = lab.start("rping -s -V -C 20 -a 127.0.0.1").listening_on_cm(&lab);
        let client = crate::rdma_cm::call_with_rping(&lab, stack, "-a 127.0.0.1");
        let asked = server.finish().counters.requested;
        assert_eq!((asked.reads, asked.writes, client.counters.requested.sends), (20, 20, 40));
        assert_eq!(client.output.contains("addend"), stack == Stack::Debian);
    }
}

#[test]
fn an_old_provider_is_refused_thor2() {
    let finished = lab(Stack::Debian, "thor2").start("ibv_devinfo").wait();
    assert!(!finished.status.success() && finished.output.contains("too old to drive thor2"));
    assert_eq!(finished.counters.requested, Default::default());
}
