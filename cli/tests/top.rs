//! `bnxt-re top`, on fabrics of the tests' own. Verbs programs are in `tests/clients`.

mod support;

use bnxt_re::{
    Access, ConnectOptions, Device, Endpoint, Fabric, Profile, ProtectionDomain, QpAttributes,
    QpState, QueuePair, Request, Transport,
};
use nix::pty::{Winsize, openpty};
use nix::sys::signal::{Signal, kill};
use nix::sys::termios::tcgetattr;
use nix::unistd::Pid;
use serde_json::{Value, json};
use std::fs::File;
use std::io::{BufRead, BufReader, Read, Write};
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Child, Command, Stdio};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};
use support::printed;

const COMMAND: &str = env!("CARGO_BIN_EXE_bnxt-re");
const PATIENCE: Duration = Duration::from_secs(60);
/// The QP to which the `peer` test connects, when another test starts it.
const PEER_OF: &str = "TOP_TEST_PEER_OF";

fn top(fabric: &Fabric) -> Command {
    let mut command = Command::new(COMMAND);
    command.args(["top", "--interval", "0.1", "--fabric"]).arg(fabric.path());
    command
}

/// The first report that has what is wanted. On a busy machine a device may miss one.
#[track_caller]
fn report(fabric: &Fabric, is_wanted: impl Fn(&Value) -> bool) -> Value {
    let deadline = Instant::now() + PATIENCE;
    loop {
        let report = serde_json::from_str(&printed(top(fabric).arg("--json"))).unwrap();
        if is_wanted(&report) {
            return report;
        }
        assert!(Instant::now() < deadline, "{report:#}");
    }
}

/// The words for the first wait, once it has this reason.
#[track_caller]
fn first_wait(fabric: &Fabric, reason: &str) -> String {
    let report = report(fabric, |report| report["waits"][0]["reason"] == reason);
    report["waits"][0]["text"].as_str().unwrap().into()
}

#[track_caller]
fn assert_says(text: &str, parts: &[&str]) {
    parts.iter().for_each(|part| assert!(text.contains(part), "no {part:?} in {text}"));
}

fn row<'a>(report: &'a Value, qp: &QueuePair) -> &'a Value {
    let mut rows = report["qps"].as_array().unwrap().iter();
    rows.find(|row| row["qp"] == qp.number().0).unwrap_or(&Value::Null)
}

fn open(profile: Profile) -> (Fabric, ProtectionDomain) {
    let fabric = Fabric::private().unwrap();
    let pd = Device::open_as(&fabric, profile).unwrap().alloc_pd().unwrap();
    (fabric, pd)
}

/// A QP that waits for ever for a silent peer.
fn patient(pd: &ProtectionDomain, peer: Endpoint) -> QueuePair {
    let mut qp = pd.qp().rc().unwrap();
    qp.connect_with(peer, ConnectOptions { timeout: 0, ..ConnectOptions::default() }).unwrap();
    qp
}

#[test]
fn a_send_waits_for_a_receive_at_a_peer_that_does_not_poll() {
    for profile in Profile::ALL {
        let (fabric, pd) = open(profile);
        let (mut a, mut b) = pd.connected_pair().unwrap();
        (0..2).for_each(|id| b.post_recv(id, pd.buffer(8).unwrap()).unwrap());
        (0..4).for_each(|id| a.post_recv(id, pd.buffer(8).unwrap()).unwrap());
        (0..5).for_each(|_| a.post_send(Request::send(b"hello").unsignalled()).unwrap());

        let report = report(&fabric, |report| report["waits"][0]["reason"] == "no_receive");
        let (sender, receiver, pid) = (row(&report, &a), row(&report, &b), std::process::id());
        assert_eq!((&sender["sends"]["used"], &sender["receives"]["used"]), (&json!(3), &json!(4)));
        assert_eq!((&sender["peer"], &sender["peer_pid"]), (&json!(b.number().0), &json!(pid)));
        assert_eq!(receiver["recv_cq"]["used"], 2);
        assert_eq!(receiver["recv_cq"]["size"], b.recv_cq().capacity());
        assert_says(
            report["waits"][0]["text"].as_str().unwrap(),
            &[
                &format!("QP {} of", a.number()),
                &format!("its SEND and 2 more: it waits for a receive at QP {} of", b.number()),
                &format!("(process {pid}), which has none posted and has not polled 2 completions"),
            ],
        );
    }
}

