//! `--faults`, `--fault` and `--chaos`.

use crate::text::warning;
use anyhow::Result;
use bnxt_re::Faults;
use bnxt_re_diag::{ClusterRule, Diagnostics, HostFabric, Run, fired_rules};
use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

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
        if faults.rules().len() != 0 {
            crate::arguments::announce_seed(&mut faults);
        }
        faults.chaos = self.chaos.or(faults.chaos);
        if let Some(seed) = faults.chaos {
            warning!("chaos with seed {seed}");
        }
        Ok(faults)
    }
}

/// Sets the rules that the NICs share, and warns of those that were there before.
pub fn begin(hosts: &[HostFabric], devices: u8, faults: &Faults) -> Result<Run> {
    let run = Run::begin(hosts, devices, faults)?;
    for rule in run.standing_rules() {
        warning!("the fabric has the fault rule `{rule}`; `bnxt-re fault --clear` removes it");
    }
    Ok(run)
}

/// The rules that a run has set.
pub struct Rules {
    /// Those that the NICs carry out.
    pub nics: Faults,
    /// Those that a cluster's controller carries out.
    pub links: Vec<ClusterRule>,
    /// Bounds their life.
    pub run: Run,
    pub began: Instant,
}

impl Rules {
    /// Warns of each rule that never fired, in a run of this length.
    pub fn report(&self, length: Duration, reports: &Path) {
        let (fired, mut idle) = (fired_rules(reports), BTreeMap::new());
        for (place, (number, text)) in (1..).zip(self.nics.numbered_rules()) {
            if !fired.contains(&place) && !self.run.has_removed_device(number) {
                idle.insert(number.0, text);
            }
        }
        for rule in &self.links {
            match rule.after > length {
                true => idle.insert(rule.number.0, &rule.text),
                false => idle.remove(&rule.number.0),
            };
        }
        idle.iter().for_each(|(number, text)| warning!("fault rule {number} never fired: {text}"));
    }
}
