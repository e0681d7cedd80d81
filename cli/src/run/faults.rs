//! `--faults`, `--fault` and `--chaos`.

use anyhow::{Context, Result, anyhow};
use bnxt_re::Faults;
use bnxt_re_diag::{Diagnostics, fired_rules};
use std::fs::File;
use std::io::Read;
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

/// The rules of a file, and then the others. Those that have no seed get a new one.
pub fn gather(file: Option<&Path>, others: &[Faults]) -> Result<Faults> {
    let read = |path: &Path| -> Result<Faults> {
        let text = std::io::read_to_string(File::open(path)?.take(Faults::MOST_BYTES as u64 + 1))?;
        let faults = Faults::from_toml(&text)?;
        if faults.is_empty() {
            crate::complain(&anyhow!(
                "{} has no `[[fault]]`, so it injects nothing",
                path.display()
            ));
        }
        Ok(faults)
    };
    let file =
        file.map(|path| read(path).with_context(|| format!("cannot use {}", path.display())));
    let mut faults = file.transpose()?.unwrap_or_default();
    others.iter().try_for_each(|more| faults.extend(more.clone()))?;
    if faults.rules().len() != 0 {
        let seed = faults.seed.get_or_insert(fastrand::u64(..1_000_000));
        crate::complain(&anyhow!("injecting faults with seed={seed}"));
    }
    Ok(faults)
}

/// The faults of one run.
pub struct Injection(Faults);

impl Options {
    /// Reads the rules, adds the environment's, and prints their seeds.
    pub fn prepare(&self) -> Result<Injection> {
        let others = [&self.fault[..], &[Diagnostics::from_env()?.faults]].concat();
        let mut faults = gather(self.faults.as_deref(), &others)?;
        faults.chaos = self.chaos.or(faults.chaos);
        if let Some(seed) = faults.chaos {
            crate::complain(&anyhow!("chaos with seed {seed}"));
        }
        Ok(Injection(faults))
    }
}

impl Injection {
    pub fn variable(&self) -> Option<(&'static str, String)> {
        (!self.0.is_empty()).then(|| (Diagnostics::FAULTS, self.0.to_string()))
    }

    /// Names the rules that never fired.
    pub fn report(&self, reports: &Path) {
        let fired = fired_rules(reports);
        for (number, rule) in (1..).zip(self.0.rules()).filter(|(it, _)| !fired.contains(it)) {
            crate::complain(&anyhow!("fault rule {number} never fired: {rule}"));
        }
    }
}
