//! `--timeout`: when a run must end, and what the launcher says then.

use super::descendants::Descendants;
use crate::text::warning;
use nix::poll::PollTimeout;
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;
use std::time::{Duration, Instant};

/// The status of `timeout(1)`.
const TIMED_OUT: i32 = 124;

/// Parses a time as fault rules do. A bare number is seconds.
pub fn parse_limit(text: &str) -> Result<Duration, String> {
    let unit = if text.parse::<f64>().is_ok() { "s" } else { "" };
    let limit = bnxt_re_diag::parse_duration(&format!("{text}{unit}"))?;
    if limit.is_zero() { Err("it must be more than 0".into()) } else { Ok(limit) }
}

pub struct Deadline<'a> {
    start: Instant,
    limit: Option<Duration>,
    /// Says why the processes hang, while they still do.
    diagnose: &'a dyn Fn(&Descendants),
}

impl<'a> Deadline<'a> {
    pub fn after(limit: Option<Duration>, diagnose: &'a dyn Fn(&Descendants)) -> Self {
        Self { start: Instant::now(), limit, diagnose }
    }

    pub fn is_set(&self) -> bool {
        self.limit.is_some()
    }

    /// How long to wait, or `None` once the deadline has passed.
    pub fn remaining(&self) -> Option<PollTimeout> {
        let Some(limit) = self.limit else { return Some(PollTimeout::NONE) };
        let left = limit.checked_sub(self.start.elapsed())?;
        Some(PollTimeout::try_from(left.as_millis() + 1).unwrap_or(PollTimeout::MAX))
    }

    /// Reports the timeout, and gives the status of the run. The caller ends the processes.
    pub fn expire(&self, descendants: &Descendants) -> ExitStatus {
        warning!("timed out after {:?}", self.limit.unwrap_or_default());
        (self.diagnose)(descendants);
        ExitStatus::from_raw(TIMED_OUT << 8)
    }
}
