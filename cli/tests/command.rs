//! The `bnxt-re` command, run as a user would.

use bnxt_re::{Device, Fabric};
use nix::sys::signal::{SigHandler, Signal, kill, killpg, signal};
use nix::unistd::Pid;
use serde_json::Value;
use std::fs;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Child, Command, Output, Stdio};
use std::time::{Duration, Instant};
use tempfile::TempDir;

/// A place for the command's private fabrics, to see whether it leaves any.
struct Shell(TempDir);

impl Shell {
    fn new() -> Self {
        Self(TempDir::new().unwrap())
    }

    fn command(&self, arguments: &str) -> Command {
        let mut command = Command::new(env!("CARGO_BIN_EXE_bnxt-re"));
        command.args(arguments.split(' ')).stdout(Stdio::piped()).stderr(Stdio::piped());
        command.env("TMPDIR", self.0.path()).env_remove(Device::PROFILE_VARIABLE);
        command
    }

    /// The output ends only when the second process, which shares it, has gone too.
    #[track_caller]
    fn finish(&self, mut child: Child) -> Output {
        let deadline = Instant::now() + Duration::from_secs(120);
        while child.try_wait().unwrap().is_none() {
            if Instant::now() > deadline {
                child.kill().unwrap();
            }
            std::thread::sleep(Duration::from_millis(5));
        }
        let output = child.wait_with_output().unwrap();
        assert_eq!(fs::read_dir(self.0.path()).unwrap().count(), 0, "a fabric was left");
        output
    }

    #[track_caller]
    fn succeed(&self, command: &mut Command) -> String {
        let output = self.finish(command.spawn().unwrap());
        assert!(output.status.success() && output.stderr.is_empty(), "{command:?}: {output:?}");
        String::from_utf8(output.stdout).unwrap()
    }

    #[track_caller]
    fn fail(&self, command: &mut Command, reason: &str) {
        let output = self.finish(command.spawn().unwrap());
        assert!(matches!(output.status.code(), Some(1 | 2)), "{command:?}: {output:?}");
        assert!(String::from_utf8_lossy(&output.stderr).contains(reason), "{output:?}");
    }

    /// Starts a long benchmark, and waits until both processes are in it.
    #[allow(unsafe_code)]
    fn start_long_bench(&self) -> Child {
        let mut command = self.command("bench send --seconds 60");
        // A shell has its background jobs ignore SIGINT, and their children inherit that.
        // SAFETY: it makes only a system call.
        unsafe { command.pre_exec(|| Ok(signal(Signal::SIGINT, SigHandler::SigDfl).map(drop)?)) };
        let child = command.process_group(0).spawn().unwrap();
        let deadline = Instant::now() + Duration::from_secs(60);
        let is_running = |fabric: fs::DirEntry| fabric.path().join("cache-lines").exists();
        while !fs::read_dir(self.0.path()).unwrap().flatten().any(is_running) {
            assert!(Instant::now() < deadline, "the benchmark did not start");
            std::thread::sleep(Duration::from_millis(5));
        }
        child
    }
}

fn pid(child: &Child) -> Pid {
    Pid::from_raw(child.id() as i32)
}

/// Runs a short benchmark, and checks the report's shape.
#[track_caller]
fn bench(arguments: &str) -> Value {
    let shell = Shell::new();
    let text =
        shell.succeed(&mut shell.command(&format!("bench {arguments} --seconds 0.03 --json")));
    let report: Value = serde_json::from_str(&text).unwrap();
    let figure = |name: &str| report[name].as_f64().unwrap();
    for name in ["latency_ns", "messages_per_second", "cache_line_ns"] {
        assert!(figure(name) > 0.0, "{report}");
    }
    let size = figure("bytes_per_second") / figure("messages_per_second");
    assert_eq!(size.round(), figure("size"));
    report
}

