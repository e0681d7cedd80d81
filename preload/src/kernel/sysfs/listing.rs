//! Merges emulated entries into directory listings.

use super::contents;
use super::names::{self, MERGED};
use super::resolve::path_of;
use super::tree::{Content, DEVICES, DEVICES_MODE};
use nix::libc::{self, dev_t, ino_t};
use nix::sys::stat::{FileStat, lstat, stat};
use std::ffi::{OsStr, OsString};
use std::os::fd::RawFd;
use std::path::Path;
use std::sync::OnceLock;

/// An entry of a directory.
pub struct DirEntry {
    pub name: OsString,
    pub inode: u64,
    /// `DT_DIR` and so on.
    pub kind: u8,
}

/// The path of the merged directory that has this inode, if any.
pub fn merged_directory(status: &FileStat) -> Option<&'static Path> {
    static IDENTITIES: OnceLock<[Option<(dev_t, ino_t)>; MERGED.len()]> = OnceLock::new();
    let identity = |status: &FileStat| (status.st_dev, status.st_ino);
    // No lock is held over the `stat` calls, since a `fork` could leave it held.
    let identities = IDENTITIES.get().unwrap_or_else(|| {
        let found = MERGED.map(|dir| stat(dir).ok().as_ref().map(identity));
        IDENTITIES.get_or_init(|| found)
    });
    // The host's listing of `/` is already right, and a walk from `/` is left to libc.
    let mut directories = MERGED.into_iter().zip(identities).filter(|(dir, _)| *dir != "/");
    directories.find(|(_, it)| **it == Some(identity(status))).map(|(dir, _)| Path::new(dir))
}

/// The path of an open directory, if its listing needs [`merge`].
pub fn needs_merging(dir: RawFd, status: &FileStat) -> Option<&'static Path> {
    // The tree's device files are regular files on disk, so their `d_type` needs correction.
    let is_devices = || {
        status.st_mode & 0o7777 == DEVICES_MODE
            && path_of(dir, &mut [0; _]) == Some(DEVICES.as_bytes())
    };
    merged_directory(status).or_else(|| is_devices().then_some(Path::new(DEVICES)))
}

/// Removes the host's entries that the tree hides, and adds the tree's.
pub fn merge(dir: &Path, entries: &mut Vec<DirEntry>) {
    let tree = contents::tree();
    let is_dots = |name: &OsStr| name == "." || name == "..";
    entries.retain(|entry| is_dots(&entry.name) || !tree.hides(&dir.join(&entry.name)));
    for (name, content) in tree.children(dir) {
        let path = dir.join(name);
        if names::is_merged(&path) && entries.iter().any(|entry| entry.name == name) {
            continue;
        }
        let Ok(status) = lstat(&tree.locate(&path)) else { continue };
        let kind = match content {
            Content::Directory => libc::DT_DIR,
            Content::Link(_) => libc::DT_LNK,
            Content::Device(_) => libc::DT_CHR,
            _ => libc::DT_REG,
        };
        entries.push(DirEntry { name: name.into(), inode: status.st_ino, kind });
    }
}
