//! The results as Markdown.

use crate::case::Metric;
use crate::plan::{Pair, Row};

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

fn line(row: &Row) -> String {
    let rival = row.hardest();
    let median = |of: fn(&Pair) -> f64| figure(rival.spread(of)[1], row.ours.metric);
    let (ours, theirs) = (median(|pair| pair.ours), median(|pair| pair.theirs));
    let [least, ratio, most] = rival.spread(Pair::ratio);
    let [near, usual, far] = rival.spread(|pair| pair.cache_line_ns);
    let (name, against) = (&row.name, &rival.name);
    let target = row.target.zip(row.is_met());
    let target = target.map_or(String::new(), |(target, is_met)| {
        let side = if row.ours.metric == Metric::Latency { '≤' } else { '≥' };
        format!("{side} {target}x, {}", if is_met { "met" } else { "**missed**" })
    });
    format!(
        "| {name} | {against} | {ours} | {theirs} | **{ratio:.2}x** ({least:.2}–{most:.2}) \
         | {target} | {usual:.0} ({near:.0}–{far:.0}) |\n"
    )
}

fn table(lines: impl Iterator<Item = String>) -> String {
    let heading = "| Measured | Against | bnxt-re | Theirs | Ratio | Target | Cache line, ns |\n";
    [heading, "| --- | --- | --: | --: | --: | --- | --: |\n"].concat() + &lines.collect::<String>()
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
    let hardest = table(rows.iter().map(line));
    format!(
        "![Each ratio beside its target]({chart})\n\n\
         Measured on {}. Each figure is the median of {rounds} round(s), with the range in \
         brackets. A ratio is bnxt-re's figure over that of the run next to it, so it need not \
         equal the quotient of the two medians. Each row shows the peer against which bnxt-re \
         does worst.\n\n{hardest}",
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
