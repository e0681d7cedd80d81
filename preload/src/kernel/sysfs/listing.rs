//! The folders whose real listing is not the one that a program is to see.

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

/// An entry of a folder.
pub struct Entry {
    pub name: OsString,
    pub inode: u64,
    /// `DT_DIR` and so on.
    pub kind: u8,
}

/// The merged folder of the host that has this status, however it was reached.
pub fn merged_folder(status: &FileStat) -> Option<&'static Path> {
    static IDENTITIES: OnceLock<[Option<(dev_t, ino_t)>; MERGED.len()]> = OnceLock::new();
    let identity = |status: &FileStat| (status.st_dev, status.st_ino);
    // No lock is held over the calls, for a `fork` to strand.
    let identities = IDENTITIES.get().unwrap_or_else(|| {
        let found = MERGED.map(|folder| stat(folder).ok().as_ref().map(identity));
        IDENTITIES.get_or_init(|| found)
    });
    // The root's own listing is right, and to walk it is ordinary file work.
    let mut folders = MERGED.into_iter().zip(identities).filter(|(folder, _)| *folder != "/");
    folders.find(|(_, it)| **it == Some(identity(status))).map(|(folder, _)| Path::new(folder))
}

/// The path of an open folder, if its listing needs [`correct`].
pub fn needing_correction(folder: RawFd, status: &FileStat) -> Option<&'static Path> {
    // The tree's device files are listed as ordinary ones.
    let is_devices = || {
        status.st_mode & 0o7777 == DEVICES_MODE
            && path_of(folder, &mut [0; _]) == Some(DEVICES.as_bytes())
    };
    merged_folder(status).or_else(|| is_devices().then_some(Path::new(DEVICES)))
}

/// Takes out the entries that ours hide, and adds ours.
pub fn correct(folder: &Path, entries: &mut Vec<Entry>) {
    let tree = contents::tree();
    let is_dots = |name: &OsStr| name == "." || name == "..";
    entries.retain(|entry| is_dots(&entry.name) || !tree.hides(&folder.join(&entry.name)));
    for (name, content) in tree.children(folder) {
        let path = folder.join(name);
        if names::is_merged(&path) && entries.iter().any(|entry| entry.name == name) {
            continue;
        }
        let Ok(status) = lstat(&tree.locate(&path)) else { continue };
        let kind = match content {
            Content::Folder => libc::DT_DIR,
            Content::Link(_) => libc::DT_LNK,
            Content::Device(_) => libc::DT_CHR,
            _ => libc::DT_REG,
        };
        entries.push(Entry { name: name.into(), inode: status.st_ino, kind });
    }
}
