//! `bnxt-re devices` and `bnxt-re bench` on Soft-RoCE.

use super::counters::counted;
use crate::hosts::Guest;
use serde_json::{Value, json};

fn json_of(guest: &Guest, line: &str) -> Value {
    serde_json::from_str(&guest.run(line)).unwrap()
}

pub fn devices_describes_the_nic(guest: &Guest) {
    let text = guest.run("./bnxt-re devices");
    assert!(text.starts_with("bnxt_re0\n") && text.contains("This machine also has rxe0:1."));
    let text = guest.run("BNXT_RE_NIC=rxe0 BNXT_RE_GID_INDEX=2 ./bnxt-re devices");
    assert!(text.starts_with("rxe0\n") && text.contains("GID 2  RoCE v2  2001:db8::2  (chosen)"));

    let all = json_of(guest, "./bnxt-re devices --all --json");
    let (emulated, real) = (&all[0], &all[1]);
    assert_eq!(
        json!([emulated["emulated"], real["emulated"], real["name"]]),
        json!([true, false, "rxe0"])
    );
    let port = &real["port"];
    assert_eq!(
        json!([port["link_layer"], port["netdev"], port["gid_index"]]),
        json!(["ethernet", "eth0", 1])
    );
    assert_eq!(
        port["gids"][1],
        json!({ "index": 1, "gid": "::ffff:192.0.2.2", "type": "RoCE v2" })
    );
    assert_eq!(
        real["features"],
        json!({ "atomics": "device", "ordered_writes": false, "windows_1": true, "windows_2": true })
    );
    assert_eq!(json!([real["limits"]["max_sge"], real["limits"]["max_inline"]]), json!([32, 512]));
    assert_eq!(
        json_of(guest, "BNXT_RE_NIC=absent0 ./bnxt-re devices --json --nic rxe0:1"),
        json!([real])
    );
}

pub fn bench_measures_the_nic(guest: &Guest) {
    let (grown, output) =
        counted(guest, "BNXT_RE_NIC=rxe0 ./bnxt-re bench --size 8 --seconds 0.01 --json");
    let reports: Vec<Value> =
        output.lines().map(|line| serde_json::from_str(line).unwrap()).collect();
    let cases: Value =
        reports.iter().map(|it| json!([it["operation"], it["memory"], it["nics"]])).collect();
    let expected =
        ["send", "write", "read", "cas", "faa"].map(|it| json!([it, "ordinary", ["rxe0"]]));
    assert_eq!(cases, json!(expected));
    // Each case has at least two groups of 32 round trips.
    assert!(grown["rcvd_pkts"] >= 5 * 2 * 64, "{grown:?}");

    let (grown, _) =
        counted(guest, "./bnxt-re bench write --nic rxe0,rxe0:1 --size 64K --seconds 0.01");
    assert!(grown["rcvd_pkts"] >= 4 * 16, "{grown:?}");
    let refusal = guest.run("! ./bnxt-re bench read --nic rxe0 --memory device");
    assert!(refusal.contains("only the emulator has device memory"));
}
