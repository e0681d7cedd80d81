//! `--check`: turning the checker on in every process, and showing what it found.

use crate::text::{count, warning};
use anyhow::{Context, Result};
use bnxt_re::{Finding, Identity, Severity};
use bnxt_re_diag::{Diagnostics, Report, read_reports};
use clap::Args;
use clap::builder::FalseyValueParser;
use std::ffi::OsString;
use std::os::unix::process::ExitStatusExt;
use std::path::Path;
use std::process::ExitStatus;

/// Findings of one mistake and severity that are shown, however many processes there were.
const SHOWN_PER_MISTAKE: usize = 8;

#[derive(Args)]
pub struct Check {
    /// Look for bugs that pass by luck, and fail if there is one
    #[arg(long, env = Diagnostics::CHECK, value_parser = FalseyValueParser::new())]
    check: bool,
}

impl Check {
    /// Passes `--check` on to the program.
    pub fn variable(&self) -> Option<(&'static str, OsString)> {
        self.check.then(|| (Diagnostics::CHECK, "1".into()))
    }

    /// Prints the findings, and gives the status of the run.
    pub fn report(&self, reports: &Path, status: ExitStatus) -> Result<ExitStatus> {
        if !self.check {
            return Ok(status);
        }
        let reports = read_reports(reports).context("cannot read what --check found")?;
        let each = reports.iter().flat_map(|Report { identity, findings }| {
            findings.iter().map(move |finding| (*identity, finding))
        });
        let mut found: Vec<_> = each.collect();
        // Errors come last, where they are seen.
        found.sort_by_key(|(_, finding)| finding.severity == Severity::Error);
        print(&found);
        let has_error = found.iter().any(|(_, finding)| finding.severity == Severity::Error);
        Ok(if has_error && status.success() { ExitStatus::from_raw(1 << 8) } else { status })
    }
}

fn print(found: &[(Identity, &Finding)]) {
    let mut shown = Vec::new();
    for (identity, finding) in found {
        let kind = (finding.severity, finding.mistake);
        if shown.iter().filter(|&&other| other == kind).count() < SHOWN_PER_MISTAKE {
            shown.push(kind);
            warning!("{identity}: {finding}");
        }
    }
    if !found.is_empty() {
        let [errors, warnings] = [Severity::Error, Severity::Warning].map(|severity| {
            let alike = found.iter().filter(|(_, finding)| finding.severity == severity);
            count(alike.count(), &severity.to_string())
        });
        let rest = match found.len() - shown.len() {
            0 => String::new(),
            rest => format!("; {rest} like those above are not shown"),
        };
        warning!("--check found {errors} and {warnings}{rest}");
    }
}