#[test]
fn a_cq_counts_only_what_has_not_been_polled() {
    let (fabric, pd) = open(Profile::Thor);
    let (mut a, mut b) = pd.connected_pair().unwrap();
    for id in 0..3 {
        b.post_recv(id, pd.buffer(8).unwrap()).unwrap();
        a.post_send(Request::send(b"hello").unsignalled()).unwrap();
    }
    assert!(b.recv_cq().wait(PATIENCE).unwrap().ok().is_ok());
    let unused = pd.qp().cq(b.recv_cq()).rc().unwrap();
    let found = report(&fabric, |report| report["waits"][0]["reason"] == "not_polled");
    assert_says(&found["waits"].to_string(), &["holds 2 completions that nobody polls"]);
    assert_eq!(row(&found, &unused)["wait"], Value::Null);
    (0..2).for_each(|_| drop(b.recv_cq().wait(PATIENCE).unwrap()));
    let report = report(&fabric, |report| !row(report, &b).is_null());
    assert_eq!((&report["waits"], &row(&report, &b)["recv_cq"]["used"]), (&json!([]), &json!(0)));
}

#[test]
fn a_peer_that_is_not_ready_or_is_gone() {
    let (fabric, pd) = open(Profile::Thor);
    let b = pd.qp().rc().unwrap();
    let mut a = patient(&pd, b.endpoint());
    a.post_send(Request::send(b"hello")).unwrap();
    let words = ["which is in INIT and has not reached RTR", "With timeout 0 it never resends"];
    assert_says(&first_wait(&fabric, "peer_not_ready"), &words);
    drop(b);
    assert_says(&first_wait(&fabric, "no_such_peer"), &["which does not exist"]);
}

#[test]
fn a_peer_with_another_psn_or_another_peer() {
    let (fabric, pd) = open(Profile::Thor2);
    let mut b = pd.qp().rc().unwrap();
    let mut a = patient(&pd, b.endpoint());
    let psn = a.endpoint().psn;
    b.connect(Endpoint { psn: psn ^ 1, ..a.endpoint() }).unwrap();
    a.post_send(Request::send(b"hello")).unwrap();
    let psns = format!("expects PSN {:#x} and got {psn:#x}", psn ^ 1);
    assert_says(&first_wait(&fabric, "psn_mismatch"), &[&psns]);

    let (fabric, pd) = open(Profile::Thor);
    let (a, b) = pd.connected_pair().unwrap();
    let mut c = patient(&pd, b.endpoint());
    c.post_send(Request::send(b"hello")).unwrap();
    let instead = format!("connected to QP {} instead", a.number());
    assert_says(&first_wait(&fabric, "peer_elsewhere"), &[&instead]);
}

#[test]
fn a_failure_shows_with_its_explanation() {
    let (fabric, pd) = open(Profile::Thor);
    let (mut a, _b) = pd.connected_pair().unwrap();
    let region = pd.region(4, Access::REMOTE_WRITE).unwrap();
    a.post_send(Request::write(b"hello", region.remote())).unwrap();
    assert!(a.send_cq().wait(PATIENCE).unwrap().ok().is_err());
    let report = report(&fabric, |report| row(report, &a)["state"] == "ERR");
    assert_eq!(row(&report, &a)["sends"]["used"], 0);
    assert_says(&report["waits"].to_string(), &["is in ERR", "1 byte past the 4-byte region"]);
    assert_says(&report["explanations"].to_string(), &["1 byte past the 4-byte region"]);
}

/// Sets its flag even if a test fails, so that the test's other thread ends.
struct Finally<'a>(&'a AtomicBool);

impl Drop for Finally<'_> {
    fn drop(&mut self) {
        self.0.store(true, Relaxed);
    }
}

fn while_repeating(mut work: impl FnMut() + Send, look: impl FnOnce()) {
    let done = AtomicBool::new(false);
    std::thread::scope(|scope| {
        scope.spawn(|| (0..).take_while(|_| !done.load(Relaxed)).for_each(|_: u64| work()));
        let _finally = Finally(&done);
        look();
    });
}

