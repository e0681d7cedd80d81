//! Makes the hosts' names resolve, and no others.

use super::permission::explain;
use super::topology::Topology;
use anyhow::Result;
use rustix::mount::{MountFlags, mount, mount_bind};
use std::fs;
use std::path::Path;

const NSSWITCH: &str = "/etc/nsswitch.conf";
/// Where glibc finds the name service cache, which would answer from the machine's files and DNS.
const NSCD: &str = "/var/run/nscd";

/// Writes a file in `folder`, and mounts it over `target`.
pub fn replace_file(target: &str, folder: &Path, text: &str) -> Result<()> {
    let source = folder.join(Path::new(target).file_name().unwrap_or_default());
    fs::write(&source, text)?;
    mount_bind(&source, target).map_err(|error| explain(&format!("replace {target}"), error))
}

/// Mounts the files in this process's namespace, of which each host gets a copy.
pub fn mount_files(topology: Topology, folder: &Path) -> Result<()> {
    let mut hosts = String::from("127.0.0.1 localhost\n::1 localhost\n");
    for nic in topology.nics() {
        hosts += &format!("{} {}\n", nic.address(), Vec::from_iter(nic.names()).join(" "));
    }
    replace_file("/etc/hosts", folder, &hosts)?;
    // systemd-resolved and mDNS are reached through Unix sockets, and would query the real network.
    if let Ok(services) = fs::read_to_string(NSSWITCH) {
        let others = services.lines().filter(|line| !line.trim_start().starts_with("hosts"));
        let lines: Vec<_> = others.chain(["hosts: files\n"]).collect();
        replace_file(NSSWITCH, folder, &lines.join("\n"))?;
    }
    if Path::new(NSCD).is_dir() {
        mount("tmpfs", NSCD, "tmpfs", MountFlags::RDONLY, None)
            .map_err(|error| explain("hide nscd", error))?;
    }
    Ok(())
}
