//! Hooks on `nftw` and `ftw`. A walk that involves the emulated tree uses [`fts`](super::fts).

use super::directories::involves_tree;
use super::fts::{Walk, info, instruction, option};
use super::paths::{self, Path};
use crate::runtime::errno::fail;
use nix::errno::Errno;
use nix::libc::{self, AT_FDCWD, c_int};
use std::collections::HashSet;
use std::ffi::{CStr, CString};
use std::os::fd::{AsRawFd, OwnedFd};

// The flags.
const FTW_PHYS: c_int = 1;
const FTW_MOUNT: c_int = 2;
const FTW_CHDIR: c_int = 4;
const FTW_DEPTH: c_int = 8;
const FTW_ACTIONRETVAL: c_int = 16;
// The type flags that the callback gets.
const FTW_F: c_int = 0;
const FTW_D: c_int = 1;
const FTW_DNR: c_int = 2;
const FTW_NS: c_int = 3;
const FTW_SL: c_int = 4;
const FTW_DP: c_int = 5;
const FTW_SLN: c_int = 6;
// The callback's results under `FTW_ACTIONRETVAL`.
const FTW_SKIP_SUBTREE: c_int = 2;
const FTW_SKIP_SIBLINGS: c_int = 3;

/// `struct FTW`.
#[repr(C)]
pub(super) struct Position {
    /// Where the name starts in the path.
    base: c_int,
    level: c_int,
}

type Visit = unsafe extern "C-unwind" fn(Path, *const libc::stat, c_int, *mut Position) -> c_int;
type OldVisit = unsafe extern "C-unwind" fn(Path, *const libc::stat, c_int) -> c_int;

/// The working directory in which a walk with `FTW_CHDIR` began. It is restored on drop.
struct StartDirectory(OwnedFd);

impl StartDirectory {
    fn enter(&self, dir: &[u8]) -> Result<(), Errno> {
        nix::unistd::fchdir(&self.0)?;
        let dir = CString::new(dir).map_err(|_| Errno::EINVAL)?;
        // SAFETY: the path is a C string.
        Errno::result(if dir.is_empty() { 0 } else { unsafe { paths::chdir(dir.as_ptr()) } })
            .map(drop)
    }
}

impl Drop for StartDirectory {
    fn drop(&mut self) {
        let _ = nix::unistd::fchdir(&self.0);
    }
}

/// Returns the callback's result that ended the walk, or 0.
fn walk(
    root: &CStr,
    flags: c_int,
    mut visit: impl FnMut(Path, *const libc::stat, c_int, Position) -> c_int,
) -> Result<c_int, Errno> {
    let has = |flag| flags & flag != 0;
    let here =
        || nix::fcntl::open(".", nix::fcntl::OFlag::O_CLOEXEC, nix::sys::stat::Mode::empty());
    let start_dir = has(FTW_CHDIR).then(here).transpose()?.map(StartDirectory);
    let start = start_dir.as_ref().map_or(AT_FDCWD, |start_dir| start_dir.0.as_raw_fd());
    let mut root = root.to_bytes();
    while let [rest @ .., b'/'] = root
        && !rest.is_empty()
    {
        root = rest;
    }
    let root = CString::new(root).map_err(|_| Errno::EINVAL)?;
    let options = if has(FTW_PHYS) { option::PHYSICAL } else { option::LOGICAL };
    let mut walk = Walk::new(start, &[&root], options, None)?;
    // `seen` holds the directories seen so far. `open` has a flag for each directory being walked:
    // whether to report `FTW_DP` on leaving it.
    let (mut seen, mut open, mut root_device) = (HashSet::new(), Vec::new(), None);
    loop {
        let entry = walk.next();
        if entry.is_null() {
            return Ok(0);
        }
        // SAFETY: the entry, with its status and path, is live until the next is asked for.
        let (what, level, errno, status, path) = unsafe {
            let it = &*entry;
            (it.info, it.level, it.errno, *it.status, CStr::from_ptr(it.path))
        };
        // SAFETY: as above.
        let skip_contents = || unsafe { (*entry).instruction = instruction::SKIP };
        let is_elsewhere =
            has(FTW_MOUNT) && *root_device.get_or_insert(status.st_dev) != status.st_dev;
        let kind = match what {
            info::NS if level == 0 => return Err(Errno::from_raw(errno)),
            info::NS => Some(FTW_NS),
            info::DP => (open.pop() == Some(true)).then_some(FTW_DP),
            info::D => {
                let is_wanted = !is_elsewhere && seen.insert((status.st_dev, status.st_ino));
                let is_readable = is_wanted && walk.first_child().is_ok();
                open.push(is_readable && has(FTW_DEPTH));
                if is_readable {
                    (!has(FTW_DEPTH)).then_some(FTW_D)
                } else {
                    skip_contents();
                    is_wanted.then_some(FTW_DNR)
                }
            }
            _ if is_elsewhere || what == info::DC => None,
            info::SL => Some(FTW_SL),
            info::SLNONE => Some(FTW_SLN),
            _ => Some(FTW_F),
        };
        let Some(kind) = kind else { continue };
        let bytes = path.to_bytes();
        let base = bytes.iter().rposition(|&byte| byte == b'/').map_or(0, |slash| slash + 1);
        if let Some(start_dir) = &start_dir {
            // glibc reports `FTW_DP` from inside the directory.
            start_dir.enter(if kind == FTW_DP { bytes } else { &bytes[..base] })?;
        }
        let position = Position { base: base as c_int, level: level.into() };
        match visit(path.as_ptr(), &status, kind, position) {
            0 => {}
            asked @ (FTW_SKIP_SUBTREE | FTW_SKIP_SIBLINGS) if has(FTW_ACTIONRETVAL) => {
                skip_contents();
                if asked == FTW_SKIP_SIBLINGS {
                    walk.skip_siblings();
                }
            }
            result => return Ok(result),
        }
    }
}

hooks! { real;
    [nftw nftw64](root: Path, visit: Visit, descriptors: c_int, flags: c_int) -> c_int {
        if flags >= 2 * FTW_ACTIONRETVAL || !involves_tree(AT_FDCWD, root) {
            return real(root, visit, descriptors, flags);
        }
        let visit = |path, status, kind, mut position| visit(path, status, kind, &mut position);
        walk(CStr::from_ptr(root), flags, visit).unwrap_or_else(fail)
    }
    [ftw ftw64](root: Path, visit: OldVisit, descriptors: c_int) -> c_int {
        if !involves_tree(AT_FDCWD, root) {
            return real(root, visit, descriptors);
        }
        let visit = |path, status, kind, _| visit(path, status, if kind == FTW_SLN { FTW_NS } else { kind });
        walk(CStr::from_ptr(root), 0, visit).unwrap_or_else(fail)
    }
}
