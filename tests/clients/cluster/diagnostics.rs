//! `top`, `--trace`, `--pcap`, `--timeout` and the explanations, across hosts.

use super::{json, lab, pingpong, run, start};
use crate::trace::traces::Timeline;

#[test]
fn a_trace_has_arrows_between_hosts() {
    let lab = lab("--hosts 2 --trace t.json");
    run(&lab, &pingpong("host1", 0));
    let trace = Timeline::read(&lab.path().join("t.json"));
    let arrows = trace.between("SEND WQE", "RC_RECEIVE CQE");
    assert_eq!(arrows.len(), 200);
    assert!(arrows.iter().all(|(tail, head)| tail["pid"] != head["pid"]));
    assert!(json(&lab, "t.json").to_string().contains("ibv_rc_pingpong on host1"));
}

#[test]
fn a_capture_has_each_packet_once() {
    let cluster = lab("--hosts 2 --pcap c.pcap");
    let sent = run(&cluster, &pingpong("host1", 0)).counters.packets_sent;
    let path = cluster.path().join("c.pcap");
    let sources = lab("").run(&format!("tshark -r {} -T fields -e ip.src", path.display())).output;
    let from = ["198.18.0.1", "198.18.0.2"].map(|address| sources.matches(address).count() as u64);
    assert!(from[0] >= 100 && from[1] >= 100, "{from:?}");
    assert_eq!(from[0] + from[1], sent);
}

#[test]
fn top_and_a_timeout_name_the_hosts() {
    let lab = lab("--hosts 3 --timeout 5s");
    let finished = start(
        &lab,
        "bnxt-re on host2 -- ibv_rc_pingpong -g 3 -e -n 999999999 &
        await listens host2 18515
        bnxt-re on host1 -- ibv_rc_pingpong -g 3 -e -n 999999999 host2 &
        is_connected() { bnxt-re top --json --interval 0.1 >top.json; (($(grep -c RTS top.json) == 2)); }
        await is_connected
        bnxt-re on host2 -- ibv_rc_pingpong -r 999999 -p 1 || :
        bnxt-re fault on=send delay=60s host=host1
        wait",
    )
    .wait();
    assert_eq!(finished.status.code(), Some(124));
    let qps = &json(&lab, "top.json")["qps"];
    assert_ne!(qps[0]["host"], qps[1]["host"]);
    assert_eq!((&qps[0]["peer_pid"], &qps[1]["peer_pid"]), (&qps[1]["pid"], &qps[0]["pid"]));
    let has_line = |words: [&str; 2]| {
        finished.output.lines().any(|line| words.iter().all(|word| line.contains(word)))
    };
    assert!(has_line(["on host1", "on host2"]), "no wait names both ends");
    assert!(has_line(["bnxt_re0 of process", " on host2: "]), "no explanation names its host");
}
