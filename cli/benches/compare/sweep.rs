//! Looking for cliffs: each kind of transfer, at sizes from a byte to 256 MiB.

use crate::case::{Metric, Ours, Program, Rig};
use crate::plan::spread;
use anyhow::Result;
use indicatif::ProgressBar;

/// The least bandwidth wanted of a size, as a share of that of half the size.
const FLOOR: f64 = 0.7;
const LARGEST: usize = (256 << 20) - 1;

/// A kind of transfer, and the sizes that it can have.
type Shape = (&'static str, Program, &'static str, std::ops::RangeInclusive<usize>);

const SHAPES: [Shape; 20] = [
    ("Rust SEND", Program::Bench, "send", 1..=LARGEST),
    ("Rust WRITE", Program::Bench, "write", 1..=LARGEST),
    ("Rust READ", Program::Bench, "read", 1..=LARGEST),
    ("Verbs SEND", Program::Traffic, "stream offset=3", 1..=LARGEST),
    ("Verbs WRITE", Program::Traffic, "stream offset=3 write=1", 1..=LARGEST),
    ("Verbs READ", Program::Traffic, "stream offset=3 read=1", 1..=LARGEST),
    ("Three SGEs", Program::Traffic, "stream offset=3 pieces=3", 3..=LARGEST),
    ("Cold buffers", Program::Traffic, "stream offset=3 span=100000000", 1..=LARGEST),
    ("Both ways", Program::Traffic, "stream offset=3 both=1", 1..=LARGEST),
    ("SRQ", Program::Traffic, "stream offset=3 srq=1", 1..=LARGEST),
    ("UD", Program::Traffic, "stream offset=3 ud=1", 1..=4096),
    ("Events", Program::Traffic, "stream offset=3 events=1", 1..=LARGEST),
    ("comm send", Program::Ranks, "stream", 1..=LARGEST),
    ("comm both ways", Program::Ranks, "exchange", 1..=LARGEST),
    ("comm put", Program::Ranks, "put-run", 1..=LARGEST),
    ("comm get", Program::Ranks, "get-run", 1..=LARGEST),
    ("UCX tag", Program::Ucx, "tag_bw", 1..=LARGEST),
    ("UCX put", Program::Ucx, "ucp_put_bw", 1..=LARGEST),
    ("UCX get", Program::Ucx, "ucp_get", 1..=LARGEST),
    ("memcpy", Program::Memcpy, "", 1..=LARGEST),
];

/// Each is about twice the last, and just past a power of two, where thresholds tend to be.
fn sizes() -> impl Iterator<Item = usize> {
    (1..28).map(|power| (1 << power) + (1 << power) / 33 + 1).chain([1, LARGEST])
}

/// Prints the bandwidth of each shape whose name contains `only`, and each step that is too steep.
pub fn run(only: &str, rounds: u32, rig: Rig) -> Result<()> {
    let shapes: Vec<_> = SHAPES.iter().filter(|shape| shape.0.contains(only)).collect();
    for (name, program, operation, range) in shapes {
        let mut sizes: Vec<_> = sizes().filter(|size| range.contains(size)).collect();
        sizes.sort_unstable();
        let bar = ProgressBar::new(sizes.len() as u64 * u64::from(rounds));
        let measure = |&size: &usize| {
            bar.inc(1);
            Ours::new(*program, operation, size, Metric::Bytes).figure(rig)
        };
        // Sizes that are compared are measured one straight after the other.
        let round = |_| sizes.iter().map(measure).collect::<Result<Vec<_>>>();
        let rounds = (0..rounds).map(round).collect::<Result<Vec<_>>>()?;
        bar.finish_and_clear();

        println!("\n{name}\n{:>10} {:>9} {:>5}", "bytes", "GB/s", "step");
        for (at, size) in sizes.iter().enumerate() {
            let median = |of: &dyn Fn(&Vec<f64>) -> f64| spread(rounds.iter().map(of))[1];
            let step = median(&|round| round[at] / round[at.saturating_sub(1)]);
            let note = if step < FLOOR { "  cliff" } else { "" };
            println!("{size:>10} {:>9.3} {step:>5.2}{note}", median(&|round| round[at]) / 1e9);
        }
    }
    Ok(())
}
