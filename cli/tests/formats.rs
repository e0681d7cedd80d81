//! Fault files and `--stats` JSON in their first documented form, which users' scripts depend on.

use serde_json::Value;
use std::fs;
use std::process::Command;
use tempfile::TempDir;

/// Every key, and every form of value.
const FAULTS: &str = r#"
seed = 7
chaos = 8
fault = [
    { on = "ibv_reg_mr", nth = 3, errno = "ENOMEM" },
    { on = "IBV_WR_SEND_WITH_IMM", every = 5, nth_qp = 2, status = "IBV_WC_RETRY_EXC_ERR" },
    { on = "recv", probability = 0.5, qp = 9, rnr = 3 },
    { on = "read", device = "bnxt_re1", rank = 1, pid = 311, delay = "5ms" },
    { bandwidth = "100MB/s" },
    { bandwidth = "1Gbps" },
    { port = "down", after = "1s", for = "2s" },
    { port = "up" },
    { partition = ["rank0", "rank2"] },
    { partition = ["bnxt_re1", "pid311"] },
    { fatal = true },
    { drop = "1%" },
    { on = "packet", duplicate = true },
    { on = "ack", reorder = true },
    { on = "write", corrupt = true },
]
"#;

const TRAFFIC: [&str; 5] = ["sends", "writes", "reads", "atomics", "bytes"];
const COUNTS: &str = "direct inlet_writes rnr_naks_received rnr_naks_sent retries \
    datagrams_dropped packets_sent packets_received packets_rejected failures wakeups";

/// The messages of `bnxt-re run`, which must succeed.
fn run(folder: &TempDir, arguments: &[&str]) -> String {
    let mut command = Command::new(env!("CARGO_BIN_EXE_bnxt-re"));
    let output = command.args(["run", "--private"]).args(arguments).current_dir(folder).output();
    let output = output.unwrap();
    let messages = String::from_utf8(output.stderr).unwrap();
    assert!(output.status.success(), "{messages}");
    messages
}

#[test]
fn a_fault_file_of_the_first_version_opens() {
    let folder = TempDir::new().unwrap();
    fs::write(folder.path().join("faults.toml"), FAULTS).unwrap();
    let messages = run(&folder, &["--faults", "faults.toml", "true"]);
    assert!(messages.contains("seed=7") && messages.contains("chaos with seed 8"), "{messages}");
    assert_eq!(messages.matches("never fired").count(), FAULTS.matches('{').count());
}

#[test]
fn stats_have_every_field_of_the_first_version() {
    let folder = TempDir::new().unwrap();
    run(&folder, &["--stats", "stats.json", env!("CARGO_BIN_EXE_bnxt-re"), "demo"]);
    let stats = fs::read(folder.path().join("stats.json")).unwrap();
    let stats: Value = serde_json::from_slice(&stats).unwrap();
    for counters in [&stats["total"], &stats["devices"]["bnxt_re0"]] {
        for side in ["requested", "served"] {
            TRAFFIC.iter().for_each(|it| assert!(counters[side][it].is_u64(), "{side}.{it}"));
        }
        COUNTS.split(' ').for_each(|it| assert!(counters[it].is_u64(), "{it}: {counters}"));
        assert!(counters["requested"]["bytes"].as_u64() > Some(0));
    }
}
