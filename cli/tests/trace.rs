//! `bnxt-re run --trace` around the demo. Verbs programs are in `tests/clients`.

#[allow(dead_code)]
#[path = "../../tests/support/traces.rs"]
mod traces;

use std::path::Path;
use std::process::Command;
use traces::Timeline;

/// Runs a script in which `$B` is the command, and gives its status and standard error.
fn shell(folder: &Path, script: &str) -> (i32, String) {
    let mut command = Command::new("sh");
    command.args(["-c", script]).current_dir(folder).env("B", env!("CARGO_BIN_EXE_bnxt-re"));
    let output = command.output().unwrap();
    (output.status.code().unwrap(), String::from_utf8(output.stderr).unwrap())
}

#[test]
fn arrows_cross_from_one_process_to_the_other() {
    let folder = tempfile::tempdir().unwrap();
    let script = r#""$B" run --private --trace t.json -- "$B" demo"#;
    assert_eq!(shell(folder.path(), script), (0, String::new()));
    let trace = Timeline::read(&folder.path().join("t.json"));
    for (from, to) in [
        ("SEND WQE", "RC_RECEIVE CQE"),
        ("RDMA_READ WQE", "RDMA_READ served"),
        ("FETCH_AND_ADD WQE", "FETCH_AND_ADD served"),
        ("RDMA_WRITE WQE", "RDMA_WRITE refused"),
    ] {
        let [(tail, head)] = trace.between(from, to)[..] else { panic!("{from} to {to}") };
        assert_ne!(tail["pid"], head["pid"]);
    }
}

#[test]
fn it_says_what_went_wrong() {
    let folder = tempfile::tempdir().unwrap();
    for (options, status, reason) in [
        (r#"--trace t --trace-limit 4KiB -- "$B" demo"#, 0, "cut short at its size limit"),
        ("--trace t -- sh -c 'exit 3'", 3, "the trace is empty"),
        ("--trace no/such/t -- touch ran", 1, "cannot write no/such/t"),
        ("--trace t --trace-limit 9 -- touch ran", 1, "at least 4096 bytes, not 9"),
        ("--trace t --trace-limit lots -- touch ran", 2, "'lots'"),
        ("--trace-payloads -- touch ran", 2, "--trace <FILE>"),
        (r#"-- env BNXT_RE_TRACE=t "$B" demo"#, 1, "cannot record in t"),
    ] {
        let (code, complaint) = shell(folder.path(), &format!(r#""$B" run --private {options}"#));
        assert!(code == status && complaint.contains(reason), "{options}: {code}, {complaint}");
    }
    assert!(!folder.path().join("ran").exists());
}