#[test]
fn the_demo_checks_decodes_and_explains_on_both_chips() {
    for (chip, doorbell) in [("thor", " index=6 "), ("thor2", " index=19 ")] {
        let shell = Shell::new();
        let text = shell.succeed(shell.command("demo").env(Device::PROFILE_VARIABLE, chip));
        for expected in [
            "ok  SEND",
            "ok  WRITE",
            "ok  READ",
            "ok  CAS",
            "ok  FAA",
            "04 01 03 00 00 00 00 00  17 00 00 00 00 00 00 00",
            "RDMA_WRITE flags=[SIGNALLED] slots=3",
            doorbell,
            "REQUESTER phase=1",
            "ends 8 bytes past the 4096-byte region",
        ] {
            assert!(text.contains(expected), "{expected:?} is not in:\n{text}");
        }
    }
}

#[test]
fn devices_counts_the_others_on_its_fabric() {
    let (shell, fabric) = (Shell::new(), Fabric::private().unwrap());
    let run = |line| shell.succeed(shell.command(line).env(Fabric::VARIABLE, fabric.path()));
    assert!(run("devices").contains("other devices open on it: 0"));

    let _open = [Device::open_on(&fabric).unwrap(), Device::open_on(&fabric).unwrap()];
    let device = &serde_json::from_str::<Value>(&run("devices --json")).unwrap()[0];
    assert_eq!(device["name"], "bnxt_re0");
    assert_eq!(device["part_id"], 0x1750);
    assert_eq!(device["port"]["gids"][3]["gid"], "::ffff:127.0.0.1");
    assert_eq!(device["limits"]["max_inline"], 96);
    assert_eq!(device["fabric"]["path"], fabric.path().to_str().unwrap());
    assert_eq!(device["fabric"]["other_devices"], 2);
}

#[test]
fn devices_needs_no_working_libibverbs() {
    let (shell, fabric, libraries) =
        (Shell::new(), Fabric::private().unwrap(), TempDir::new().unwrap());
    fs::write(libraries.path().join("libibverbs.so.1"), "").unwrap();
    let command = |line| {
        let mut command = shell.command(line);
        command.env(Fabric::VARIABLE, fabric.path()).env("LD_LIBRARY_PATH", libraries.path());
        command
    };
    assert!(
        shell
            .succeed(&mut command("devices"))
            .contains("GID 3  RoCE v2  ::ffff:127.0.0.1  (chosen)")
    );
    let all: Value =
        serde_json::from_str(&shell.succeed(&mut command("devices --all --json"))).unwrap();
    assert_eq!((all.as_array().unwrap().len(), &all[0]["emulated"]), (1, &Value::Bool(true)));
    for line in ["devices --nic rxe0", "bench send --nic rxe0"] {
        shell.fail(&mut command(line), "cannot load libibverbs");
    }
}

#[test]
fn commands_for_the_emulator_say_that_they_ignore_a_real_nic() {
    let (shell, fabric) = (Shell::new(), Fabric::private().unwrap());
    for (line, succeeds) in [("demo", true), ("top --json", true), ("fault port=down", false)] {
        let mut command = shell.command(line);
        command.env(Device::NIC_VARIABLE, "absent0").env(Fabric::VARIABLE, fabric.path());
        let output = shell.finish(command.spawn().unwrap());
        let warns = String::from_utf8_lossy(&output.stderr).contains("ignoring BNXT_RE_NIC, since");
        assert_eq!((warns, output.status.success()), (true, succeeds), "{output:?}");
    }
}

#[test]
fn bench_moves_and_checks_awkward_sizes() {
    for size in [1, 13, 64, 65, 70_001] {
        for case in ["send", "write", "read", "write --memory device", "read --memory device"] {
            assert_eq!(bench(&format!("{case} --size {size}"))["size"], size);
        }
    }
}

