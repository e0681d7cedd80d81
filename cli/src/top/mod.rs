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

use anyhow::Result;
use clap::Args;
use report::Observer;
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
