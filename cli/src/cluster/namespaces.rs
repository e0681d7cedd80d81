//! Making and joining namespaces.

#![allow(unsafe_code)]

use super::permission::explain;
use anyhow::Result;
use nix::libc;
use nix::sched::{CloneFlags, setns, unshare};
use nix::unistd::{Pid, fchdir, getegid, geteuid};
use rustix::thread::{
    CapabilitySet, capabilities, configure_capability_in_ambient_set, set_capabilities,
};
use std::fs::{self, File};
use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;

/// A host's namespaces. UCX takes processes in one IPC namespace to share memory.
const KINDS: [(&str, CloneFlags); 4] = [
    ("net", CloneFlags::CLONE_NEWNET),
    ("uts", CloneFlags::CLONE_NEWUTS),
    ("ipc", CloneFlags::CLONE_NEWIPC),
    ("mnt", CloneFlags::CLONE_NEWNS),
];

/// What programs keep across `exec`, over the cluster's namespaces only: the first two for `ip` and
/// `tcpdump`, and the others for the `setns` of `bnxt-re on`.
const CAPABILITIES: [CapabilitySet; 4] = [
    CapabilitySet::NET_ADMIN,
    CapabilitySet::NET_RAW,
    CapabilitySet::SYS_ADMIN,
    CapabilitySet::SYS_CHROOT,
];

/// An open namespace, which exists at least as long as this does.
pub struct Namespace(pub File);

impl Namespace {
    /// A namespace of the process or thread whose folder in `/proc` this is.
    pub fn of(process: impl AsRef<Path>, kind: &str) -> io::Result<Self> {
        File::open(process.as_ref().join("ns").join(kind)).map(Self)
    }

    pub fn is(&self, other: &Self) -> bool {
        let id = |namespace: &Self| namespace.0.metadata().map(|it| (it.dev(), it.ino())).ok();
        id(self).is_some_and(|own| Some(own) == id(other))
    }

    /// Whether this user namespace is `other`, or was made inside it.
    pub fn is_within(&self, other: &Self) -> bool {
        self.is(other) || self.parent().is_some_and(|parent| parent.is_within(other))
    }

    fn parent(&self) -> Option<Self> {
        // SAFETY: this request takes no argument.
        let parent = unsafe { libc::ioctl(self.0.as_raw_fd(), libc::NS_GET_PARENT) };
        // SAFETY: the kernel has just made the descriptor, and nothing else owns it.
        (parent >= 0).then(|| Self(unsafe { File::from_raw_fd(parent) }))
    }
}

pub fn unshare_user() -> Result<()> {
    unshare(CloneFlags::CLONE_NEWUSER).map_err(|error| explain("make a user namespace", error))
}

/// Maps this user's ids to themselves in a child's new user namespace. Root maps every id that it
/// has, so that its programs can change user and use other users' files.
pub fn map_ids(child: Pid) -> Result<()> {
    let write = |name: &str, text: &str| fs::write(format!("/proc/{child}/{name}"), text);
    let map_all = |name: &str| {
        let own = fs::read_to_string(format!("/proc/self/{name}"))?;
        let ranges = own.lines().filter_map(|line| {
            let [first, _, count] = line.split_whitespace().collect::<Vec<_>>().try_into().ok()?;
            Some(format!("{first} {first} {count}\n"))
        });
        write(name, &ranges.collect::<String>())
    };
    let (uid, gid) = (geteuid(), getegid());
    let map_own_gid =
        |_| write("setgroups", "deny").and_then(|()| write("gid_map", &format!("{gid} {gid} 1")));
    let users = map_all("uid_map").or_else(|_| write("uid_map", &format!("{uid} {uid} 1")));
    let groups = map_all("gid_map").or_else(map_own_gid);
    users.and(groups).map_err(|error| explain("map this user into a user namespace", error))
}

/// The network, hostname, IPC and mount namespaces of one host, or of the controller.
pub struct Namespaces(pub [Namespace; KINDS.len()]);

impl Namespaces {
    /// Moves this process to new ones.
    pub fn unshare() -> Result<Self> {
        unshare(KINDS.iter().map(|&(_, flag)| flag).collect())
            .map_err(|error| explain("make a host's namespaces", error))?;
        let [net, uts, ipc, mnt] = KINDS.map(|(kind, _)| Namespace::of("/proc/self", kind));
        Ok(Self([net?, uts?, ipc?, mnt?]))
    }

    pub fn network(&self) -> BorrowedFd<'_> {
        self.0[0].0.as_fd()
    }

    /// Whether a thread is in any of them. A program may have replaced some with its own.
    pub fn contain(&self, thread: &Path) -> bool {
        let mut kinds = KINDS.iter().zip(&self.0);
        kinds.any(|((kind, _), own)| Namespace::of(thread, kind).is_ok_and(|it| it.is(own)))
    }

    /// Moves this process, which must have one thread. Its working directory becomes the root.
    pub fn join(&self) -> io::Result<()> {
        let mut kinds = KINDS.iter().zip(&self.0);
        Ok(kinds.try_for_each(|(&(_, flag), namespace)| setns(&namespace.0, flag))?)
    }
}

/// Moves this process to a host, from any other or from outside the cluster, ready for `exec`.
pub fn enter(user: &Namespace, host: &Namespaces) -> io::Result<()> {
    let path = std::env::current_dir();
    let directory = File::options().read(true).custom_flags(libc::O_PATH).open(".");
    if !Namespace::of("/proc/self", "user")?.is(user) {
        setns(&user.0, CloneFlags::CLONE_NEWUSER)?;
    }
    host.join()?;
    // The path fails if the directory has been removed, or an ancestor is closed to this user.
    path.and_then(std::env::set_current_dir)
        .or_else(|_| Ok::<_, io::Error>(fchdir(directory?)?))?;
    let mut sets = capabilities(None)?;
    let kept = CAPABILITIES.into_iter().filter(|&capability| sets.permitted.contains(capability));
    let kept: CapabilitySet = kept.collect();
    sets.inheritable |= kept;
    set_capabilities(None, sets)?;
    Ok(kept.iter().try_for_each(|it| configure_capability_in_ambient_set(it, true))?)
}

/// Has the child that will run `program` call `enter` first.
pub fn before_exec(
    program: &mut Command,
    enter: impl Fn() -> io::Result<()> + Send + Sync + 'static,
) {
    // SAFETY: the launcher has one thread, so its child finds no lock held.
    unsafe { program.pre_exec(enter) };
}
