//! The results as a bar chart.

use crate::case::Metric;
use crate::plan::Row;

pub const FILE: &str = "performance.svg";

const WIDTH: f64 = 900.0;
const LABELS: f64 = 480.0;
const BARS: f64 = 360.0;
const TOP: f64 = 58.0;
const ROW: f64 = 20.0;
const MET: &str = "#2a78b5";
const MISSED: &str = "#d9822b";
const FAINT: &str = "#656d76";

fn text(x: f64, y: f64, anchor: &str, colour: &str, words: &str) -> String {
    format!(r#"<text x="{x:.1}" y="{y:.1}" text-anchor="{anchor}" fill="{colour}">{words}</text>"#)
}

fn rectangle(x: f64, y: f64, width: f64, height: f64, colour: &str) -> String {
    format!(r#"<rect x="{x:.1}" y="{y:.1}" width="{width:.1}" height="{height}" fill="{colour}"/>"#)
}

/// Draws the rows that have a target, on a scale of powers of two.
pub fn svg(rows: &[Row]) -> String {
    let better = |row: &Row, ratio: f64| match row.ours.metric {
        Metric::Latency => ratio.recip(),
        _ => ratio,
    };
    let rows: Vec<_> = (rows.iter())
        .filter_map(|row| Some((row, better(row, row.worst()?.ratio), better(row, row.target?))))
        .collect();
    let powers = || rows.iter().flat_map(|(_, ratio, target)| [ratio.log2(), target.log2()]);
    let (least, most) =
        (powers().fold(-1.0, f64::min).floor(), powers().fold(1.0, f64::max).ceil());
    let x = |ratio: f64| LABELS + BARS * (ratio.log2() - least) / (most - least);
    let bottom = TOP + ROW * rows.len() as f64;
    let height = bottom + 30.0;

    let legend = "The black mark is the target. Blue meets it, and orange does not.";
    let mut parts = vec![
        format!(
            r#"<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{height}" viewBox="0 0 {WIDTH} {height}" font-family="sans-serif" font-size="12">"#
        ),
        rectangle(0.0, 0.0, WIDTH, height, "white"),
        text(
            10.0,
            22.0,
            "start",
            "black",
            "Times better than the hardest rival, with the worse placement of the cores",
        ),
        text(10.0, 42.0, "start", FAINT, legend),
    ];
    for tick in (least as i32..=most as i32).map(|power| 2_f64.powi(power)) {
        parts.push(rectangle(x(tick), TOP, 1.0, bottom - TOP, "#d8dee4"));
        parts.push(text(x(tick), bottom + 18.0, "middle", FAINT, &format!("{tick}x")));
    }
    for (index, &(row, ratio, target)) in rows.iter().enumerate() {
        let y = TOP + ROW * index as f64;
        let worst = row.worst().expect("it has a ratio");
        let colour = if row.misses(&worst) { MISSED } else { MET };
        let (left, right) = (x(ratio.min(1.0)), x(ratio.max(1.0)));
        parts.extend([
            text(10.0, y + 14.0, "start", "black", &row.name),
            text(LABELS - 10.0, y + 14.0, "end", FAINT, worst.rival),
            rectangle(left, y + 4.0, right - left, 12.0, colour),
            rectangle(x(target) - 1.0, y + 1.0, 2.0, 18.0, "black"),
            text(right.max(x(target)) + 8.0, y + 14.0, "start", "black", &format!("{ratio:.2}x")),
        ]);
    }
    parts.join("\n") + "\n</svg>\n"
}
