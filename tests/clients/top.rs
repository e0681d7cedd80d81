//! `bnxt-re top` on a verbs program that hangs, with our driver and with Broadcom's.

use crate::harness::{Lab, Stack};
use serde_json::Value;

fn report_on_a_hang(stack: Stack, options: &str) -> (String, Value) {
    let lab = Lab::new(stack).options(options);
    lab.compile("hang", &["tests/clients/programs/hang.c"], "-libverbs");
    let mut report = Value::Null;
    let hang = lab.start("./hang").until("hang", |_| {
        let output = lab.run("./bnxt-re top --json --interval 0.2").output;
        report = serde_json::from_str(&output).unwrap();
        report["waits"][0]["reason"] == "no_receive" && report["qps"][0]["sends"]["used"] == 8
    });
    hang.stop();
    let (sender, receiver) = (&report["qps"][0], &report["qps"][1]);
    assert_eq!((&sender["peer"], &sender["peer_pid"]), (&receiver["qp"], &receiver["pid"]));
    assert_ne!(sender["pid"], receiver["pid"]);
    assert_eq!(receiver["receives"]["used"], 0);
    assert_eq!(receiver["recv_cq"]["used"], 4);
    (report["waits"][0]["text"].as_str().unwrap().into(), receiver["recv_cq"]["exact"].clone())
}

#[test]
fn a_hang_on_our_driver() {
    let (words, is_exact) = report_on_a_hang(Stack::Debian, "");
    assert!(words.contains("has none posted and has not polled 4 completions"), "{words}");
    assert_eq!(is_exact, true);
}

#[test]
fn a_hang_on_the_stock_provider() {
    for (stack, profile) in [(Stack::Debian, "thor"), (Stack::Conda, "thor2")] {
        let options = format!("--driver stock --profile {profile}");
        let (words, is_exact) = report_on_a_hang(stack, &options);
        assert!(words.contains("its SEND and 7 more: it waits for a receive at QP"), "{words}");
        assert_eq!(is_exact, false);
    }
}
