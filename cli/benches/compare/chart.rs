//! The results as a bar chart.

use crate::plan::{Metric, Row};

pub const FILE: &str = "performance.svg";

const WIDTH: f64 = 860.0;
const LABELS: f64 = 270.0;
const BARS: f64 = 520.0;
const TOP: f64 = 58.0;
const ROW: f64 = 40.0;
const MET: &str = "#2a78b5";
const MISSED: &str = "#d9822b";
const FAINT: &str = "#656d76";

fn text(x: f64, y: f64, anchor: &str, colour: &str, words: &str) -> String {
    format!(r#"<text x="{x:.1}" y="{y:.1}" text-anchor="{anchor}" fill="{colour}">{words}</text>"#)
}

fn rectangle(x: f64, y: f64, width: f64, height: f64, colour: &str) -> String {
    format!(r#"<rect x="{x:.1}" y="{y:.1}" width="{width:.1}" height="{height}" fill="{colour}"/>"#)
}

/// Draws the rows that have a target.
pub fn svg(rows: &[Row]) -> String {
    let rows: Vec<_> = rows.iter().filter_map(|row| Some((row, row.target?))).collect();
    let most = rows.iter().map(|(row, target)| row.hardest().ratio().max(*target));
    let most = most.fold(1.0, f64::max).ceil();
    let x = |ratio: f64| LABELS + BARS * ratio / most;
    let bottom = TOP + ROW * rows.len() as f64;
    let height = bottom + 30.0;

    let legend = "The black mark is the target. Blue meets it, and orange does not.";
    let mut parts = vec![
        format!(
            r#"<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{height}" viewBox="0 0 {WIDTH} {height}" font-family="sans-serif" font-size="13">"#
        ),
        rectangle(0.0, 0.0, WIDTH, height, "white"),
        text(
            LABELS,
            22.0,
            "start",
            "black",
            "bnxt-re over its fastest peer: median of paired runs",
        ),
        text(LABELS, 42.0, "start", FAINT, legend),
    ];
    for tick in (0..=most as u32).step_by((most as usize).div_ceil(10)) {
        parts.push(rectangle(x(tick.into()), TOP, 1.0, bottom - TOP, "#d8dee4"));
        parts.push(text(x(tick.into()), bottom + 18.0, "middle", FAINT, &format!("{tick}x")));
    }
    for (index, (row, target)) in rows.into_iter().enumerate() {
        let (y, rival) = (TOP + ROW * index as f64, row.hardest());
        let (ratio, colour) =
            (rival.ratio(), if row.is_met() == Some(true) { MET } else { MISSED });
        let note = if row.ours.metric == Metric::Latency { " (less is better)" } else { "" };
        parts.extend([
            text(LABELS - 10.0, y + 17.0, "end", "black", &row.name),
            text(LABELS - 10.0, y + 32.0, "end", FAINT, &format!("over {}", rival.name)),
            rectangle(LABELS, y + 10.0, x(ratio) - LABELS, 20.0, colour),
            rectangle(x(target) - 1.0, y + 5.0, 2.0, 30.0, "black"),
            text(
                x(ratio.max(target)) + 8.0,
                y + 25.0,
                "start",
                "black",
                &format!("{ratio:.2}x{note}"),
            ),
        ]);
    }
    parts.join("\n") + "\n</svg>\n"
}
