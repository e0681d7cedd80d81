//! Tells from its text whether a path may involve the tree.
//!
//! Every call with a path comes here, perhaps in a signal handler, so nothing here allocates or
//! makes a system call.

use super::live::DynamicFile;
use std::path::Path;

/// The prefix of the name of a tree's real directory. Sixteen hexadecimal digits follow.
pub const TREE_PREFIX: &str = ".sysfs-";

/// The merged directories, which list both the host's entries and the tree's.
pub const MERGED: [&str; 16] = [
    "/",
    "/dev",
    "/sys",
    "/sys/bus",
    "/sys/bus/pci",
    "/sys/bus/pci/devices",
    "/sys/bus/pci/drivers",
    "/sys/bus/pci/drivers/bnxt_en",
    "/sys/class",
    "/sys/class/misc",
    "/sys/dev",
    "/sys/dev/char",
    "/sys/devices",
    "/sys/module",
    "/sys/module/bnxt_en",
    "/sys/module/bnxt_re",
];

pub fn is_merged(path: &Path) -> bool {
    MERGED.iter().any(|dir| path == Path::new(dir))
}

pub fn components(path: &[u8]) -> impl DoubleEndedIterator<Item = &[u8]> {
    path.split(|&byte| byte == b'/').filter(|name| !matches!(name, [] | [b'.']))
}

/// Whether this could be the name of an overlay root: an emulated entry in a merged directory. No
/// host is likely to have the PCI domain `be00`, and 231 is the major number of uverbs.
#[inline]
pub fn is_overlay_root(name: &[u8]) -> bool {
    match name.first() {
        Some(b'i') => name.starts_with(b"infiniband"),
        Some(b'r') => name == b"rdma_cm",
        Some(b'p') => name.starts_with(b"pcibe00:"),
        Some(b'b') => name.starts_with(b"be00:") || name == b"bnxt_en" || name == b"bnxt_re",
        Some(b'2') => name.starts_with(b"231:"),
        _ => false,
    }
}

/// Whether a path could end in the tree: under an overlay root, or at a merged directory that the
/// host lacks.
fn may_enter(path: &[u8]) -> bool {
    let is_merged_name = |name: &[u8]| {
        matches!(name, b"bus" | b"pci" | b"devices" | b"drivers" | b"misc" | b"char" | b"module")
    };
    components(path).any(is_overlay_root)
        || components(path).next_back().is_some_and(is_merged_name)
}

/// Whether a path from within the tree could leave it, or end at a file that is not an ordinary
/// one.
fn may_be_special(path: &[u8]) -> bool {
    let is_exit = |name: &[u8]| matches!(name, b".." | b"subsystem" | b"driver" | b"module");
    let is_special = |name: &[u8]| {
        name.starts_with(b"uverbs")
            || name.len() <= 3 && name.iter().all(u8::is_ascii_digit)
            || DynamicFile::may_have_name(name)
    };
    components(path).any(is_exit) || components(path).next_back().is_some_and(is_special)
}

fn is_top(name: &[u8]) -> bool {
    name == b"sys" || name == b"dev"
}

/// A quick filter. If it returns false, the kernel can resolve the path unchanged.
#[inline]
pub fn may_be_emulated(path: &[u8]) -> bool {
    match path.starts_with(b"/") {
        true => components(path).find(|&name| name != b"..").is_some_and(is_top) && may_enter(path),
        false => may_enter(path) || may_be_special(path),
    }
}

/// A second filter after [`may_be_emulated`], for when the starting directory is known.
pub fn is_emulated_from(start: &[u8], path: &[u8]) -> bool {
    match components(start).next().is_some_and(is_top) {
        true => components(start).any(is_overlay_root) || may_enter(path),
        false => components(path).any(is_top) && may_enter(path),
    }
}

/// The part of a real path that follows a tree's directory.
pub fn within_tree(path: &[u8]) -> Option<&[u8]> {
    let prefix = TREE_PREFIX.as_bytes();
    let start = path.windows(prefix.len()).position(|window| window == prefix)?;
    path.get(start + prefix.len() + 16..)
}

/// The length of the tree's directory at the start of a real path, which is hidden from the
/// program. It is 0 for the tree's copy of a merged directory, since that copy is not the host's
/// directory.
pub fn root_length_in(path: &[u8]) -> usize {
    let is_emulated = |rest: &[u8]| {
        (rest.starts_with(b"/sys/") || rest.starts_with(b"/dev/"))
            && components(rest).any(is_overlay_root)
    };
    within_tree(path).filter(|rest| is_emulated(rest)).map_or(0, |rest| path.len() - rest.len())
}
