//! Times the control path, and prints Markdown tables: `cargo bench --bench control_path`.
//!
//! It needs a C compiler, and the headers of libibverbs and librdmacm.

mod rust;

use anyhow::{Context, Result, ensure};
use nix::sys::resource::{Resource, setrlimit};
use std::process::{Command, Stdio};

/// Each figure is the median of this many new processes.
const RUNS: usize = 3;
/// Asks for the Rust cases alone. The arguments of `verbs.c` follow.
const CHILD: &str = "--rust-cases";
/// Asks for the other end of the Rust cases' QPs.
const PEER: &str = "--rust-peer";
const DESCRIPTORS: u64 = 1024;

fn median(mut values: Vec<f64>) -> f64 {
    values.sort_by(f64::total_cmp);
    values[values.len() / 2]
}

fn output(command: &mut Command) -> Result<String> {
    let output = command.stderr(Stdio::inherit()).output();
    let output = output.with_context(|| format!("cannot run {command:?}"))?;
    ensure!(output.status.success(), "{command:?} failed");
    Ok(String::from_utf8(output.stdout)?)
}

fn cell(values: Vec<f64>) -> String {
    match (!values.is_empty()).then(|| median(values)) {
        None => String::new(),
        Some(value @ ..10.0) => format!("{value:.1}"),
        Some(value) => format!("{value:.0}"),
    }
}

/// Prints a column for each command, and a row for each figure that they name.
fn table(mut columns: Vec<(String, Command)>) -> Result<()> {
    let (mut rows, width) = (Vec::<(String, Vec<Vec<f64>>)>::new(), columns.len());
    for column in (0..width).cycle().take(RUNS * width) {
        for line in output(&mut columns[column].1)?.lines() {
            let (name, value) = line.split_once('\t').context("a line has no figure")?;
            let row = rows.iter().position(|row| row.0 == name).unwrap_or_else(|| {
                rows.push((name.into(), vec![Vec::new(); width]));
                rows.len() - 1
            });
            rows[row].1[column].push(value.parse()?);
        }
    }
    let titles: Vec<_> = columns.into_iter().map(|(title, _)| title).collect();
    println!("| What | {} |\n| --- |{}", titles.join(" | "), " --: |".repeat(width));
    for (name, values) in rows {
        println!("| {name} | {} |", values.into_iter().map(cell).collect::<Vec<_>>().join(" | "));
    }
    println!();
    Ok(())
}

fn measure() -> Result<()> {
    let (folder, this) = (tempfile::tempdir()?, std::env::current_exe()?);
    let (verbs, fabric) = (folder.path().join("verbs"), folder.path().join("fabric"));
    let source = concat!(env!("CARGO_MANIFEST_DIR"), "/benches/control_path/verbs.c");
    output(Command::new("cc").args(["-O2", source, "-libverbs", "-lrdmacm", "-o"]).arg(&verbs))?;
    setrlimit(Resource::RLIMIT_NOFILE, DESCRIPTORS, DESCRIPTORS)?;
    let both = |size: &str, tenths: Option<&str>| {
        let mut rust = Command::new(&this);
        rust.arg(CHILD).args(tenths).env(bnxt_re::Fabric::VARIABLE, &fabric);
        let mut launched = Command::new(env!("CARGO_BIN_EXE_bnxt-re"));
        launched.args(["run", "--private", "--"]).arg(&verbs).args(tenths);
        [(format!("Rust{size}"), rust), (format!("libibverbs{size}"), launched)]
    };
    table(both("", None).into())?;
    let ([a, b], [c, d]) = (both(", a tenth", Some("1")), both(", all", Some("10")));
    table(vec![a, c, b, d])
}

fn main() -> Result<()> {
    let arguments: Vec<_> = std::env::args().skip(1).collect();
    match arguments.iter().map(String::as_str).collect::<Vec<_>>()[..] {
        [CHILD] => rust::single_calls(),
        [CHILD, tenths] => rust::many_objects(tenths.parse()?),
        [PEER, tenths] => rust::peer(tenths.parse()?),
        _ => measure(),
    }
}
