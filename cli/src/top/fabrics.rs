//! Finding this user's fabrics. Nothing here talks to a device.

use crate::cluster::Cluster;
use crate::process::{self, Command};
use crate::text::escape_controls;
use bnxt_re::Fabric;
use serde::Serialize;
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;

/// A fabric with devices on it, or a cluster.
#[derive(Clone, Serialize)]
pub struct InUse {
    #[serde(skip)]
    pub fabric: Fabric,
    /// What `--fabric` takes.
    pub name: String,
    pub devices: usize,
    /// For `run --private`, that command.
    pub started_by: Option<String>,
}

/// The fabric's name if it has one, or else its path.
pub fn name_of(fabric: &Fabric) -> String {
    let path = fabric.path();
    let name = path.file_name().filter(|_| path.parent() == Fabric::home().ok().as_deref());
    escape_controls(&name.unwrap_or(path.as_os_str()).to_string_lossy())
}

/// A folder's entries, each with its name.
fn entries(folder: Option<PathBuf>) -> impl Iterator<Item = (String, PathBuf)> {
    let entries = folder.into_iter().flat_map(fs::read_dir).flatten().flatten();
    entries.map(|entry| (entry.file_name().to_string_lossy().into(), entry.path()))
}

fn examine(path: PathBuf, scratch: Option<PathBuf>) -> Option<InUse> {
    let fabric = Fabric::at(path.is_dir().then_some(path)?).ok()?;
    let count = |fabric: &Fabric| fabric.device_count().unwrap_or(0);
    // A cluster is listed even with no device open, since `bnxt-re on` needs its name.
    let devices = match Cluster::of(&fabric).filter(Cluster::is_running) {
        Some(cluster) => cluster.hosts().ok()?.iter().map(|host| count(&host.fabric)).sum(),
        None => Some(count(&fabric)).filter(|&devices| devices != 0)?,
    };
    let launcher = scratch.and_then(|folder| process::holder_of(folder.metadata().ok()?.ino()));
    let started_by = launcher.map(|pid| Command::of(pid).line);
    Some(InUse { name: name_of(&fabric), fabric, devices, started_by })
}

/// Named fabrics, those of `run --private`, and those of `Fabric::private`.
pub fn in_use() -> Vec<InUse> {
    let at_home =
        entries(Fabric::home().ok()).filter_map(|(name, path)| match name.starts_with('.') {
            true => examine(path.join("fabric"), Some(path)),
            false => examine(path, None),
        });
    let private = entries(Some(std::env::temp_dir()))
        .filter(|(name, _)| name.starts_with("bnxt-re-private-"))
        .filter_map(|(_, path)| examine(path, None));
    let mut found: Vec<_> = at_home.chain(private).collect();
    found.sort_by(|a, b| a.name.cmp(&b.name));
    found
}
