//! The results as Markdown.

use crate::case::Metric;
use crate::plan::{Placement, Row};

const START: &str = "<!-- compare:start -->";
const END: &str = "<!-- compare:end -->";

fn figure(value: f64, metric: Metric) -> String {
    match metric {
        Metric::Latency if value >= 1e3 => format!("{:.1} µs", value / 1e3),
        Metric::Latency => format!("{value:.0} ns"),
        Metric::Messages if value < 2e6 => format!("{:.2} M/s", value / 1e6),
        Metric::Messages => format!("{:.1} M/s", value / 1e6),
        Metric::Bytes => format!("{:.1} GB/s", value / 1e9),
    }
}

fn cells(row: &Row, placement: Placement) -> String {
    row.outcome(placement).map_or(" | | |".into(), |it| {
        let (ours, mark) =
            (figure(it.ours, row.ours.metric), if row.misses(&it) { " ✗" } else { "" });
        format!(" {ours} | **{:.2}x**{mark} | {:.0} ({}) |", it.ratio, it.cache_line_ns, it.pairs)
    })
}

fn line(row: &Row, placements: &[Placement]) -> String {
    let against = row.worst().map_or(&*row.rivals[0].name, |worst| worst.rival);
    let side = if row.ours.metric == Metric::Latency { '≤' } else { '≥' };
    let target = row.target.map_or(String::new(), |target| format!("{side} {target}x"));
    let cells: String = placements.iter().map(|&placement| cells(row, placement)).collect();
    format!("| {} | {against} | {target} |{cells}\n", row.name)
}

/// It has columns for each placement that the cores had.
fn table(rows: &[Row]) -> String {
    let has_occurred = |it: &Placement| rows.iter().any(|row| row.outcome(*it).is_some());
    let placements = Vec::from_iter(Placement::BOTH.into_iter().filter(has_occurred));
    let heading = |placement: &Placement| match placement {
        Placement::Close => " Close cores | Ratio | Line, ns |",
        Placement::Distant => " Distant cores | Ratio | Line, ns |",
    };
    format!(
        "| Measured | Against | Target |{}\n| --- | --- | --- |{}\n{}",
        String::from_iter(placements.iter().map(heading)),
        " --: | --: | --: |".repeat(placements.len()),
        String::from_iter(rows.iter().map(|row| line(row, &placements)))
    )
}

fn machine() -> String {
    let read = |path| std::fs::read_to_string(path).unwrap_or_default();
    let (cpus, kernel) = (read("/proc/cpuinfo"), read("/proc/sys/kernel/osrelease"));
    let model = cpus.lines().find_map(|line| line.strip_prefix("model name")?.split_once(": "));
    let model = model.map_or(std::env::consts::ARCH, |(_, model)| model);
    let count = std::thread::available_parallelism().map_or(1, usize::from);
    format!("{count} CPUs ({model}), Linux {}", kernel.trim())
}

pub fn markdown(rows: &[Row], rounds: u32, chart: &str) -> String {
    let hardest = table(rows);
    format!(
        "![Each ratio beside its target]({chart})\n\n\
         Measured on {}, in {rounds} round(s). A ratio is bnxt-re's figure over that of the run next to \
         it, against the peer with which bnxt-re does worst, and ✗ marks a missed target. Figures are \
         medians, and the number of rounds with that placement follows the cache line's time.\n\n{hardest}",
        machine()
    )
}

/// Replaces what is between a page's two markers, which are added at its end if it has none.
pub fn splice(page: &str, section: &str) -> String {
    let around =
        page.split_once(START).and_then(|(before, rest)| Some((before, rest.split_once(END)?.1)));
    let (before, after) = around.unwrap_or((page, "\n"));
    format!("{before}{START}\n\n{section}\n{END}{after}")
}
