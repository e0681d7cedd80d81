//! Values that several subcommands take: a fabric, a chip, real NICs and fault rules.

use crate::text::warning;
use anyhow::{Context, Result, ensure};
use bnxt_re::{Device, Fabric, Faults, Profile};
use bnxt_re_diag::HostFabric;
use std::fs::File;
use std::io::Read;
use std::path::Path;

/// The fabric of that name or path, or else the environment's. It is created if it is new.
pub fn fabric(given: Option<&str>) -> Result<Fabric> {
    Ok(match given {
        None => Fabric::from_env()?,
        Some(path) if path.contains('/') => Fabric::at(path)?,
        Some(name) => Fabric::named(name)?,
    })
}

/// As [`fabric`], for a command that only inspects it, so that a mistyped path creates no folder.
/// In a cluster, the default is the cluster's folder, which stands for all of its hosts.
pub fn existing_fabric(given: Option<&str>) -> Result<Fabric> {
    if let Some(path) = given.filter(|given| given.contains('/')) {
        ensure!(Path::new(path).exists(), "there is no fabric at {path}; try `bnxt-re top --list`");
    }
    match HostFabric::cluster_folder().filter(|folder| given.is_none() && folder.exists()) {
        Some(folder) => Ok(Fabric::at(folder)?),
        None => fabric(given),
    }
}

pub fn profile(name: &str) -> Result<Profile, &'static str> {
    Profile::from_name(name)
        .or(name.is_empty().then(Profile::default))
        .ok_or("it must be thor or thor2")
}

/// The real NICs that a command uses in place of the emulator.
#[derive(clap::Args)]
pub struct Nics {
    /// Use this real NIC, such as rxe0 or mlx5_0:2, or several with commas between [env: BNXT_RE_NIC]
    #[arg(long, value_name = "NAME[:PORT]", value_delimiter = ',')]
    nic: Vec<String>,
}

impl Nics {
    /// Those of the option, or else of the variable. None means the emulator.
    pub fn names(&self) -> Result<Vec<String>> {
        Ok(if self.nic.is_empty() { Device::nics_from_env()? } else { self.nic.clone() })
    }
}

/// Warns, if the environment names a real NIC, that a command is about the emulator all the same.
pub fn warn_of_real_nic(reason: &str) {
    if !Device::nics_from_env().is_ok_and(|names| names.is_empty()) {
        warning!("ignoring BNXT_RE_NIC, since {reason}");
    }
}

/// The rules of a file, and then the others.
pub fn fault_rules(file: Option<&Path>, others: &[Faults]) -> Result<Faults> {
    let read = |path: &Path| -> Result<Faults> {
        let text = std::io::read_to_string(File::open(path)?.take(Faults::MOST_BYTES as u64 + 1))?;
        let faults = Faults::from_toml(&text)?;
        if faults.is_empty() {
            warning!("{} has no `[[fault]]`, so it injects nothing", path.display());
        }
        Ok(faults)
    };
    let file =
        file.map(|path| read(path).with_context(|| format!("cannot use {}", path.display())));
    let mut faults = file.transpose()?.unwrap_or_default();
    others.iter().try_for_each(|more| faults.extend(more.clone()))?;
    Ok(faults)
}

/// Prints the rules' seed, after choosing one if they have none.
pub fn announce_seed(faults: &mut Faults) {
    let seed = faults.seed.get_or_insert(fastrand::u64(..1_000_000));
    warning!("injecting faults with seed={seed}");
}
