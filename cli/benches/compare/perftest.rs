//! Running Debian's perftest, unmodified, under `bnxt-re run`.

use crate::case::{Metric, Ours, Rig};
use crate::loopback;
use crate::peers::{Running, iterations, on_device};
use anyhow::{Context, Result};
use bnxt_re::Fabric;

/// The figure that one of perftest's programs gives. Its threads are not pinned.
pub fn run(program: &str, ours: &Ours, rig: Rig) -> Result<f64> {
    let (fabric, port, size) = (Fabric::private()?, loopback::fresh_port()?, ours.size);
    let (program, more) = program.split_once(' ').unwrap_or((program, ""));
    let is_latency = ours.metric == Metric::Latency;
    // It keeps a time stamp for each round trip, and the slowest take a wake-up each way.
    let count = if is_latency { 20_000 } else { (3 * iterations(size, false, rig)).max(1000) };
    // The count is for each QP.
    let qps = more.split(' ').skip_while(|&word| word != "-q").nth(1).map_or(Ok(1), str::parse)?;
    // With a part of a signalling period at the end, perftest miscounts and can stop polling.
    let count = if qps == 1 { count } else { (count / qps).next_multiple_of(16) };
    let options =
        format!("-F -p {port} -s {size} -n {count} {more}{}", if is_latency { "" } else { " -N" });
    let start = |server: Option<String>| {
        Running::start(on_device(&fabric, program).args(options.split_whitespace()).args(server))
    };
    let mut server = start(None)?;
    server.wait_until(|| loopback::is_listening(port))?;
    let text =
        start(Some(loopback::ADDRESS.to_string()))?.output().context("is perftest installed?")?;
    server.output()?;
    // The fifth column is the typical latency in microseconds, or millions of messages a second.
    let row = text.lines().skip_while(|line| !line.contains("#bytes")).nth(1);
    let figure = row.and_then(|row| row.split_whitespace().nth(4)?.parse::<f64>().ok());
    let figure = figure.with_context(|| format!("there is no result in:\n{text}"))?;
    Ok(if is_latency { figure * 1e3 } else { ours.figure_at(figure * 1e6) })
}
