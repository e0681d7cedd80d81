//! A case's results, as JSON or as a row of a table.

use super::case::{Case, name, show_size};
use serde::Serialize;

pub const LEGEND: &str = "\
Latency is the median: half a round trip for send and write, and a whole one for the others.
The last column is the time for one cache line to cross between the same two processes.";

#[derive(Serialize)]
pub struct Report {
    #[serde(flatten)]
    pub case: Case,
    /// The real NICs, if it did not run on the emulator.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub nics: Vec<String>,
    pub latency_ns: f64,
    pub messages_per_second: f64,
    pub bytes_per_second: f64,
    pub cache_line_ns: f64,
}

fn columns([operation, memory, size, latency, messages, bytes, line]: [&str; 7]) -> String {
    format!("{operation:<7}{memory:<9}{size:>9}{latency:>13}{messages:>11}{bytes:>9}{line:>15}")
}

pub fn heading() -> String {
    columns(["op", "memory", "size", "latency ns", "M msg/s", "GB/s", "cache line ns"])
}

impl Report {
    pub fn row(&self) -> String {
        columns([
            &name(self.case.operation),
            &name(self.case.memory),
            &show_size(self.case.size),
            &format!("{:.0}", self.latency_ns),
            &format!("{:.3}", self.messages_per_second / 1e6),
            &format!("{:.2}", self.bytes_per_second / 1e9),
            &format!("{:.0}", self.cache_line_ns),
        ])
    }
}
