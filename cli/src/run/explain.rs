//! `--explain`, and the explanations that are printed when a program fails.

use crate::text::{count, warning};
use anyhow::anyhow;
use bnxt_re_emulator::{Outputs, Summary};
use clap::Args;
use std::ffi::OsString;
use std::path::Path;

/// How many explanations are printed at the end.
const MAX_SHOWN: usize = 16;

#[derive(Args)]
pub struct Explain {
    /// Say why each call or request fails as it happens, and not only if the program fails
    #[arg(long)]
    explain: bool,
}

impl Explain {
    /// Passes `--explain` on to a program.
    pub fn variable(&self) -> Option<(&'static str, OsString)> {
        self.explain.then(|| (Outputs::EXPLAIN, "1".into()))
    }

    /// Prints why a run went wrong, with the cause first, unless `--explain` has printed it
    /// already.
    pub fn report(&self, reports: &Path) {
        if self.explain || Outputs::from_env().explain {
            return;
        }
        let Summary { failures, incidental, left_out } = match Summary::read(reports, MAX_SHOWN) {
            Ok(summary) => summary,
            Err(error) => return warning!("cannot read the explanations: {:#}", anyhow!(error)),
        };
        failures.iter().for_each(|failure| warning!("{failure}"));
        match (failures.len(), incidental.len()) {
            (_, 0) => {}
            (0, _) => warning!("the device saw only these, which are often harmless:"),
            _ => warning!("these are often harmless, or follow from the above:"),
        }
        incidental.iter().for_each(|explanation| warning!("{explanation}"));
        if left_out > 0 {
            warning!("--explain shows {}", count(left_out, "other explanation"));
        }
    }
}
