//! The options for test runners: `--require-rdma` and `--timeout`.

use bnxt_re::{Access, Device, Fabric, Request};
use nix::sys::signal::kill;
use nix::unistd::Pid;
use serde_json::Value;
use std::fs;
use std::process::Command;
use std::time::Duration;
use tempfile::TempDir;

const PATIENCE: Duration = Duration::from_secs(60);
const ROLE: &str = "RUNNERS_TEST_ROLE";

/// The program that the other tests launch. Without a role, it only sends.
#[test]
fn program() {
    let role = std::env::var(ROLE).ok();
    let device = if role.is_some() { Device::open() } else { Device::private() };
    let pd = device.unwrap().alloc_pd().unwrap();
    let (mut a, mut b) = pd.connected_pair().unwrap();
    if role.as_deref() == Some("idle") {
        return;
    }
    b.post_recv(0, pd.buffer(8).unwrap()).unwrap();
    a.post_send(Request::send(b"hello").unsignalled()).unwrap();
    assert_eq!(b.recv_cq().wait(PATIENCE).unwrap().ok().unwrap().data(), b"hello");
    if role.as_deref() == Some("hang") {
        let (mut c, _d) = pd.connected_pair().unwrap();
        let closed = pd.region(8, Access::REMOTE_READ).unwrap();
        c.post_send(Request::write(b"refused", closed.remote())).unwrap();
        a.post_send(Request::send(b"unwanted")).unwrap();
        std::thread::sleep(PATIENCE);
    }
}

struct Outcome {
    code: Option<i32>,
    errors: String,
    folder: TempDir,
}

/// Runs a script, in which `$B` is the command and `$P ROLE` the program.
fn run(script: &str) -> Outcome {
    let folder = TempDir::new().unwrap();
    let program = format!("{ROLE}=$1 exec '{}' --exact program", exe());
    fs::write(folder.path().join("program"), program).unwrap();
    let mut shell = Command::new("sh");
    shell.args(["-c", script]).current_dir(&folder).env_clear();
    shell.env("PATH", std::env::var_os("PATH").unwrap()).env("P", "sh ./program");
    let output = shell.env("B", env!("CARGO_BIN_EXE_bnxt-re")).output().unwrap();
    Outcome {
        code: output.status.code(),
        errors: String::from_utf8(output.stderr).unwrap(),
        folder,
    }
}

fn exe() -> String {
    std::env::current_exe().unwrap().display().to_string()
}

impl Outcome {
    #[track_caller]
    fn is(&self, code: i32, parts: &[&str]) -> &Self {
        assert_eq!(self.code, Some(code), "{}", self.errors);
        let mut rest = &*self.errors;
        for part in parts {
            rest = rest.split_once(part).unwrap_or_else(|| panic!("{part:?}: {}", self.errors)).1;
        }
        self
    }

    fn file(&self, name: &str) -> String {
        fs::read_to_string(self.folder.path().join(name)).unwrap()
    }

    fn sends(&self) -> Value {
        serde_json::from_str::<Value>(&self.file("stats")).unwrap()["total"]["served"]["sends"]
            .take()
    }
}

#[test]
fn a_run_without_traffic_fails_and_says_how_far_it_got() {
    let launch = |program| run(&format!(r#""$B" run --private --require-rdma {program}"#));
    launch("true").is(1, &["moved no RDMA traffic: no process opened a device"]);
    launch("$P idle").is(1, &["a device was opened, but no request succeeded"]);
    launch("sh -c 'exit 7'").is(7, &["moved no RDMA traffic"]);
    assert_eq!(launch("$P send").is(0, &[]).errors, "");
}

#[test]
fn a_nested_run_judges_its_own_traffic_and_adds_it_to_the_outer_runs() {
    let inner = r#""$B" run --require-rdma $P send && ! "$B" run --require-rdma $P idle"#;
    let outcome =
        run(&format!(r#""$B" run --private --require-rdma --stats stats sh -c '{inner}'"#));
    assert_eq!(outcome.is(0, &["no request succeeded"]).sends(), 1);
}

#[test]
fn a_timeout_explains_the_hang_and_writes_the_counters() {
    for (ranks, sends) in [("", 1), ("--ranks 2", 2)] {
        let outcome =
            run(&format!(r#""$B" run --private --timeout 2 --stats stats {ranks} $P hang"#));
        outcome.is(124, &["timed out after 2s", "it waits for a receive at QP", "REMOTE_WRITE"]);
        assert_eq!(outcome.sends(), sends);
    }
}

#[test]
fn a_timeout_ends_orphans_and_programs_that_ignore_sigterm() {
    let script =
        r#"trap "" TERM; (setsid sleep 60 & echo $! >orphan); sleep 60; echo survived >&2"#;
    let outcome = run(&format!(r#""$B" run --private --timeout 1s sh -c '{script}'"#));
    assert!(!outcome.is(124, &["no process has a device open"]).errors.contains("survived"));
    let orphan = Pid::from_raw(outcome.file("orphan").trim().parse().unwrap());
    assert_eq!(kill(orphan, None), Err(nix::Error::ESRCH));
}

#[test]
fn a_timeout_leaves_out_the_waits_of_other_programs_on_the_fabric() {
    let fabric = Fabric::private().unwrap();
    let pd = Device::open_on(&fabric).unwrap().alloc_pd().unwrap();
    let (mut a, _b) = pd.connected_pair().unwrap();
    a.post_send(Request::send(b"unwanted")).unwrap();
    let path = fabric.path().display();
    run(&format!(r#""$B" run --fabric '{path}' --timeout 100ms sleep 60"#))
        .is(124, &["no process has a device open"]);
}

#[test]
fn a_program_that_ends_in_time_keeps_its_status() {
    assert_eq!(run(r#""$B" run --private --timeout 1h sh -c 'exit 7'"#).is(7, &[]).errors, "");
    run(r#""$B" run --timeout 0 true"#).is(2, &["more than 0"]);
    run(r#""$B" run --timeout soon true"#).is(2, &["is not a time"]);
}
