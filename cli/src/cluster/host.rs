//! A host that has power.

use super::namespaces::Namespaces;
use super::netlink::Netlink;
use super::topology::host_name;
use super::{resolver, sysfs};
use crate::run::DisconnectorProcess;
use anyhow::{Context, Result};
use bnxt_re::Fabric;
use std::path::Path;
use std::process::Command;

/// UCX and NCCL take processes with the same boot id to be on one host.
const BOOT_ID: &str = "/proc/sys/kernel/random/boot_id";
const NEW_UUID: &str = "/proc/sys/kernel/random/uuid";

pub struct Host {
    pub namespaces: Namespaces,
    pub netlink: Netlink,
    /// Present once the host is ready for programs.
    disconnector: Option<DisconnectorProcess>,
}

impl Host {
    /// Makes a host's namespaces, and returns to the controller's `own`.
    pub fn new(number: usize, own: &Namespaces) -> Result<Self> {
        let namespaces = Namespaces::unshare()?;
        let named = rustix::system::sethostname(host_name(number).as_bytes());
        let netlink = Netlink::open();
        own.join()?;
        named?;
        Ok(Self { namespaces, netlink: netlink?, disconnector: None })
    }

    /// Runs `work` on the host, and returns to the controller's `own` namespaces.
    fn visit<T>(&self, own: &Namespaces, work: impl FnOnce() -> Result<T>) -> Result<T> {
        let outcome = self.namespaces.join().map_err(Into::into).and_then(|()| work());
        own.join()?;
        outcome
    }

    /// Readies the host for its first program: mounts its own files, which `folder` will hold, and
    /// starts its disconnector. `configure` gives a command the host's settings.
    pub fn prepare(
        &mut self,
        own: &Namespaces,
        folder: &Path,
        fabric: &Fabric,
        pcap: Option<&Path>,
        configure: impl FnOnce(&mut Command),
    ) -> Result<()> {
        if self.disconnector.is_none() {
            self.disconnector = Some(self.visit(own, || {
                sysfs::mount_for_host(folder, configure).context("cannot make a host's /sys")?;
                resolver::replace_file(BOOT_ID, folder, &std::fs::read_to_string(NEW_UUID)?)?;
                DisconnectorProcess::start(fabric, pcap)
            })?);
        }
        Ok(())
    }
}
