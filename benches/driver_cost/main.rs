//! Counts the instructions in a post and in a poll: `cargo bench --bench driver_cost`.
//!
//! It reruns itself under callgrind, and prints a Markdown table. With `-- --time` it prints
//! nanoseconds instead, and needs no valgrind.
//!
//! The counts without the device repeat exactly. Those with it do not: callgrind is so
//! slow that the progress thread steps in, and takes work or the bias of a lock.

mod alone;
mod completer;
#[path = "../../tests/mock_device/mod.rs"]
mod mock_device;
mod verbs;
mod with_device;

use bnxt_re::Profile;
use std::error::Error;
use std::process::Command;
use std::time::{Duration, Instant};

/// Requests or completions in each measured batch.
const BATCH: usize = 256;
/// Requests or completions in each call, for the cases that take several.
const CHAIN: usize = 16;
const COUNTED_BATCHES: usize = 9;
const TIMED_BATCHES: usize = 1000;
/// Asks for the batches alone, as run under callgrind.
const CHILD: &str = "--batches";

#[derive(Clone, Copy)]
enum Case {
    Post(Post),
    PostReceive,
    PollSends { per_call: usize },
    PollReceives { per_call: usize },
    PollEmpty,
}

#[derive(Clone, Copy, PartialEq)]
enum Post {
    InlineSend,
    UnsignalledSend,
    Write,
    FetchAdd,
    WriteChain,
}

const CASES: [(&str, Case); 11] = [
    ("SEND, inline", Case::Post(Post::InlineSend)),
    ("SEND, inline, unsignalled", Case::Post(Post::UnsignalledSend)),
    ("WRITE", Case::Post(Post::Write)),
    ("Fetch-and-add", Case::Post(Post::FetchAdd)),
    ("WRITE, 16 a call", Case::Post(Post::WriteChain)),
    ("Receive", Case::PostReceive),
    ("Poll a send", Case::PollSends { per_call: 1 }),
    ("Poll sends, 16 a call", Case::PollSends { per_call: CHAIN }),
    ("Poll a receive", Case::PollReceives { per_call: 1 }),
    ("Poll receives, 16 a call", Case::PollReceives { per_call: CHAIN }),
    ("Poll an empty CQ", Case::PollEmpty),
];

const SUBJECTS: [&str; 3] = ["driver alone", "`ibv_*` alone", "with device"];

/// A QP under test. Each step handles one batch.
trait Subject {
    fn post_sends(&mut self, post: Post);
    fn post_receives(&mut self);
    /// Polls until it has `count` completions.
    fn poll(&mut self, count: usize, per_call: usize);
    fn poll_empty(&mut self);

    // The other party's steps, which are never measured.
    fn expect_sends(&mut self, _: Post) {}
    fn complete_sends(&mut self, post: Post);
    fn complete_receives(&mut self);
    fn retire_peer(&mut self) {}
}

/// Callgrind counts what happens inside this function, and nothing else.
#[inline(never)]
fn counted(step: &mut dyn FnMut()) {
    std::hint::black_box(step)();
    // A tail call would leave the function too early.
    std::hint::black_box(());
}

fn timed(mut step: impl FnMut()) -> Duration {
    let start = Instant::now();
    counted(&mut step);
    start.elapsed()
}

fn run_batch(subject: &mut dyn Subject, case: Case) -> Duration {
    match case {
        Case::Post(post) => {
            subject.expect_sends(post);
            let elapsed = timed(|| subject.post_sends(post));
            subject.complete_sends(post);
            subject.poll(if post == Post::UnsignalledSend { 1 } else { BATCH }, 1);
            elapsed
        }
        Case::PostReceive => {
            let elapsed = timed(|| subject.post_receives());
            subject.complete_receives();
            subject.poll(BATCH, 1);
            subject.retire_peer();
            elapsed
        }
        Case::PollSends { per_call } => {
            subject.expect_sends(Post::InlineSend);
            subject.post_sends(Post::InlineSend);
            subject.complete_sends(Post::InlineSend);
            timed(|| subject.poll(BATCH, per_call))
        }
        Case::PollReceives { per_call } => {
            subject.post_receives();
            subject.complete_receives();
            let elapsed = timed(|| subject.poll(BATCH, per_call));
            subject.retire_peer();
            elapsed
        }
        Case::PollEmpty => timed(|| subject.poll_empty()),
    }
}

/// Runs every case on every subject, and gives each batch's nanoseconds.
fn run_all(batches: usize) -> bnxt_re::Result<Vec<u64>> {
    let mut subjects: Vec<Box<dyn Subject>> = Vec::new();
    for profile in Profile::ALL {
        subjects.push(Box::new(alone::Alone::new(profile)?));
        subjects.push(Box::new(verbs::Verbs::new(profile)?));
        subjects.push(Box::new(with_device::WithDevice::new(profile)?));
    }
    let mut times = Vec::new();
    for (_, case) in CASES {
        for subject in &mut subjects {
            times.extend((0..batches).map(|_| run_batch(&mut **subject, case).as_nanos() as u64));
        }
    }
    Ok(times)
}

/// Each batch's instructions, in the order of [`run_all`].
fn count_all() -> Result<Vec<u64>, Box<dyn Error>> {
    let report = tempfile::NamedTempFile::new()?;
    let status = Command::new("valgrind")
        .args(["--tool=callgrind", "--quiet", "--collect-atstart=no", "--combine-dumps=yes"])
        .args(["--toggle-collect=driver_cost::counted", "--dump-after=driver_cost::counted"])
        .arg(format!("--callgrind-out-file={}", report.path().display()))
        .arg(std::env::current_exe()?)
        .arg(CHILD)
        .status()
        .map_err(|error| format!("cannot run valgrind, which does the counting: {error}"))?;
    if !status.success() {
        return Err(format!("valgrind ended with {status}").into());
    }
    let report = std::fs::read_to_string(report)?;
    let totals = report.lines().filter_map(|line| line.strip_prefix("totals: ")?.parse().ok());
    Ok(totals.filter(|&total| total != 0).collect())
}

/// Prints the median batch of each case and subject, for one request or completion.
fn print_table(unit: &str, decimals: usize, mut samples: Vec<u64>, batches: usize) {
    let row = SUBJECTS.len() * Profile::ALL.len() * batches;
    assert_eq!(samples.len(), CASES.len() * row, "each batch gives one sample");
    let columns = Profile::ALL.map(|chip| SUBJECTS.map(|name| format!(" {chip}, {name} |")));
    let columns = columns.as_flattened();
    println!("| {unit} |{}\n|---|{}", columns.concat(), "--:|".repeat(columns.len()));
    for ((name, _), samples) in CASES.iter().zip(samples.chunks_mut(row)) {
        print!("| {name} |");
        for samples in samples.chunks_mut(batches) {
            let median = *samples.select_nth_unstable(batches / 2).1;
            print!(" {:.decimals$} |", median as f64 / BATCH as f64);
        }
        println!();
    }
}

fn main() -> Result<(), Box<dyn Error>> {
    let given = |option| std::env::args().any(|argument| argument == option);
    if given(CHILD) {
        run_all(COUNTED_BATCHES)?;
    } else if given("--time") {
        print_table("Nanoseconds", 1, run_all(TIMED_BATCHES)?, TIMED_BATCHES);
    } else {
        print_table("Instructions", 0, count_all()?, COUNTED_BATCHES);
    }
    Ok(())
}