#[test]
fn bench_reads_sizes_with_units() {
    assert_eq!(bench("send --size 64K")["size"], 65_536);
    assert_eq!(bench("write --size 1MiB")["size"], 1_048_576);
}

#[test]
fn bench_runs_beside_idle_qps() {
    assert_eq!(bench("send --idle-qps 500")["idle_qps"], 500);
}

#[test]
fn the_sweep_has_a_row_for_every_case() {
    let shell = Shell::new();
    let table = shell.succeed(&mut shell.command("bench --seconds 0.01"));
    for (operation, rows) in [("send ", 4), ("write ", 8), ("read ", 8), ("cas ", 2), ("faa ", 2)] {
        assert_eq!(table.lines().filter(|row| row.starts_with(operation)).count(), rows, "{table}");
    }
}

#[test]
fn bad_input_is_explained() {
    let shell = Shell::new();
    for (arguments, reason) in [
        ("bench fly", "send, write, read, cas, faa"),
        ("bench send --size big", "such as 8, 64K or 1MiB"),
        ("bench send --size 0", "from 1 byte to 1 GiB"),
        ("bench send --size 2G", "from 1 byte to 1 GiB"),
        ("bench faa --size 16", "faa works on 8 bytes"),
        ("bench send --seconds 0", "above 0"),
        ("bench send --nic a,b,c", "one NIC or two"),
        ("partner", "only `demo` and `bench`"),
    ] {
        shell.fail(shell.command(arguments).stdin(Stdio::null()), reason);
    }
    shell.fail(shell.command("demo").env(Device::PROFILE_VARIABLE, "odin"), "thor or thor2");
}

#[test]
fn a_closed_pipe_is_not_an_error() {
    for arguments in ["demo", "bench --seconds 0.01"] {
        let (shell, (_, writer)) = (Shell::new(), std::io::pipe().unwrap());
        assert_eq!(shell.succeed(shell.command(arguments).stdout(writer)), "");
    }
}

#[test]
fn ctrl_c_leaves_nothing() {
    let shell = Shell::new();
    let child = shell.start_long_bench();
    killpg(pid(&child), Signal::SIGINT).unwrap();
    assert_eq!(shell.finish(child).status.signal(), Some(Signal::SIGINT as i32));
}

#[test]
fn killing_the_first_process_leaves_nothing() {
    for signal in [Signal::SIGTERM, Signal::SIGKILL] {
        let shell = Shell::new();
        let child = shell.start_long_bench();
        kill(pid(&child), signal).unwrap();
        assert_eq!(shell.finish(child).status.signal(), Some(signal as i32));
    }
}

#[test]
fn killing_the_second_process_is_reported_and_leaves_nothing() {
    let shell = Shell::new();
    let child = shell.start_long_bench();
    let second = fs::read_to_string(format!("/proc/{0}/task/{0}/children", child.id())).unwrap();
    kill(Pid::from_raw(second.trim().parse().unwrap()), Signal::SIGKILL).unwrap();
    let output = shell.finish(child);
    assert_eq!(output.status.code(), Some(1), "{output:?}");
    assert!(output.stderr.starts_with(b"bnxt-re: "), "{output:?}");
}

#[test]
fn a_live_rule_fails_on_a_device_without_diagnostics() {
    use bnxt_re_emulator::{Nic, NicConfig, RunningNic};
    let fabric = bnxt_re::Fabric::private().unwrap();
    let config = NicConfig::plain(fabric.clone(), bnxt_re::Profile::Thor);
    let _nic = RunningNic::start(Nic::new(config).unwrap()).unwrap();
    let mut command = Command::new(env!("CARGO_BIN_EXE_bnxt-re"));
    command.args(["fault", "port=down", "--fabric"]).arg(fabric.path());
    let output = command.output().unwrap();
    let expected = "refuses: it was built without the `diag` feature";
    assert!(String::from_utf8_lossy(&output.stdout).contains(expected), "{output:?}");
    assert!(!output.status.success());
}