#[test]
fn rates_agree_with_what_is_sent() {
    let (fabric, pd) = open(Profile::Thor);
    let (_idle, (mut a, b)) = (pd.connected_pair().unwrap(), pd.connected_pair().unwrap());
    let (region, sender) = (pd.region(8192, Access::REMOTE_WRITE).unwrap(), a.number());
    let write = || {
        a.post_send(Request::write(pd.buffer(8192).unwrap(), region.remote())).unwrap();
        assert!(a.send_cq().wait(PATIENCE).unwrap().ok().is_ok());
        std::thread::sleep(Duration::from_millis(2));
    };
    while_repeating(write, || {
        let report = report(&fabric, |report| report["processes"][0]["state"] == "active");
        let flow = &report["processes"][0]["requested"];
        let rate = |value: &Value| value.as_f64().unwrap();
        let messages = rate(&flow["messages_per_second"]);
        assert_eq!((rate(&flow["bytes_per_second"]) / messages).round(), 8192.0);
        let mut rows = report["qps"].as_array().unwrap()[..2].iter();
        let busy = rows.find(|row| row["qp"] == sender.0).expect("busy QPs come first");
        assert_eq!((rate(&busy["packets_out_per_second"]) / messages).round(), 2.0);
        assert_eq!(row(&report, &b)["packets_out_per_second"], 0.0);
    });
}

#[test]
fn both_ends_wait_for_a_message() {
    let (fabric, pd) = open(Profile::Thor);
    let (mut a, mut b) = pd.connected_pair().unwrap();
    [&mut a, &mut b].into_iter().for_each(|qp| qp.post_recv(0, pd.buffer(8).unwrap()).unwrap());
    let cq = a.recv_cq();
    while_repeating(
        || assert!(cq.wait(Duration::from_millis(10)).is_err()),
        || {
            assert_says(&first_wait(&fabric, "no_message"), &["which has posted no send"]);
        },
    );
}

#[test]
fn among_thousands_the_one_that_waits_is_first() {
    let (fabric, pd) = open(Profile::Thor);
    let builder = pd.qp().depth(1, 1).cq(&pd.device().create_cq(16).unwrap());
    let _idle: Vec<_> = (0..9_998).map(|_| builder.create(Transport::Rc).unwrap()).collect();
    let (mut a, _b) = pd.connected_pair().unwrap();
    a.modify(&QpAttributes::to(QpState::Sqd)).unwrap();
    a.post_send(Request::send(b"hello")).unwrap();
    let report = report(&fabric, |report| report["waits"][0]["reason"] == "not_sending");
    assert_eq!(report["qps"].as_array().unwrap().len(), 10_000);
    assert_eq!(report["qps"][0]["qp"], a.number().0);

    let mut piped = top(&fabric).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    let first = BufReader::new(piped.stdout.take().unwrap()).lines().next().unwrap().unwrap();
    assert_says(&first, &["1 process, "]);
    let output = piped.wait_with_output().unwrap();
    assert!(output.status.success() && output.stderr.is_empty(), "{output:?}");
}

/// A child that is killed when this is dropped.
struct Kept(Child);

impl Kept {
    fn signal(&self, signal: Signal) {
        kill(Pid::from_raw(self.0.id() as i32), signal).unwrap();
    }
}

impl Drop for Kept {
    fn drop(&mut self) {
        let _ = self.0.kill().and_then(|()| self.0.wait());
    }
}

/// Not a test: the other process of those below. It lasts until its input ends.
#[test]
#[ignore = "other tests start it"]
fn peer() {
    let mut qp = Device::open().unwrap().alloc_pd().unwrap().qp().rc().unwrap();
    qp.connect(std::env::var(PEER_OF).unwrap().parse().unwrap()).unwrap();
    eprintln!("{}", qp.endpoint());
    std::io::stdin().read_to_end(&mut Vec::new()).unwrap();
}

fn start_peer(command: &mut Command, of: Endpoint) -> (Kept, Endpoint) {
    command.args(["--ignored", "--nocapture", "--exact", "peer"]).env(PEER_OF, of.to_string());
    command.stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::piped());
    let mut child = Kept(command.spawn().unwrap());
    let line = BufReader::new(child.0.stderr.as_mut().unwrap()).lines().next().unwrap().unwrap();
    (child, line.parse().unwrap())
}

fn connect_to_process(fabric: &Fabric, qp: &mut QueuePair, name: &str) -> Kept {
    let mut command = Command::new(std::env::current_exe().unwrap());
    command.arg0(name).env(Fabric::VARIABLE, fabric.path());
    let (child, endpoint) = start_peer(&mut command, qp.endpoint());
    qp.connect(endpoint).unwrap();
    child
}

