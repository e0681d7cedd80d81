//! Counts the instructions in a post and its poll, on a libibverbs whose device does nothing:
//! `cargo run --release --manifest-path benches/verbs_cost/Cargo.toml`.
//!
//! Each subject runs twice under callgrind, for two numbers of rounds, so that the difference leaves
//! out its set-up. The counts include the loop and the library, which are the same for all.

mod ours;
#[cfg(feature = "peers")]
mod with_ibverbs;
#[cfg(feature = "peers")]
mod with_sideway;

use std::error::Error;
use std::ffi::OsString;
use std::path::Path;
use std::process::Command;

type Result<T> = std::result::Result<T, Box<dyn Error>>;

const ROUNDS: u64 = 20_000;
const CHAIN: usize = 16;
const BYTES: usize = 64;

#[derive(Clone, Copy, PartialEq)]
enum Case {
    Send,
    Inline,
    Write,
    Receive,
    Chain,
}

const CASES: [(Case, &str, &str); 5] = [
    (Case::Send, "send", "SEND"),
    (Case::Inline, "inline", "SEND, inline"),
    (Case::Write, "write", "WRITE"),
    (Case::Receive, "receive", "Receive"),
    (Case::Chain, "chain", "16 WRITEs in one call, the last signalled"),
];

/// Posts and polls a request for each id below `rounds`, and gives the sum of the completions' ids.
/// It gives `None` if the API has no such request.
type Loop = fn(Case, u64) -> Result<Option<u64>>;

const SUBJECTS: &[(&str, Loop)] = &[
    ("bnxt-re", ours::run),
    #[cfg(feature = "peers")]
    ("`ibverbs`", with_ibverbs::run),
    #[cfg(feature = "peers")]
    ("`sideway`, basic", with_sideway::basic),
    #[cfg(feature = "peers")]
    ("`sideway`, extended", with_sideway::extended),
];

/// The exit status of a subject that lacks a case.
const LACKS_CASE: i32 = 3;

fn compile(source: &str, output: &Path, options: &[&str]) -> Result<()> {
    let source = Path::new(env!("CARGO_MANIFEST_DIR")).join(source);
    let mut command = Command::new("cc");
    command.arg("-O2").arg(&source).arg("-o").arg(output).arg("-L").arg(output.with_file_name(""));
    let status = command.args(options).status()?;
    status.success().then_some(()).ok_or_else(|| format!("cannot compile {source:?}").into())
}

fn instructions(
    folder: &Path,
    program: &[OsString],
    case: &str,
    rounds: u64,
) -> Result<Option<u64>> {
    let (report, mut option) = (folder.join("report"), OsString::from("--callgrind-out-file="));
    option.push(&report);
    let status = Command::new("valgrind")
        .args(["--tool=callgrind".into(), "--quiet".into(), option])
        .args(program)
        .args([case, &rounds.to_string()])
        .env("LD_LIBRARY_PATH", folder)
        .status()
        .map_err(|error| format!("cannot run valgrind, which does the counting: {error}"))?;
    match status.code() {
        Some(0) => {
            let report = std::fs::read_to_string(report)?;
            let total = report.lines().find_map(|line| line.strip_prefix("totals: "));
            Ok(Some(total.ok_or("callgrind gave no total")?.parse()?))
        }
        Some(LACKS_CASE) => Ok(None),
        _ => Err(format!("{program:?} {case} ended with {status}").into()),
    }
}

fn print_table() -> Result<()> {
    let scratch = tempfile::tempdir()?;
    let folder = scratch.path();
    let shared = ["-shared", "-fPIC", "-Wl,-soname,libibverbs.so.1"];
    compile("null_verbs.c", &folder.join("libibverbs.so.1"), &shared)?;
    let mut programs: Vec<(&str, Vec<OsString>)> = Vec::new();
    for (title, option) in [("C", "-DFRESH"), ("C, request kept", "-DKEPT")] {
        compile("plain.c", &folder.join(&option[2..]), &[option, "-l:libibverbs.so.1"])?;
        programs.push((title, vec![folder.join(&option[2..]).into()]));
    }
    for &(title, _) in SUBJECTS {
        programs.push((title, vec![std::env::current_exe()?.into(), title.into()]));
    }
    let titles: String = programs.iter().map(|(title, _)| format!(" {title} |")).collect();
    println!("| Post and poll |{titles}\n| --- |{}", " --: |".repeat(programs.len()));
    for (_, case, title) in CASES {
        print!("| {title} |");
        for (_, program) in &programs {
            let short = instructions(folder, program, case, ROUNDS)?;
            match short.zip(instructions(folder, program, case, 2 * ROUNDS)?) {
                Some((short, long)) => print!(" {:.0} |", (long - short) as f64 / ROUNDS as f64),
                None => print!(" |"),
            }
        }
        println!();
    }
    Ok(())
}

fn main() -> Result<()> {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    let [subject, case, rounds] = &arguments[..] else { return print_table() };
    let (_, run) = SUBJECTS.iter().find(|it| it.0 == subject).ok_or("no such subject")?;
    let (case, ..) = CASES.into_iter().find(|it| it.1 == case).ok_or("no such case")?;
    let rounds: u64 = rounds.parse()?;
    let Some(sum) = run(case, rounds)? else { std::process::exit(LACKS_CASE) };
    assert_eq!(sum, rounds * (rounds - 1) / 2, "each request completes once");
    Ok(())
}
