//! `--stats`, `--require-rdma` and `bnxt-re stats`: the counters of all of a run's processes.

use crate::cluster::{Cluster, host_name};
use crate::text::warning;
use anyhow::{Context, Result};
use bnxt_re::{Counters, Fabric, Traffic};
use bnxt_re_backend::{CLUSTER_VARIABLE, device_name, this_host};
use bnxt_re_emulator::outputs::{env_path, files_in};
use bnxt_re_emulator::transport::roce::Addresses;
use bnxt_re_emulator::{Outputs, sum_counters};
use serde::Serialize;
use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::process::ExitStatusExt;
use std::path::{Path, PathBuf};
use std::process::ExitStatus;

#[derive(clap::Args)]
#[group(id = "counting")]
pub struct Options {
    /// When the program ends, write the counters of all its processes to this file, as JSON
    #[arg(long, value_name = "FILE")]
    stats: Option<PathBuf>,
    /// Fail if the program moves no RDMA traffic, as when a library falls back to TCP
    #[arg(long)]
    require_rdma: bool,
}

/// The JSON that `--stats` writes.
#[derive(Default, Serialize)]
struct Stats {
    devices: BTreeMap<String, Counters>,
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    hosts: BTreeMap<String, Stats>,
    total: Counters,
}

impl Stats {
    /// In a cluster, each host has a folder under `folder`.
    fn read(folder: &Path, hosts: Option<usize>, devices: u8) -> io::Result<Self> {
        let mut stats = Self::default();
        for name in (0..hosts.unwrap_or(0)).map(host_name) {
            let host = Self::read(&folder.join(&name), None, devices)?;
            host.devices.iter().for_each(|(device, &counters)| stats.add(device, counters));
            stats.hosts.insert(name, host);
        }
        for name in (0..devices.into()).map(device_name).filter(|_| hosts.is_none()) {
            stats.add(&name, sum_counters(&folder.join(&name))?);
        }
        Ok(stats)
    }

    fn add(&mut self, device: &str, counters: Counters) {
        self.total += counters;
        *self.devices.entry(device.into()).or_default() += counters;
    }

    fn has_traffic(&self) -> bool {
        let requests = |it: &Traffic| it.sends + it.writes + it.reads + it.atomics;
        requests(&self.total.requested) + requests(&self.total.served) != 0
    }
}

/// Prints what `--stats` would write if the enclosing run ended now.
pub fn print_stats(out: &mut impl Write) -> Result<()> {
    let mut folder = env_path(Outputs::COUNTERS)
        .context("counters belong to a run, and this command is not under `bnxt-re run`")?;
    // On a host the folder is that host's, unless a nested run has its own.
    let is_of_host = this_host().is_some_and(|host| folder.ends_with(host_name(host)));
    let cluster = env_path(CLUSTER_VARIABLE).filter(|_| is_of_host).map(Fabric::at).transpose()?;
    let fabrics = cluster.as_ref().and_then(Cluster::of).map(|it| it.hosts()).transpose()?;
    if fabrics.is_some() {
        folder.pop();
    }
    let devices = Addresses::from_env()?.device_count(Addresses::devices_from_env()?)?;
    let stats = Stats::read(&folder, fabrics.map(|it| it.len()), devices as u8)
        .context("cannot read the counters")?;
    Ok(writeln!(out, "{}", serde_json::to_string_pretty(&stats)?)?)
}

/// The counters of a run that is in progress.
pub struct Counting {
    folder: PathBuf,
    hosts: Option<usize>,
    file: Option<File>,
    requires_rdma: bool,
    /// An enclosing run's folder, which gets a copy of the counters at the end.
    outer: Option<PathBuf>,
}

impl Options {
    pub fn is_given(&self) -> bool {
        self.stats.is_some() || self.require_rdma
    }

    /// Creates the file, so that a bad path fails before the program starts.
    pub fn begin(&self, scratch: &Path, hosts: Option<usize>) -> Result<Counting> {
        let create = |path: &PathBuf| {
            File::create(path).with_context(|| format!("cannot write {}", path.display()))
        };
        let file = self.stats.as_ref().map(create).transpose()?;
        // A nested run adds to the outer run's counters, unless it has its own `--stats`.
        let mut outer = env_path(Outputs::COUNTERS).filter(|_| file.is_none());
        let can_share = !self.require_rdma && hosts.is_none();
        let folder = outer.take_if(|_| can_share).unwrap_or(scratch.join("counters"));
        Ok(Counting { folder, hosts, file, requires_rdma: self.require_rdma, outer })
    }
}

impl Counting {
    /// Where the run's devices keep their counters.
    pub fn folder(&self) -> &Path {
        &self.folder
    }

    /// Writes the file, and gives the status of the run.
    pub fn finish(self, devices: u8, status: ExitStatus) -> Result<ExitStatus> {
        if self.file.is_none() && self.outer.is_none() && !self.requires_rdma {
            return Ok(status);
        }
        let stats =
            Stats::read(&self.folder, self.hosts, devices).context("cannot read the counters")?;
        if let Some(mut file) = self.file {
            let text = serde_json::to_string_pretty(&stats)?;
            writeln!(file, "{text}").context("cannot write the counters")?;
        }
        if let Some(outer) = &self.outer {
            let folders = if self.hosts.is_some() {
                files_in(&self.folder)?
            } else {
                vec![self.folder.clone()]
            };
            let copied = folders.iter().try_for_each(|folder| copy_counters(folder, outer));
            copied.context("cannot add to the outer run's counters")?;
        }
        if !self.requires_rdma || stats.has_traffic() {
            return Ok(status);
        }
        let hint = match files_in(&self.folder)?.is_empty() {
            true => "no process opened a device",
            false => "a device was opened, but no request succeeded",
        };
        warning!("--require-rdma: the program moved no RDMA traffic: {hint}");
        Ok(if status.success() { ExitStatus::from_raw(1 << 8) } else { status })
    }
}

fn copy_counters(from: &Path, to: &Path) -> io::Result<()> {
    for device in files_in(from)? {
        let folder = to.join(device.file_name().unwrap_or_default());
        fs::create_dir_all(&folder)?;
        for file in files_in(&device)? {
            fs::copy(&file, folder.join(file.file_name().unwrap_or_default()))?;
        }
    }
    Ok(())
}
