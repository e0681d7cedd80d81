//! `--faults`, `--fault` and `--chaos`.

use crate::text::warning;
use anyhow::Result;
use bnxt_re::Faults;
use bnxt_re_diag::{Diagnostics, fired_rules};
use std::path::{Path, PathBuf};

#[derive(clap::Args)]
#[group(id = "fault-options")]
pub struct Options {
    /// Inject the faults that this TOML file describes
    #[arg(long, value_name = "FILE")]
    faults: Option<PathBuf>,
    /// Inject a fault, such as "on=send nth=100 status=retry_exc_err"
    #[arg(long, value_name = "RULE")]
    fault: Vec<Faults>,
    /// Make the device as awkward as the specification allows
    #[arg(long, value_name = "SEED")]
    chaos: Option<u64>,
}

impl Options {
    /// Reads the rules, adds the environment's, and prints their seeds.
    pub fn prepare(&self) -> Result<Faults> {
        let others = [&self.fault[..], &[Diagnostics::from_env()?.faults]].concat();
        let mut faults = crate::arguments::fault_rules(self.faults.as_deref(), &others)?;
        faults.chaos = self.chaos.or(faults.chaos);
        if let Some(seed) = faults.chaos {
            warning!("chaos with seed {seed}");
        }
        Ok(faults)
    }
}

/// Warns of each rule that never fired.
pub fn report(faults: &Faults, reports: &Path) {
    let fired = fired_rules(reports);
    for (number, rule) in (1..).zip(faults.rules()).filter(|(it, _)| !fired.contains(it)) {
        warning!("fault rule {number} never fired: {rule}");
    }
}
