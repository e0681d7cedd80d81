//! A host that has power.

use super::namespaces::Namespaces;
use super::netlink::Netlink;
use super::topology::host_name;
use super::{resolver, sysfs};
use anyhow::{Context, Result};
use std::path::Path;
use std::process::Command;

/// UCX and NCCL take processes with the same boot id to be on one host.
const BOOT_ID: &str = "/proc/sys/kernel/random/boot_id";
const NEW_UUID: &str = "/proc/sys/kernel/random/uuid";

pub struct Host {
    pub namespaces: Namespaces,
    pub netlink: Netlink,
    has_mounts: bool,
}

impl Host {
    /// Makes a host's namespaces, and returns to the controller's `own`.
    pub fn new(number: usize, own: &Namespaces) -> Result<Self> {
        let namespaces = Namespaces::unshare()?;
        let named = rustix::system::sethostname(host_name(number).as_bytes());
        let netlink = Netlink::open();
        own.join()?;
        named?;
        Ok(Self { namespaces, netlink: netlink?, has_mounts: false })
    }

    /// Runs `work` on the host, and returns to the controller's `own` namespaces.
    pub fn visit<T>(&self, own: &Namespaces, work: impl FnOnce() -> Result<T>) -> Result<T> {
        let outcome = self.namespaces.join().map_err(Into::into).and_then(|()| work());
        own.join()?;
        outcome
    }

    /// Mounts the host's own files, which `folder` will hold, before its first program starts.
    /// `configure` gives a command the host's settings.
    pub fn prepare(
        &mut self,
        own: &Namespaces,
        folder: &Path,
        configure: impl FnOnce(&mut Command),
    ) -> Result<()> {
        if !self.has_mounts {
            self.visit(own, || {
                sysfs::mount_for_host(folder, configure).context("cannot make a host's /sys")?;
                resolver::replace_file(BOOT_ID, folder, &std::fs::read_to_string(NEW_UUID)?)
            })?;
            self.has_mounts = true;
        }
        Ok(())
    }
}
