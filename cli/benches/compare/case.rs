//! What a measurement runs, where, and which figure it takes.

use anyhow::{Context, Result};

/// Where and for how long to measure.
#[derive(Clone, Copy)]
pub struct Rig {
    pub cpus: [usize; 2],
    pub seconds: f64,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Metric {
    Latency,
    Messages,
    Bytes,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Program {
    Bench,
    Perftest,
    Ranks,
    Traffic,
    /// A work of the same program that uses no verbs.
    Twin,
    /// The rival's own build of Open MPI, on our device.
    OpenMpi,
    /// Debian's `ucx_perftest`, on our device.
    Ucx,
    Memcpy,
    /// `echo.c`, whose operation is its transport, its clients and any pause.
    Echo,
    /// The same on tokio.
    TokioEcho,
    /// `ring.c`.
    Ring,
}

/// A run of one of our programs, and the figure taken from it.
#[derive(Clone, Copy)]
pub struct Ours {
    pub program: Program,
    /// What it is to do, or perftest's program and further options.
    pub operation: &'static str,
    pub memory: &'static str,
    pub idle_qps: usize,
    pub size: usize,
    pub metric: Metric,
}

impl Ours {
    pub fn new(program: Program, operation: &'static str, size: usize, metric: Metric) -> Self {
        Self { program, operation, memory: "ordinary", idle_qps: 0, size, metric }
    }

    /// The figure, from the output of a program that prints its messages a second.
    pub fn figure_in(&self, text: &str) -> Result<f64> {
        let rate = text.lines().find_map(|line| line.parse::<f64>().ok());
        Ok(self.figure_at(rate.with_context(|| format!("there is no result in:\n{text}"))?))
    }

    /// The figure at this many messages a second.
    pub fn figure_at(&self, rate: f64) -> f64 {
        match self.metric {
            Metric::Latency => 1e9 / rate,
            Metric::Messages => rate,
            Metric::Bytes => rate * self.size as f64,
        }
    }
}
