//! Each program in `tests/gallery` makes one mistake, and must be told what its comment says.

use crate::harness::{Lab, Stack, free_port, source};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use std::fs;

/// The stock provider refuses these posts and sizes, or does the flush, without the device seeing
/// it.
const NATIVE_ONLY: [&str; 7] = [
    "flushed_receives",
    "inline_too_long",
    "never_polled",
    "never_signalled",
    "queue_too_deep",
    "send_before_rts",
    "too_many_receives",
];

struct Example {
    name: String,
    says: Vec<String>,
    hangs: bool,
}

impl Example {
    fn all() -> impl Iterator<Item = Self> {
        let files = fs::read_dir(source("tests/gallery")).unwrap();
        let names = files.map(|file| file.unwrap().file_name().into_string().unwrap());
        names.filter_map(|name| name.strip_suffix(".c").map(Self::named))
    }

    fn named(name: &str) -> Self {
        let text = fs::read_to_string(source(&format!("tests/gallery/{name}.c"))).unwrap();
        let comment = text.split_once("\n */").unwrap().0.replace("\n *", "");
        let says: Vec<_> = comment.split(" Says: ").skip(1).map(String::from).collect();
        assert!(!says.is_empty(), "{name} expects nothing");
        Self { name: name.into(), says, hangs: comment.contains("Hangs.") }
    }

    fn compile(&self, lab: &Lab) {
        lab.compile(&self.name, &[&format!("tests/gallery/{}.c", self.name)], "-O0 -libverbs");
    }

    /// The first sentence that the output lacks, with the numbers that the program printed.
    fn unsaid(&self, output: &str) -> Option<String> {
        let numbers = || output.lines().filter_map(|line| line.split_once('='));
        let fill = |text: String, (name, value)| text.replace(&format!("{{{name}}}"), value);
        let mut sentences = self.says.iter().map(|says| numbers().fold(says.clone(), fill));
        sentences.find(|sentence| !output.contains(sentence))
    }

    fn check(&self, stack: Stack, options: &str) {
        let lab =
            Lab::new(stack).options(options).options(if self.hangs { "--explain" } else { "" });
        self.compile(&lab);
        let running = lab.start(&format!("./{}", self.name));
        let finished = match self.hangs {
            true => running.until("say why", |run| self.unsaid(&run.output()).is_none()).stop(),
            false => running.wait(),
        };
        assert!(!finished.status.success(), "{} got away with it", self.name);
        assert_eq!(self.unsaid(&finished.output), None, "{}", self.name);
    }
}

#[test]
fn each_mistake_is_explained() {
    assert!(Example::all().count() >= 20);
    Example::all().for_each(|example| example.check(Stack::Debian, ""));
}

#[test]
fn the_stock_provider_gets_the_same_but_for_ids() {
    for mut example in Example::all().filter(|example| !NATIVE_ONLY.contains(&&*example.name)) {
        for says in &mut example.says {
            *says = says.replace(" (wr_id 7)", "").replace(" (wr_id 3)", "");
        }
        example.check(Stack::Conda, "--driver stock");
    }
    let mut flush = Example::named("flushed_receives");
    flush.says[0] = "on QP {qp} gets WR_FLUSH_ERR, since the QP stopped when SEND failed \
        with LOC_PROT_ERR: its own memory was refused: key 0x0 is unknown"
        .into();
    flush.check(Stack::Conda, "--driver stock");
}

#[test]
fn a_full_queue_of_variable_wqes_is_read_rightly() {
    for name in ["never_signalled", "never_polled"] {
        let mut example = Example::named(name);
        // Short WQEs take less than their share of the ring, so more than were asked for fit.
        example.says[0] = match name {
            "never_signalled" => "unsignalled requests, so no completion will ever free it",
            _ => "requests; room comes back when a signalled one's completion is polled",
        }
        .into();
        example.check(Stack::Debian, "--profile thor2");
    }
}

#[test]
fn a_run_is_silent_unless_it_fails_or_is_interrupted() {
    let (lab, example) = (Lab::new(Stack::Debian), Example::named("cq_still_used"));
    example.compile(&lab);
    assert!(!lab.run("sh -c './cq_still_used; true'").output.contains("bnxt-re:"));

    let script = "trap \"exit 0\" TERM; ./cq_still_used; echo idle; while :; do sleep 0.05; done";
    let running = lab.start(&format!("sh -c '{script}'"));
    let finished = running.until("idle", |run| run.output().contains("idle")).stop();
    assert!(finished.status.success());
    assert_eq!(example.unsaid(&finished.output), None);
}

#[test]
fn a_killed_process_still_explains_itself() {
    let (lab, example) = (Lab::new(Stack::Debian), Example::named("no_receive_for_ever"));
    example.compile(&lab);
    // The program hangs. Its explanation goes to a file, which shows when to kill it.
    let running = lab.start("sh -c 'BNXT_RE_EXPLAIN=1 exec ./no_receive_for_ever 2>live'");
    let has_spoken = |_: &_| fs::metadata(lab.path().join("live")).is_ok_and(|it| it.len() > 0);
    let running = running.until("say why", has_spoken);
    let before = running.output();
    let pid = before.lines().find_map(|line| line.strip_prefix("pid=")).unwrap();
    kill(Pid::from_raw(pid.parse().unwrap()), Signal::SIGKILL).unwrap();
    assert_eq!(example.unsaid(&running.wait().output), None);
}

#[test]
fn live_repeats_are_folded() {
    let lab = Lab::new(Stack::Debian).options("--explain");
    Example::named("never_signalled").compile(&lab);
    let output = lab.start("./never_signalled").wait().output;
    let endings = output.lines().filter_map(|line| Some(line.split_once("poll for it.")?.1));
    let counts = [10, 100, 1000, 10_000, 100_000].map(|count| format!(" [{count} times]"));
    assert_eq!(endings.skip(1).collect::<Vec<_>>(), counts);
}

#[test]
fn a_client_with_no_server_is_told_so() {
    let (lab, port) = (Lab::new(Stack::Debian), free_port());
    let output = lab.start(&format!("rping -c -a 127.0.0.1 -p {port}")).wait().output;
    assert!(output.contains(&format!("REJECTED: nothing listens at 127.0.0.1:{port}")), "{output}");
}

#[test]
fn stats_count_a_device_that_rust_opens() {
    let counters = Lab::new(Stack::Debian).run("./bnxt-re demo").counters;
    assert!(counters.requested.sends > 0 && counters.requested.sends == counters.served.sends);
}
