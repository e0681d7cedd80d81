//! `bnxt-re top`: the processes and queues of a fabric, and who waits for whom.
//!
//! `sample` asks the devices, `report` compares two samples, `waits` explains stalled QPs, `page`
//! lays the report out, and `screen` is the live view.

mod fabrics;
mod page;
mod rates;
mod report;
mod sample;
mod screen;
mod table;
mod waits;

use crate::text::count;
use anyhow::Result;
use bnxt_re::Fabric;
use clap::Args;
use report::{Activity, Observer, Wait};
use std::io::{self, BufWriter, IsTerminal, Write};
use std::time::Duration;

#[derive(Args)]
pub struct Options {
    /// Show this fabric, by name or by path, and not the user's default one
    #[arg(long, value_name = "NAME")]
    fabric: Option<String>,
    /// List the fabrics that are in use, private ones included, and exit
    #[arg(long, conflicts_with = "fabric")]
    list: bool,
    /// Print one report and exit, as when the output is not a terminal
    #[arg(long)]
    once: bool,
    /// Print one report as JSON, and exit
    #[arg(long)]
    json: bool,
    /// The seconds over which rates are measured, and between refreshes
    #[arg(long, value_name = "SECONDS", default_value = "1", value_parser = interval)]
    interval: Duration,
}

fn interval(text: &str) -> Result<Duration, &'static str> {
    let seconds = text.parse().ok().filter(|seconds| (0.1..=3600.0).contains(seconds));
    seconds.map(Duration::from_secs_f64).ok_or("it must be a number from 0.1 to 3600")
}

fn has_screen() -> bool {
    io::stdout().is_terminal() && std::env::var_os("TERM").is_none_or(|term| term != "dumb")
}

/// Sentences on who waits for whom, among the processes that `is_wanted` picks.
pub fn waits(fabric: &Fabric, is_wanted: impl Fn(u32) -> bool) -> Result<Vec<String>> {
    const INTERVAL: Duration = Duration::from_millis(500);
    const MAX_SHOWN: usize = 16;
    let mut report = Observer::new(fabric.clone())?.report_after(INTERVAL)?;
    report.waits.retain(|wait| is_wanted(wait.pid));
    report.processes.retain(|process| is_wanted(process.pid));
    let mut lines: Vec<_> = report.waits.iter().take(MAX_SHOWN).map(Wait::sentence).collect();
    if report.waits.len() > MAX_SHOWN {
        lines.push(format!("and {}", count(report.waits.len() - MAX_SHOWN, "more wait")));
    }
    let unseen = report.processes.iter().filter_map(|process| {
        let state = match process.state {
            Activity::Stopped => "is stopped",
            Activity::Silent => "does not answer",
            _ => return None,
        };
        Some(format!("process {} ({}) {state}", process.pid, process.command))
    });
    lines.extend(unseen.take(MAX_SHOWN));
    if lines.is_empty() {
        let is_active = report.processes.iter().any(|process| process.state == Activity::Active);
        lines.push(String::from(match report.processes.len() {
            0 => "no process has a device open",
            _ if is_active => "no QP is waiting, and RDMA traffic is still flowing",
            _ => "no QP is waiting, and there is no RDMA traffic",
        }));
    }
    Ok(lines)
}

pub fn run(options: &Options, out: &mut impl Write) -> Result<()> {
    let mut out = BufWriter::new(out);
    if options.list {
        let fabrics = fabrics::in_use();
        match options.json {
            true => writeln!(out, "{}", serde_json::to_string_pretty(&fabrics)?)?,
            false => page::fabrics(&fabrics).iter().try_for_each(|line| writeln!(out, "{line}"))?,
        }
        return Ok(out.flush()?);
    }
    let fabric = crate::arguments::existing_fabric(options.fabric.as_deref())?;
    if !options.once && !options.json && has_screen() {
        return screen::show(fabric, options.interval);
    }
    let report = Observer::new(fabric)?.report_after(options.interval)?;
    match options.json {
        true => writeln!(out, "{}", serde_json::to_string_pretty(&report)?)?,
        false => page::whole(&report).iter().try_for_each(|line| writeln!(out, "{line}"))?,
    }
    Ok(out.flush()?)
}
