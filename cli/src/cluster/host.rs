//! A host that has power.

use super::namespaces::Namespaces;
use super::netlink::{LinkMonitor, Netlink};
use super::topology::{Nic, host_name};
use super::{processes, resolver, switch, sysfs};
use crate::run::DisconnectorProcess;
use crate::text::warning;
use anyhow::{Context, Result};
use bnxt_re::Fabric;
use std::os::fd::{AsFd, BorrowedFd};
use std::path::Path;
use std::process::Command;

/// UCX and NCCL take processes with the same boot id to be on one host.
const BOOT_ID: &str = "/proc/sys/kernel/random/boot_id";
const NEW_UUID: &str = "/proc/sys/kernel/random/uuid";

pub struct Host {
    pub namespaces: Namespaces,
    pub netlink: Netlink,
    prepared: Option<Prepared>,
}

/// What a host has once it is ready for programs.
struct Prepared {
    tree: sysfs::Tree,
    links: LinkMonitor,
    disconnector: DisconnectorProcess,
}

impl Host {
    /// Makes a host's namespaces, and returns to the controller's `own`.
    pub fn new(number: usize, own: &Namespaces) -> Result<Self> {
        let namespaces = Namespaces::unshare()?;
        let named = rustix::system::sethostname(host_name(number).as_bytes());
        let netlink = Netlink::open();
        own.join()?;
        named?;
        Ok(Self { namespaces, netlink: netlink?, prepared: None })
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
        if self.prepared.is_none() {
            self.prepared = Some(self.visit(own, || {
                let tree = sysfs::mount_for_host(folder, configure);
                let tree = tree.context("cannot make a host's /sys")?;
                resolver::replace_file(BOOT_ID, folder, &std::fs::read_to_string(NEW_UUID)?)?;
                let links = LinkMonitor::open()?;
                Ok(Prepared {
                    tree,
                    links,
                    disconnector: DisconnectorProcess::start(fabric, pcap)?,
                })
            })?);
        }
        Ok(())
    }

    /// Is readable when [`Self::update_port_states`] may have something to do.
    pub fn link_changes(&self) -> Option<BorrowedFd<'_>> {
        self.prepared.as_ref().map(|prepared| prepared.links.as_fd())
    }

    /// Makes the mounted `/sys` agree with the interfaces of the host's `nics`.
    pub fn update_port_states(&self, nics: impl Iterator<Item = Nic>) {
        let Some(Prepared { tree, links, .. }) = &self.prepared else { return };
        links.clear();
        for nic in nics {
            if let Err(error) =
                tree.set_port_state(nic.device, switch::has_link(nic, &self.netlink))
            {
                warning!("cannot update a port's state in {}'s /sys: {error}", host_name(nic.host));
            }
        }
    }

    /// Kills its processes, and its disconnector with them.
    pub fn kill(self) -> Result<()> {
        let killed = processes::kill_host(&self.namespaces);
        if let Some(prepared) = self.prepared {
            prepared.disconnector.discard();
        }
        killed
    }
}
