//! Resolves a path as the kernel would if the tree were laid over the host's `/sys` and `/dev`.

#![allow(unsafe_code)]

use super::redirected::Redirected;
use super::tree::Content;
use super::{contents, names};
use crate::runtime::system_call::as_system_call;
use nix::libc::{self, AT_FDCWD};
use std::collections::VecDeque;
use std::ffi::{CString, OsStr, OsString};
use std::fs;
use std::io::{ErrorKind, Write};
use std::os::fd::RawFd;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

/// Linux's `MAXSYMLINKS`.
const MAX_SYMLINKS: usize = 40;

/// Set once the program enters a tree by its real path, as `rm -r /tmp` would. That program must
/// see ordinary files, so that `..` does not lead it into the host's `/sys` and `/dev`.
static CAME_BY_REAL_PATH: AtomicBool = AtomicBool::new(false);

/// Large enough for the path of any emulated directory. It is on the caller's stack, which may be
/// small.
pub type PathBuffer = [u8; 1024];

/// The path of an open file, or of the working directory, as the program is to see it.
pub fn path_of(descriptor: RawFd, room: &mut PathBuffer) -> Option<&[u8]> {
    let mut link = [0; 40];
    write!(&mut link[..], "/proc/thread-self/fd/{descriptor}").ok()?;
    // SAFETY: the link's name ends in a zero, and the calls are given the room's true size.
    let length = unsafe {
        match descriptor {
            AT_FDCWD => libc::syscall(libc::SYS_getcwd, room.as_mut_ptr(), room.len()) as isize - 1,
            _ => libc::readlink(link.as_ptr().cast(), room.as_mut_ptr().cast(), room.len()),
        }
    };
    let path = room.get(..usize::try_from(length).ok()?)?;
    let hidden = if CAME_BY_REAL_PATH.load(Relaxed) { 0 } else { names::root_length_in(path) };
    (path.starts_with(b"/") && path.len() < room.len()).then(|| &path[hidden..])
}

/// Whether an open file is in the emulated part of `/sys`.
pub fn is_emulated_sysfs(descriptor: RawFd) -> bool {
    path_of(descriptor, &mut [0; _]).is_some_and(|path| {
        path.starts_with(b"/sys/")
            && names::components(path).any(names::is_overlay_root)
            && contents::tree().at(Path::new(OsStr::from_bytes(path))).is_some()
    })
}

/// Resolves a path relative to the directory `at`. `None` if the kernel can resolve it unchanged.
/// `follows` is whether the call follows a final symlink.
pub fn redirect(at: RawFd, path: &[u8], follows: bool) -> Option<Redirected> {
    let mut room = [0; _];
    let mut start: &[u8] = match path.starts_with(b"/") {
        true => b"/",
        false => path_of(at, &mut room)?,
    };
    if let Some(copied) = names::within_tree(start) {
        // A program is redirected to the copy of a merged directory only if the host lacks it.
        let is_by_real_path = copied.is_empty() || Path::new(OsStr::from_bytes(copied)).exists();
        if CAME_BY_REAL_PATH.fetch_or(is_by_real_path, Relaxed) || is_by_real_path {
            return None;
        }
        start = copied;
    }
    if !names::is_emulated_from(start, path) {
        return None;
    }
    as_system_call(|| walk(OsStr::from_bytes(start).into(), path, follows))
}

/// Keeps empty components, since a trailing slash has a meaning.
fn split(path: &[u8]) -> impl DoubleEndedIterator<Item = OsString> {
    path.split(|&byte| byte == b'/').map(|name| OsStr::from_bytes(name).into())
}

fn walk(mut here: PathBuf, path: &[u8], follows: bool) -> Option<Redirected> {
    let tree = contents::tree();
    let is_overlay_root = |name: &OsStr| names::is_overlay_root(name.as_bytes());
    let mut has_entered = tree.at(&here).is_some() && here.iter().any(is_overlay_root);
    let (mut left, mut links) = (VecDeque::from_iter(split(path)), 0);
    while let Some(name) = left.pop_front() {
        match name.as_bytes() {
            b"" | b"." => continue,
            b".." => {
                here.pop();
                continue;
            }
            _ => here.push(&name),
        }
        let content = tree.at(&here);
        has_entered |= content.is_some() && is_overlay_root(&name);
        let target = match content {
            Some(Content::Directory) => continue,
            Some(Content::Link(to)) if follows || !left.is_empty() => to.clone(),
            // The host's symlinks matter only on the way to an overlay root.
            None if !tree.hides(&here) && left.iter().any(|name| is_overlay_root(name)) => {
                match fs::read_link(&here) {
                    Ok(to) => to,
                    Err(error) if error.kind() == ErrorKind::InvalidInput => continue,
                    Err(_) => break,
                }
            }
            _ => break,
        };
        links += 1;
        if links > MAX_SYMLINKS {
            return None;
        }
        here.pop();
        if target.is_absolute() {
            here = "/".into();
        }
        split(target.as_os_str().as_bytes()).rev().for_each(|name| left.push_front(name));
    }
    let is_emulated = tree.hides(&here) || names::is_merged(&here) && !Path::exists(&here);
    if !is_emulated && !has_entered {
        return None;
    }
    let content = tree.at(&here).filter(|_| is_emulated && left.is_empty());
    let mut real = if is_emulated { tree.locate(&here) } else { here };
    real.extend(left);
    Some(Redirected {
        path: CString::new(real.into_os_string().into_vec()).ok()?,
        is_emulated,
        content,
    })
}
