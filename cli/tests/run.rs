//! `bnxt-re run` and `bnxt-re env` around a shell. Verbs programs are in `tests/clients`.

mod support;

use nix::sys::signal::{Signal, kill};
use nix::sys::wait::{WaitPidFlag, WaitStatus, waitpid};
use nix::unistd::Pid;
use std::fs::{self, File};
use std::io::{BufRead, BufReader, Read, Write};
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::path::Path;
use std::process::{Child, ChildStdout, Command, Output, Stdio};
use support::printed;
use tempfile::TempDir;

const LAUNCHER: &str = env!("CARGO_BIN_EXE_bnxt-re");
/// Gives a signal time to arrive, and then ends a test that has gone wrong.
const IDLE: &str = "i=0; while [ $i -lt 1200 ]; do sleep 0.05; i=$((i+1)); done";

/// A shell in which `$B` is the command.
fn shell(script: &str) -> Command {
    let mut command = Command::new("sh");
    command.args(["-c", script]).env_clear().env("B", LAUNCHER);
    command.env("PATH", std::env::var_os("PATH").unwrap());
    command
}

/// A script under the launcher, which is the process that the command starts.
fn launched(script: &str) -> Command {
    let mut command = shell(r#"exec "$B" run --private -- sh -c "$SCRIPT""#);
    command.env("SCRIPT", script);
    command
}

#[track_caller]
fn assert_fails(script: &str, code: i32, reason: &str) {
    let Output { status, stdout, stderr } = shell(script).output().unwrap();
    assert_eq!((status.code(), &*stdout), (Some(code), &b""[..]));
    assert!(String::from_utf8_lossy(&stderr).contains(reason), "{}", stderr.escape_ascii());
}

/// Starts a script, and waits for its first line.
fn start(script: &str) -> (Child, BufReader<ChildStdout>, String) {
    let mut child = launched(script).process_group(0).stdout(Stdio::piped()).spawn().unwrap();
    let (mut output, mut line) = (BufReader::new(child.stdout.take().unwrap()), String::new());
    output.read_line(&mut line).unwrap();
    (child, output, line.trim().into())
}

fn pid(child: &Child) -> Pid {
    Pid::from_raw(child.id() as i32)
}

#[test]
fn arguments_and_streams_pass_through() {
    let script = r#"echo in | "$B" run --private sh -c 'cat; echo "$@" >&2' - --stats 'a  b' 2>&1"#;
    assert_eq!(printed(&mut shell(script)), "in\n--stats a  b\n");
}

#[test]
fn a_switch_in_the_environment_is_off_when_it_says_so() {
    for (value, is_on) in [("1", true), ("0", false), ("False", false), ("off", false)] {
        let said = printed(shell(r#""$B" demo 2>&1"#).env("BNXT_RE_EXPLAIN", value));
        assert_eq!(said.contains("bnxt-re: bnxt_re0 of process"), is_on, "{value}");
    }
}

#[test]
fn a_file_of_no_faults_is_named() {
    let folder = TempDir::new().unwrap();
    let script = r#""$B" run --private --faults faults.toml echo ran 2>&1"#;
    for text in ["", "seed = 7\n# [[fault]]\n"] {
        fs::write(folder.path().join("faults.toml"), text).unwrap();
        let said = printed(shell(script).current_dir(&folder));
        assert_eq!(said, "bnxt-re: faults.toml has no `[[fault]]`, so it injects nothing\nran\n");
    }
}

#[test]
fn a_fault_for_a_mistyped_path_makes_no_fabric() {
    let folder = TempDir::new().unwrap();
    let path = folder.path().join("mistyped");
    let script = format!(r#""$B" fault --fabric '{}' port=down"#, path.display());
    assert_fails(&script, 1, "there is no fabric at");
    assert!(!path.exists());
}

#[test]
#[cfg_attr(sanitized, ignore = "the sanitizer reports the SIGSEGV")]
fn it_ends_as_the_program_does() {
    assert_eq!(launched("exit 42").status().unwrap().code(), Some(42));
    for signal in [Signal::SIGTERM, Signal::SIGKILL, Signal::SIGPIPE, Signal::SIGSEGV] {
        let status = launched(&format!("ulimit -c 0; kill -{} $$", signal as i32)).status();
        assert_eq!(status.unwrap().signal(), Some(signal as i32));
    }
}

#[test]
fn a_program_that_cannot_start_gives_a_shells_status() {
    assert_fails(r#""$B" run no-such-program"#, 127, "cannot run no-such-program");
    assert_fails(r#""$B" run /dev/null"#, 126, "cannot run /dev/null");
}

#[test]
fn bad_options_stop_it_before_the_program_starts() {
    for (options, code, reason) in [
        ("--devices 0", 2, "1..=32"),
        ("--profile odin", 2, "thor or thor2"),
        ("--driver other", 2, "native, stock"),
        ("--private --fabric a", 2, "cannot be used with"),
        ("--fabric .a", 1, "cannot name a fabric"),
        ("--stats /dev/null/a", 1, "cannot write /dev/null/a"),
    ] {
        assert_fails(&format!(r#""$B" run {options} echo ran"#), code, reason);
    }
}

#[test]
fn signals_reach_the_program_and_its_fabric_is_removed() {
    for signal in [Signal::SIGTERM, Signal::SIGUSR1, Signal::SIGALRM, Signal::SIGWINCH] {
        let script = format!("trap 'exit 7' {}; echo $BNXT_RE_FABRIC; {IDLE}", signal as i32);
        let (mut child, _output, fabric) = start(&script);
        assert!(Path::new(&fabric).is_dir());
        kill(pid(&child), signal).unwrap();
        assert_eq!(child.wait().unwrap().code(), Some(7));
        assert!(!Path::new(&fabric).parent().unwrap().exists());
    }
}

#[test]
fn ignored_and_blocked_signals_are_the_callers() {
    for prelude in ["", "trap '' HUP PIPE;"] {
        let show = |prefix| format!("{prelude} exec {prefix} grep ^Sig[IB] /proc/self/status");
        assert_eq!(printed(&mut shell(&show(r#""$B" run"#))), printed(&mut shell(&show(""))));
    }
}

#[test]
fn it_stops_and_continues_with_the_program() {
    let (mut child, _output, _) = start(&format!("trap 'exit 7' CONT; echo; {IDLE}"));
    kill(pid(&child), Signal::SIGTSTP).unwrap();
    let stopped = waitpid(pid(&child), Some(WaitPidFlag::WUNTRACED));
    assert_eq!(stopped, Ok(WaitStatus::Stopped(pid(&child), Signal::SIGTSTP)));
    kill(pid(&child), Signal::SIGCONT).unwrap();
    assert_eq!(child.wait().unwrap().code(), Some(7));
}

#[test]
fn it_goes_on_with_a_program_that_declines_to_stop() {
    let (child, _output, _) = start(&format!("trap 'exit 7' TSTP; echo; {IDLE}"));
    kill(pid(&child), Signal::SIGTSTP).unwrap();
    let state = waitpid(pid(&child), Some(WaitPidFlag::WUNTRACED));
    assert_eq!(state, Ok(WaitStatus::Exited(pid(&child), 7)));
}

#[test]
fn killing_the_launcher_kills_the_program_and_a_later_run_clears_up() {
    let (mut child, mut output, fabric) = start(&format!("echo $BNXT_RE_FABRIC; {IDLE}; echo on"));
    child.kill().unwrap();
    child.wait().unwrap();
    assert_eq!(output.read(&mut [0]).unwrap(), 0);
    let folder = Path::new(&fabric).parent().unwrap();
    File::open(folder).unwrap().set_modified(std::time::UNIX_EPOCH).unwrap();
    printed(&mut launched("true"));
    assert!(!folder.exists());
}

#[test]
#[allow(unsafe_code)]
fn the_program_has_the_terminal() {
    let terminal = nix::pty::openpty(None, None).unwrap();
    let script = format!("trap 'exit 7' INT; read word </dev/tty; echo got $word; {IDLE}");
    let mut command = launched(&script);
    command.stdin(terminal.slave).stdout(Stdio::piped());
    // SAFETY: it makes only system calls.
    unsafe {
        command.pre_exec(|| {
            nix::libc::signal(nix::libc::SIGINT, nix::libc::SIG_DFL);
            nix::unistd::setsid()?;
            Ok(nix::Error::result(nix::libc::ioctl(0, nix::libc::TIOCSCTTY, 0)).map(drop)?)
        });
    }
    let (mut child, mut keyboard) = (command.spawn().unwrap(), File::from(terminal.master));
    keyboard.write_all(b"this\n").unwrap();
    let mut lines = BufReader::new(child.stdout.take().unwrap()).lines();
    assert_eq!(lines.next().unwrap().unwrap(), "got this");
    keyboard.write_all(b"\x03").unwrap();
    assert_eq!(child.wait().unwrap().code(), Some(7));
}

#[test]
#[cfg_attr(sanitized, ignore = "the sanitizer must be the first library")]
fn an_existing_preload_is_kept_and_ours_is_not_repeated() {
    let script = r#"LD_PRELOAD=libm.so.6 "$B" run "$B" run printenv LD_PRELOAD"#;
    let list = printed(&mut shell(script));
    let ["libm.so.6", ours] = list.trim().split(':').collect::<Vec<_>>()[..] else {
        panic!("{list}")
    };
    assert!(Path::new(ours).is_file());
}

#[test]
fn runs_share_a_fabric_unless_told_otherwise() {
    let fabric =
        |options| printed(&mut shell(&format!(r#""$B" run {options} printenv BNXT_RE_FABRIC"#)));
    assert!(fabric("").ends_with("/default\n"));
    assert_eq!(fabric(""), fabric("--fabric default"));
    assert_ne!(fabric("--private"), fabric("--private"));
    let name = format!("test-{}", std::process::id());
    let named =
        printed(&mut shell(&format!(r#""$B" run --fabric {name} printenv BNXT_RE_FABRIC"#)));
    assert_eq!(named, fabric("").replace("/default\n", &format!("/{name}\n")));
    fs::remove_dir(named.trim()).unwrap();
}

#[test]
fn env_gives_a_shell_the_devices() {
    let folder = TempDir::with_prefix("it's a ").unwrap();
    let script = r#"eval "$("$B" env --devices 2 --profile thor2 --fabric "$F")"
        ls /sys/class/infiniband; cat /sys/class/infiniband/bnxt_re1/device/device
        test "$BNXT_RE_FABRIC" = "$F""#;
    let shown = printed(shell(script).env("F", folder.path().join("fabric")));
    assert_eq!(shown, "bnxt_re0\nbnxt_re1\n0x1760\n");
}

#[test]
fn stats_are_written_however_the_program_ends() {
    let folder = TempDir::new().unwrap();
    let script = r#""$B" run --devices 2 --stats stats.json sh -c 'cd /; kill $$'"#;
    assert!(!shell(script).current_dir(&folder).output().unwrap().status.success());
    let text = fs::read(folder.path().join("stats.json")).unwrap();
    let stats: serde_json::Value = serde_json::from_slice(&text).unwrap();
    assert_eq!(stats["total"]["requested"]["sends"], 0);
    assert_eq!(stats["devices"]["bnxt_re1"], stats["total"]);
}

/// A script as the ranks of a job. It finds an empty folder in `$D`, and its rank in `$R`.
fn ranks(size: usize, script: &str) -> (Command, TempDir) {
    let folder = TempDir::new().unwrap();
    let launch = format!(r#"exec "$B" run --fabric "$D/fabric" --ranks {size} -- sh -c "$SCRIPT""#);
    let mut command = shell(&launch);
    command.env("SCRIPT", format!("R=$BNXT_RE_RANK; {script}")).env("D", folder.path());
    (command, folder)
}

fn sorted_lines(text: &str) -> Vec<&str> {
    let mut lines: Vec<_> = text.lines().collect();
    lines.sort_unstable();
    lines
}

#[test]
fn ranks_learn_their_place_and_not_that_of_an_outer_launcher() {
    let (mut job, folder) = ranks(3, r#"echo "$BNXT_RE_JOB $R/$BNXT_RE_RANKS$PMIX_NAMESPACE""#);
    job.env("PMIX_NAMESPACE", "outer").env("BNXT_RE_JOB", "outer");
    let (first, second) = (printed(&mut job), printed(&mut job));
    let name = first.split(' ').next().unwrap();
    assert_eq!(sorted_lines(&first), [0, 1, 2].map(|rank| format!("{name} {rank}/3")));
    assert!(name != "outer" && !second.contains(name));
    assert_eq!(fs::read_dir(folder.path().join("fabric")).unwrap().count(), 0);
}

#[test]
fn rank_zero_alone_has_the_input() {
    let script = r#"echo in | "$B" run --private --ranks 3 sh -c \
        '[ $BNXT_RE_RANK = 0 ] && sleep 0.2; echo "$BNXT_RE_RANK:$(cat)"'"#;
    assert_eq!(sorted_lines(&printed(&mut shell(script))), ["0:in", "1:", "2:"]);
}

#[test]
fn a_rank_that_succeeds_ends_nobody() {
    let (mut job, _folder) = ranks(2, "[ $R = 0 ] && exit; sleep 0.3; echo finished");
    assert_eq!(printed(&mut job), "finished\n");
}

/// Rank 1 fails when ranks 0 and 2 have each noted a process in the file of their number.
fn fail_among(others: &str, failure: &str) -> Output {
    let wait = r#"until [ -s "$D/0" ] && [ -s "$D/2" ]; do sleep 0.02; done"#;
    let (mut job, folder) = ranks(3, &format!("[ $R = 1 ] && {{ {wait}; {failure}; }}; {others}"));
    let output = job.output().unwrap();
    for rank in ["0", "2"] {
        let noted = fs::read_to_string(folder.path().join(rank)).unwrap().trim().parse().unwrap();
        assert_eq!(kill(Pid::from_raw(noted), None), Err(nix::Error::ESRCH));
    }
    output
}

#[test]
fn a_failed_rank_ends_the_others_and_their_orphans() {
    let others = r#"trap 'echo asked; exit' TERM
        (setsid sleep 60 >/dev/null 2>&1 & echo $! >"$D/$R")"#;
    let output = fail_among(&format!("{others}; {IDLE}"), "exit 7");
    assert_eq!((output.status.code(), &*output.stdout), (Some(7), &b"asked\nasked\n"[..]));
    let said = String::from_utf8_lossy(&output.stderr);
    assert!(said.contains("rank 1 exited with status 7; ending the other ranks"), "{said}");
}

#[test]
fn ranks_that_will_not_end_are_killed() {
    let others = format!(r#"trap '' TERM; echo $$ >"$D/$R"; {IDLE}; echo survived"#);
    let output = fail_among(&others, "kill -KILL $$");
    assert_eq!((output.status.signal(), &*output.stdout), (Some(9), &b""[..]));
    assert!(String::from_utf8_lossy(&output.stderr).contains("rank 1 was killed by SIGKILL"));
}

#[test]
fn a_failed_job_spares_the_children_that_the_launcher_inherited() {
    let script = r#"sleep 60 >/dev/null 2>&1 & echo $!; exec "$B" run --private --ranks 2 false"#;
    let output = shell(script).output().unwrap();
    let bystander = String::from_utf8(output.stdout).unwrap().trim().parse().unwrap();
    assert_eq!(output.status.code(), Some(1));
    kill(Pid::from_raw(bystander), Signal::SIGKILL).expect("it is still there");
}

#[test]
fn a_signal_reaches_every_rank() {
    let (mut job, _folder) = ranks(3, &format!("trap 'echo $R; exit 0' USR1; echo ready; {IDLE}"));
    let mut launcher = job.stdout(Stdio::piped()).spawn().unwrap();
    let mut lines = BufReader::new(launcher.stdout.take().unwrap()).lines().map(Result::unwrap);
    assert_eq!(lines.by_ref().take(3).count(), 3);
    kill(pid(&launcher), Signal::SIGUSR1).unwrap();
    assert_eq!(sorted_lines(&Vec::from_iter(lines).join("\n")), ["0", "1", "2"]);
    assert!(launcher.wait().unwrap().success());
}

#[test]
fn killing_the_launcher_kills_the_ranks_and_all_that_they_started() {
    let child = format!("setsid sh -c 'echo ready; {IDLE}; echo survived'");
    let (mut job, _folder) = ranks(2, &format!("({child} &); {child}; echo survived"));
    let mut launcher = job.stdout(Stdio::piped()).spawn().unwrap();
    let mut lines = BufReader::new(launcher.stdout.take().unwrap()).lines().map(Result::unwrap);
    assert_eq!(lines.by_ref().take(4).count(), 4);
    launcher.kill().unwrap();
    launcher.wait().unwrap();
    assert_eq!(lines.next(), None);
}

#[test]
fn what_a_successful_job_leaves_running_goes_on() {
    let (mut job, _folder) = ranks(2, "(sleep 0.3; echo later) &");
    assert_eq!(printed(&mut job), "later\nlater\n");
}

#[test]
fn jobs_that_cannot_start_are_refused() {
    assert_fails(r#""$B" run --ranks 0 true"#, 2, "1..=256");
    assert_fails(r#""$B" run --ranks 257 true"#, 2, "1..=256");
    assert_fails(r#""$B" run --ranks 4 no-such-program"#, 127, "cannot run no-such-program");
}
