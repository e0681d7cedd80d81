//! `bnxt-re bench`: latency and rate between two processes, through the safe API.

mod cache_line;
mod case;
mod cores;
mod loops;
mod measure;
mod payload;
mod queues;
mod report;

pub use measure::serve;

use crate::arguments::Nics;
use anyhow::{Result, ensure};
use bnxt_re::{Atomicity, Device};
use case::{Case, Memory, Operation, name};
use clap::ValueEnum;
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use std::io::Write;
use std::time::Duration;

const SWEEP_SIZES: [usize; 4] = [8, 4 << 10, 64 << 10, 1 << 20];

/// What to measure.
#[derive(clap::Args)]
pub struct Options {
    /// What to measure; every operation if none is given
    #[arg(value_name = "OP")]
    operation: Option<Operation>,
    /// Bytes in a message, such as 8, 64K or 1MiB [default: 8 with OP, else several]
    #[arg(long, value_name = "BYTES", value_parser = case::parse_size)]
    size: Option<usize>,
    /// The memory that one-sided operations aim at [default: ordinary with OP, else both]
    #[arg(long)]
    memory: Option<Memory>,
    /// Connect this many more QPs on the same CQs, and leave them idle
    #[arg(long, value_name = "N", default_value_t = 0)]
    idle_qps: usize,
    /// How long to measure each case [default: 2 with OP, else 0.4]
    #[arg(long, value_parser = parse_seconds)]
    seconds: Option<Duration>,
    #[command(flatten)]
    nics: Nics,
    /// Print one JSON object for each case
    #[arg(long)]
    json: bool,
}

fn parse_seconds(text: &str) -> Result<Duration, &'static str> {
    let time = text.parse().ok().and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
    time.filter(|time| !time.is_zero()).ok_or("it must be a number above 0")
}

/// Why one of these real NICs cannot run a case.
fn obstacle(case: &Case, nics: &[Device]) -> Option<String> {
    nics.iter().find_map(|nic| match (case.memory, case.operation) {
        (Memory::Device, _) => {
            Some(format!("only the emulator has device memory, and {} is real", nic.name()))
        }
        (_, Operation::Cas | Operation::Faa) if nic.features().atomics == Atomicity::None => {
            Some(format!("{} has no atomics", nic.name()))
        }
        _ => None,
    })
}

impl Options {
    /// The cases that these NICs can run. There must be one.
    fn possible_cases(&self, nics: &[String]) -> Result<Vec<Case>> {
        ensure!(
            nics.len() <= 2,
            "there are two processes, so name one NIC or two, not {}",
            nics.len()
        );
        let nics = nics.iter().map(|name| Device::builder().nic(name).open());
        let (nics, mut cases) = (nics.collect::<Result<Vec<_>, _>>()?, self.cases()?);
        let first_obstacle = cases.iter().find_map(|case| obstacle(case, &nics));
        cases.retain(|case| obstacle(case, &nics).is_none());
        ensure!(!cases.is_empty(), first_obstacle.unwrap_or_default());
        Ok(cases)
    }

    fn cases(&self) -> Result<Vec<Case>> {
        let idle_qps = self.idle_qps;
        if let Some(operation) = self.operation {
            let (size, mut memory) = (self.size.unwrap_or(8), self.memory.unwrap_or_default());
            ensure!(operation.takes_size(size), "{} works on 8 bytes, not {size}", name(operation));
            if !operation.takes_memory(memory) {
                eprintln!("bnxt-re: a SEND lands in a posted buffer, which is ordinary memory");
                memory = Memory::Ordinary;
            }
            return Ok(vec![Case { operation, size, memory, idle_qps }]);
        }
        let sizes = self.size.map_or(SWEEP_SIZES.to_vec(), |size| vec![size]);
        let memories = self.memory.map_or(Memory::value_variants().to_vec(), |memory| vec![memory]);
        let mut cases = Vec::new();
        for &operation in Operation::value_variants() {
            for &memory in memories.iter().filter(|&&memory| operation.takes_memory(memory)) {
                let sizes = sizes.iter().filter(|&&size| operation.takes_size(size));
                cases.extend(sizes.map(|&size| Case { operation, size, memory, idle_qps }));
            }
        }
        Ok(cases)
    }
}

/// Measures each case that the options select, and prints the results.
pub fn run(options: &Options, out: &mut impl Write) -> Result<()> {
    let nics = options.nics.names()?;
    let cases = options.possible_cases(&nics)?;
    let is_sweep = options.operation.is_none();
    let time = options.seconds.unwrap_or(Duration::from_millis(if is_sweep { 400 } else { 2000 }));
    let bar = if is_sweep { ProgressBar::new(cases.len() as u64) } else { ProgressBar::hidden() }
        .with_style(ProgressStyle::with_template("{bar:32} {pos}/{len}  {msg}")?)
        .with_finish(ProgressFinish::AndClear);
    for (index, case) in cases.into_iter().enumerate() {
        bar.set_message(case.to_string());
        let report = measure::measure(case, &nics, time)?;
        let line = if options.json { serde_json::to_string(&report)? } else { report.row() };
        if index == 0 && !options.json {
            bar.suspend(|| writeln!(out, "{}", report::heading()))?;
        }
        bar.suspend(|| writeln!(out, "{line}"))?;
        bar.inc(1);
    }
    bar.finish_and_clear();
    if !options.json {
        writeln!(out, "\n{}", report::LEGEND)?;
    }
    Ok(())
}
