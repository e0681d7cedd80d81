//! Runs `bnxt-re bench`, perftest and `comm` in turns with their peers, and writes the ratios and
//! a chart into `docs/reference/`.
//!
//! `cargo bench -p bnxt-re-cli --bench compare -- --conda PREFIX`

mod case;
mod chart;
mod copies;
#[path = "../../src/bench/cores.rs"]
mod cores;
mod echo;
mod loopback;
mod mpi;
mod peers;
mod perftest;
mod plan;
mod ranks;
mod rows;
mod sweep;
mod table;
mod traffic;

use anyhow::{Context, Result, ensure};
use case::Rig;
use clap::Parser;
use indicatif::ProgressBar;
use plan::Pair;
use std::fs;
use std::path::PathBuf;

/// Measures bnxt-re in turns with UCX, libfabric, Open MPI, process_vm_writev and memcpy.
#[derive(Parser)]
struct Options {
    /// A prefix with conda-forge's ucx, libfabric and openmpi, to run beside Debian's
    #[arg(long, env = "BNXT_RE_CONDA", value_name = "PREFIX")]
    conda: Option<PathBuf>,
    /// How often to measure each pair
    #[arg(long, default_value_t = 7, value_parser = clap::value_parser!(u32).range(1..))]
    rounds: u32,
    /// About how long each measurement takes
    #[arg(long, default_value_t = 400, value_parser = clap::value_parser!(u64).range(1..))]
    millis: u64,
    /// Measure only the rows whose name contains this (or `THIS|THAT`), and print them without writing files
    #[arg(long, value_name = "TEXT")]
    only: Option<String>,
    /// Print the bandwidth of each kind of transfer at each size, with no peer, and mark cliffs
    #[arg(long)]
    sweep: bool,
    /// The folder of performance.md and its chart
    #[arg(long, default_value = concat!(env!("CARGO_MANIFEST_DIR"), "/../docs/reference"))]
    docs: PathBuf,
    /// Given by `cargo bench`
    #[arg(long, hide = true)]
    bench: bool,
    /// Be the sleeping target of process_vm_writev, with this many bytes
    #[arg(long, hide = true)]
    lend: Option<usize>,
    /// Be one of two ranks
    #[arg(long, hide = true, num_args = 3, value_names = ["WORK", "BYTES", "SECONDS"])]
    rank: Vec<String>,
    /// Be an echo server on tokio or, with a port, its client
    #[arg(long, hide = true, num_args = 3..=4)]
    echo: Vec<String>,
}

fn main() -> Result<()> {
    let options = Options::parse();
    if let Some(size) = options.lend {
        return copies::lend(size);
    }
    if let [work, size, seconds] = &options.rank[..] {
        return ranks::run(work, size.parse()?, seconds.parse()?);
    }
    if !options.echo.is_empty() {
        return echo::run(&options.echo);
    }
    if !options.bench {
        println!("compare is a benchmark: run it with `cargo bench`");
        return Ok(());
    }
    let cpus = cores::choose_two().context("the comparison needs two cores")?;
    let rig = Rig { cpus, seconds: options.millis as f64 / 1e3 };
    let only = options.only.as_deref().unwrap_or_default();
    traffic::compile()?;
    loopback::isolate()?;
    if options.sweep {
        return sweep::run(only, options.rounds, rig);
    }
    let builds = peers::Builds::find(options.conda.as_deref())?;
    let mut rows = rows::all(&builds, &mpi::Settings::compile(&builds.conda)?);
    rows.retain(|row| only.split('|').any(|text| row.name.contains(text)));
    ensure!(!rows.is_empty(), "no row has that in its name");

    let pairs: usize = rows.iter().map(|row| row.rivals.len()).sum();
    let bar = ProgressBar::new(pairs as u64 * u64::from(options.rounds));
    let mut cache_line_ns = plan::cache_line_ns(rig)?;
    for round in 0..options.rounds {
        for row in &mut rows {
            for rival in &mut row.rivals {
                // Neither side always goes first.
                let pair =
                    Pair::measure(&row.ours, &rival.probe, round % 2 == 0, &mut cache_line_ns, rig);
                rival.pairs.push(pair.with_context(|| format!("{}, {}", row.name, rival.name))?);
                bar.inc(1);
            }
        }
    }
    bar.finish_and_clear();

    let section = table::markdown(&rows, options.rounds, chart::FILE);
    println!("{section}");
    if options.only.is_none() {
        let page = options.docs.join("performance.md");
        fs::create_dir_all(&options.docs)?;
        let old = if page.exists() { fs::read_to_string(&page)? } else { String::new() };
        fs::write(&page, table::splice(&old, &section))?;
        fs::write(options.docs.join(chart::FILE), chart::svg(&rows))?;
    }
    Ok(())
}