#[test]
fn a_peer_that_is_stopped_and_then_killed() {
    let (fabric, pd) = open(Profile::Thor);
    let mut qp = pd.qp().rc().unwrap();
    let child = connect_to_process(&fabric, &mut qp, "/bin/server");
    let pid = child.0.id();
    child.signal(Signal::SIGSTOP);
    qp.post_recv(0, pd.buffer(8).unwrap()).unwrap();
    let report = report(&fabric, |report| report["waits"][0]["reason"] == "peer_stopped");
    let process = &report["processes"][0];
    assert_eq!((&process["pid"], &process["state"]), (&json!(pid), &json!("stopped")));
    let words = format!("of server (process {pid}), which is stopped");
    assert_says(&report["waits"].to_string(), &["waits for a message", &words]);
    drop(child);
    assert_says(&first_wait(&fabric, "peer_gone"), &[&format!("process {pid}, which has exited")]);
}

#[test]
fn a_command_line_cannot_steer_the_terminal() {
    let (fabric, pd) = open(Profile::Thor);
    let mut qp = pd.qp().rc().unwrap();
    let _child = connect_to_process(&fabric, &mut qp, "é\x1b[2J\u{9b}1m\r\n");
    qp.post_send(Request::send(b"hello")).unwrap();
    first_wait(&fabric, "no_receive");
    for option in ["--once", "--json"] {
        let text = printed(top(&fabric).arg(option));
        assert!(!text.contains(|c: char| c.is_control() && c != '\n'), "{text:?}");
        assert_says(&text, &["é\\", "u{1b}[2J"]);
    }
}

#[test]
fn the_fabric_of_a_private_run_is_listed() {
    let (_fabric, pd) = open(Profile::Thor);
    let mut run = Command::new(COMMAND);
    run.args(["run", "--private", "--"]).arg(std::env::current_exe().unwrap());
    let mark = format!("mark-{}", std::process::id());
    let (mut child, _) = start_peer(run.arg(&mark), pd.qp().rc().unwrap().endpoint());
    let list = printed(Command::new(COMMAND).args(["top", "--list", "--json"]));
    let list: Vec<Value> = serde_json::from_str(&list).unwrap();
    let ours = list.iter().find(|fabric| fabric["started_by"].to_string().contains(&mark)).unwrap();
    assert_eq!(ours["devices"], 1);
    let fabric = Fabric::at(ours["name"].as_str().unwrap()).unwrap();
    report(&fabric, |report| report["qps"][0]["state"] == "RTS");
    assert!(child.0.wait().unwrap().success());
}

#[test]
fn mistakes_are_named() {
    for (arguments, words) in [
        (["--interval", "0"], "from 0.1 to 3600"),
        (["--interval", "nan"], "from 0.1 to 3600"),
        (["--fabric", "/no/such/fabric"], "there is no fabric at /no/such/fabric"),
    ] {
        let output = Command::new(COMMAND).arg("top").args(arguments).output().unwrap();
        assert!(!output.status.success());
        assert_says(&String::from_utf8_lossy(&output.stderr), &[words]);
    }
}

#[test]
fn the_terminal_is_put_back_after_ctrl_c_or_a_signal() {
    let (fabric, pd) = open(Profile::Thor);
    let _pair = pd.connected_pair().unwrap();
    for signal in [None, Some(Signal::SIGTERM)] {
        let size = Winsize { ws_row: 6, ws_col: 30, ws_xpixel: 0, ws_ypixel: 0 };
        let pty = openpty(&size, None).unwrap();
        let (mut terminal, before) = (File::from(pty.master), tcgetattr(&pty.slave).unwrap());
        let mut command = top(&fabric);
        command.env("TERM", "xterm").stdin(pty.slave.try_clone().unwrap());
        let mut child = Kept(command.stdout(pty.slave.try_clone().unwrap()).spawn().unwrap());
        let mut keys = terminal.try_clone().unwrap();
        let mut read_up_to = |wanted: &str| {
            let mut seen = Vec::new();
            while !seen.ends_with(wanted.as_bytes()) {
                let mut byte = [0];
                terminal.read_exact(&mut byte).unwrap();
                seen.extend(byte);
            }
        };
        read_up_to("waiting");
        match signal {
            None => keys.write_all(b"\x03").unwrap(),
            Some(signal) => child.signal(signal),
        }
        read_up_to("\x1b[?1049l");
        let status = child.0.wait().unwrap();
        assert_eq!(status.signal(), signal.map(|signal| signal as i32));
        assert_eq!(tcgetattr(&pty.slave).unwrap(), before);
    }
}
