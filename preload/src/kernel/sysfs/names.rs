//! Tells from its text whether a path may involve the tree.
//!
//! Every call with a path asks, perhaps in a signal handler, so nothing here calls or allocates.

use super::live::DynamicFile;
use std::path::Path;

/// How the name of a tree's folder starts. Sixteen hexadecimal digits follow.
pub const TREE_PREFIX: &str = ".sysfs-";

/// The folders in which our entries are listed with the host's.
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
    MERGED.iter().any(|folder| path == Path::new(folder))
}

pub fn components(path: &[u8]) -> impl DoubleEndedIterator<Item = &[u8]> {
    path.split(|&byte| byte == b'/').filter(|name| !matches!(name, [] | [b'.']))
}

/// Whether an entry of ours in a merged folder could have this name. The PCI domain `be00` is one
/// that no host is likely to have, and 231 is the major number of uverbs.
#[inline]
pub fn is_entrance(name: &[u8]) -> bool {
    match name.first() {
        Some(b'i') => name.starts_with(b"infiniband"),
        Some(b'r') => name == b"rdma_cm",
        Some(b'p') => name.starts_with(b"pcibe00:"),
        Some(b'b') => name.starts_with(b"be00:") || name == b"bnxt_en" || name == b"bnxt_re",
        Some(b'2') => name.starts_with(b"231:"),
        _ => false,
    }
}

/// Whether a path could end in the tree: past an entrance, or at a merged folder that the host lacks.
fn may_enter(path: &[u8]) -> bool {
    let is_merged_name = |name: &[u8]| {
        matches!(name, b"bus" | b"pci" | b"devices" | b"drivers" | b"misc" | b"char" | b"module")
    };
    components(path).any(is_entrance) || components(path).next_back().is_some_and(is_merged_name)
}

/// Whether a path from within the tree could leave it, or end at a file that is not an ordinary one.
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

/// False for nearly every path that the kernel can be left to resolve.
#[inline]
pub fn may_matter(path: &[u8]) -> bool {
    match path.starts_with(b"/") {
        true => components(path).find(|&name| name != b"..").is_some_and(is_top) && may_enter(path),
        false => may_enter(path) || may_be_special(path),
    }
}

/// The same for a path that [`may_matter`], once the folder that it starts in is known.
pub fn matters_from(start: &[u8], path: &[u8]) -> bool {
    match components(start).next().is_some_and(is_top) {
        true => components(start).any(is_entrance) || may_enter(path),
        false => components(path).any(is_top) && may_enter(path),
    }
}

/// The rest of a real path, after the folder of a tree.
pub fn within_tree(path: &[u8]) -> Option<&[u8]> {
    let prefix = TREE_PREFIX.as_bytes();
    let start = path.windows(prefix.len()).position(|window| window == prefix)?;
    path.get(start + prefix.len() + 16..)
}

/// How many bytes at the start of a real path are the tree's folder, which a program is not to see.
/// The tree's copy of a merged folder keeps its real path, since it is not the host's.
pub fn root_length_in(path: &[u8]) -> usize {
    let is_ours = |rest: &[u8]| {
        (rest.starts_with(b"/sys/") || rest.starts_with(b"/dev/"))
            && components(rest).any(is_entrance)
    };
    within_tree(path).filter(|rest| is_ours(rest)).map_or(0, |rest| path.len() - rest.len())
}
