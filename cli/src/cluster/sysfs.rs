//! A host's `/sys`: a sysfs of its own, which shows its interfaces, with the devices' tree merged in.
//!
//! The preloaded library writes that tree, and redirects libc's calls to it. The mounts are for
//! programs that make their own system calls. Nothing can be added to a sysfs directory, so one that
//! gains entries is replaced by a tmpfs of bind mounts.

use super::permission::explain;
use anyhow::{Context, Result, ensure};
use bnxt_re_backend::device_name;
use rustix::mount::{MountFlags, mount, mount_bind, mount_bind_recursive, mount_move};
use std::collections::BTreeSet;
use std::ffi::{OsStr, OsString};
use std::fs::{self, File, Permissions};
use std::io::{self, Write};
use std::os::fd::AsRawFd;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use tempfile::NamedTempFile;

const CLASS: &str = "/sys/class/infiniband";
/// These have other file systems mounted in them, such as cgroups.
const KEPT: [&str; 3] = ["fs", "kernel", "firmware"];

/// The hidden `sysfs-root` command, which runs with the preloaded library: prints where the tree's
/// `/sys` really is.
pub fn print_tree_root(out: &mut impl Write) -> Result<()> {
    let class = File::open(CLASS).context(CLASS)?;
    // libc's `readlink` would give the emulated path.
    let real = rustix::fs::readlink(format!("/proc/self/fd/{}", class.as_raw_fd()), Vec::new())?;
    let root = Path::new(OsStr::from_bytes(real.as_bytes())).ancestors().nth(2);
    Ok(out.write_all(root.context("the tree has no root")?.as_os_str().as_bytes())?)
}

/// Has a process with a host's settings write that host's tree.
fn tree_root(configure: impl FnOnce(&mut Command)) -> Result<PathBuf> {
    let mut command = Command::new("/proc/self/exe");
    configure(command.arg("sysfs-root").stdin(Stdio::null()).stderr(Stdio::inherit()));
    let output = command.output()?;
    ensure!(output.status.success(), "the preloaded library wrote no tree ({})", output.status);
    Ok(OsString::from_vec(output.stdout).into())
}

fn names(directory: &Path) -> io::Result<BTreeSet<OsString>> {
    fs::read_dir(directory)?.map(|entry| Ok(entry?.file_name())).collect()
}

/// Makes `to` show what `from` is.
fn mirror(from: &Path, to: &Path) -> io::Result<()> {
    let kind = from.symlink_metadata()?.file_type();
    if kind.is_symlink() {
        return symlink(from.read_link()?, to);
    }
    if kind.is_dir() {
        fs::create_dir(to)?
    } else {
        drop(File::create(to)?)
    }
    Ok(mount_bind_recursive(from, to)?)
}

/// Fills the empty directory `to` with the entries of both others. The tree's RDMA classes replace the
/// machine's, as they do for libc.
fn merge(real: &Path, tree: &Path, to: &Path) -> io::Result<()> {
    let is_directory = |path: &Path| path.symlink_metadata().is_ok_and(|it| it.is_dir());
    let added = names(tree)?;
    for name in added.union(&names(real)?) {
        let [real, tree, to] = [real, tree, to].map(|directory| directory.join(name));
        let is_rdma = name.as_bytes().starts_with(b"infiniband");
        match added.contains(name) {
            false if is_rdma => {}
            false => mirror(&real, &to)?,
            true if !is_rdma && is_directory(&real) && is_directory(&tree) => {
                fs::create_dir(&to)?;
                merge(&real, &tree, &to)?;
            }
            true => mirror(&tree, &to)?,
        }
    }
    Ok(())
}

/// The devices' tree that is mounted on a host.
pub struct Tree {
    /// Where its `/sys` really is.
    root: PathBuf,
    /// A folder on the same file system, which programs do not list.
    drafts: PathBuf,
}

impl Tree {
    /// Makes the files of a device's port say whether it is up. Each is replaced whole, so that no
    /// reader finds it half written.
    pub fn set_port_state(&self, device: u8, is_up: bool) -> io::Result<()> {
        let port = format!("class/infiniband/{}/ports/1", device_name(device.into()));
        let texts =
            if is_up { ["4: ACTIVE\n", "5: LinkUp\n"] } else { ["1: DOWN\n", "3: Disabled\n"] };
        for (name, text) in ["state", "phys_state"].into_iter().zip(texts) {
            let path = self.root.join(&port).join(name);
            // A device that had been removed has no files.
            if fs::read_to_string(&path).is_ok_and(|old| old != text) {
                let mut draft = NamedTempFile::new_in(&self.drafts)?;
                draft.write_all(text.as_bytes())?;
                draft.as_file().set_permissions(Permissions::from_mode(0o444))?;
                draft.persist(path)?;
            }
        }
        Ok(())
    }
}

/// Mounts `/sys` in this process's namespaces, which are a host's. It is assembled under `folder`.
pub fn mount_for_host(folder: &Path, configure: impl FnOnce(&mut Command)) -> Result<Tree> {
    let [sys, merged, whole] = ["sys", "merged", "whole"].map(|name| folder.join(name));
    [&sys, &merged, &whole].into_iter().try_for_each(fs::create_dir_all)?;
    let flags = MountFlags::NOSUID | MountFlags::NODEV | MountFlags::NOEXEC;
    // If the machine's sysfs is read-only, as in a container, so must ours be.
    mount("sysfs", &sys, "sysfs", flags, None)
        .or_else(|_| mount("sysfs", &sys, "sysfs", flags | MountFlags::RDONLY, None))
        .map_err(|error| explain("mount sysfs", error))?;
    // Linux lets a nested cluster or container mount sysfs only if one is visible in full.
    mount_bind(&sys, &whole)?;
    let tree = tree_root(configure)?;
    for name in names(&tree)?.into_iter().filter(|name| sys.join(name).exists()) {
        mount("tmpfs", &merged, "tmpfs", flags, c"mode=755")?;
        merge(&sys.join(&name), &tree.join(&name), &merged)?;
        mount_move(&merged, sys.join(name))?;
    }
    for name in KEPT.into_iter().filter(|name| sys.join(name).exists()) {
        mount_bind_recursive(Path::new("/sys").join(name), sys.join(name))?;
    }
    mount_move(&sys, "/sys")?;
    Ok(Tree { root: tree, drafts: folder.into() })
}
