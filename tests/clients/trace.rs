//! `--trace` on verbs programs, with our driver and with Broadcom's.

#[path = "../support/traces.rs"]
pub mod traces;

use crate::harness::{Lab, Stack, free_port};
use crate::pingpong::both_ends;
use traces::Timeline;

#[test]
fn every_message_of_a_pingpong_has_its_arrow() {
    for (stack, options) in [
        (Stack::Debian, "--driver native"),
        (Stack::Debian, "--driver stock"),
        (Stack::Conda, "--driver stock --profile thor2"),
    ] {
        let lab = Lab::new(stack).options(options).options("--trace t.json");
        lab.run(&format!("sh -c '{}'", both_ends(free_port(), "-n 200")));
        let trace = Timeline::read(&lab.path().join("t.json"));
        let arrows = trace.between("SEND WQE", "RC_RECEIVE CQE");
        assert_eq!((arrows.len(), trace.named("SQ doorbell").len()), (400, 400), "{options}");
        assert!(arrows.iter().all(|(tail, head)| tail["pid"] != head["pid"]));
        assert_eq!(trace.between("SEND WQE", "REQUESTER CQE").len(), 400);
        assert_eq!(trace.between("RECEIVE WQE", "RC_RECEIVE CQE").len(), 400);
    }
}

#[test]
fn a_killed_process_loses_nothing() {
    let (lab, port) = (Lab::new(Stack::Debian).options("--trace t.json"), free_port());
    let listening = format!("grep -qs \":{port:04X} 0*:0000 0A\" /proc/net/tcp /proc/net/tcp6");
    let server = format!("ibv_rc_pingpong -g 3 -r 321 -p {port}");
    lab.run(&format!(
        "sh -c '{server} & until {listening}; do sleep 0.05; done; kill -9 $!; wait'"
    ));
    assert_eq!(Timeline::read(&lab.path().join("t.json")).named("RECEIVE WQE").len(), 321);
}
