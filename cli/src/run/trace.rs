//! `--trace`: every WQE, doorbell and CQE of a run, in a file that Perfetto opens.

use crate::text::warning;
use anyhow::Result;
use bnxt_re::{Trace, TraceOptions};
use clap::Args;
use std::path::{Path, PathBuf};

#[derive(Args)]
#[group(id = "tracing")]
pub struct Options {
    /// Write every WQE, doorbell and CQE to this file, for Perfetto; as JSON if it ends in .json
    #[arg(long, value_name = "FILE")]
    trace: Option<PathBuf>,
    /// Leave out the events that would take the trace past this size [default: 128MiB]
    #[arg(long, value_name = "SIZE", requires = "trace")]
    #[arg(value_parser = |size: &str| parse_size::parse_size(size))]
    trace_limit: Option<u64>,
    /// Keep inline data, and the first 256 bytes of each message, in the trace
    #[arg(long, requires = "trace")]
    trace_payloads: bool,
}

impl Options {
    pub fn is_given(&self) -> bool {
        self.trace.is_some()
    }

    /// Begins the trace, if one is wanted, with its records in `folder`.
    pub fn begin(&self, folder: &Path) -> Result<Option<Trace>> {
        let limit = self.trace_limit.unwrap_or(TraceOptions::default().limit);
        let options = TraceOptions { limit, payloads: self.trace_payloads, folder: folder.into() };
        Ok(self.trace.as_ref().map(|path| Trace::create_with(path, &options)).transpose()?)
    }
}

/// Writes the file, and says so only if it is not what the user would expect.
pub fn finish(trace: Trace) -> Result<()> {
    let summary = trace.finish()?;
    if summary.cut_after.is_some() {
        let advice = if summary.error.is_none() { "; --trace-limit allows more" } else { "" };
        warning!("the trace has {summary}{advice}");
    } else if summary.events == 0 {
        warning!("the trace is empty: the program rang no doorbell");
    }
    Ok(())
}
