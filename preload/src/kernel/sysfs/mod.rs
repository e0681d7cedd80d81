//! The RDMA parts of `/sys` and `/dev`, which are redirected into a tree of ordinary files.
//!
//! Whole folders are redirected, so the host's own RDMA devices cannot be seen.

#![allow(unsafe_code)]

mod live;
mod tree;

use super::{DeviceFile, nodes};
use nix::errno::Errno;
use nix::fcntl::{FcntlArg, FdFlag, OFlag, fcntl};
use nix::libc::{AT_FDCWD, c_int};
use std::ffi::{CStr, CString, OsStr};
use std::os::fd::{BorrowedFd, IntoRawFd, RawFd};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::{Once, OnceLock};

/// The last two are a PCI domain that no host is likely to have.
const PREFIXES: [&str; 5] = [
    "/dev/infiniband",
    "/sys/class/infiniband",
    "/sys/class/misc/rdma_cm",
    "/sys/devices/pcibe00:",
    "/sys/bus/pci/devices/be00:",
];

/// A path in our tree.
pub struct Redirected {
    pub path: CString,
    pub device: Option<DeviceFile>,
}

/// The tree is written when it is first needed, so a program with no RDMA pays nothing.
fn root() -> &'static [u8] {
    static ROOT: OnceLock<PathBuf> = OnceLock::new();
    static WARNED: Once = Once::new();
    // A failure is not kept, since there may be room next time.
    match ROOT.get().map_or_else(|| tree::find_or_write().map(|it| ROOT.get_or_init(|| it)), Ok) {
        Ok(root) => root.as_os_str().as_bytes(),
        Err(error) => {
            WARNED.call_once(|| {
                eprintln!("bnxt-re: no device, since its sysfs files cannot be written: {error}");
            });
            b"/dev/null"
        }
    }
}

/// How many bytes at the start of a resolved path are the tree's own folder.
pub fn root_length_in(path: &[u8]) -> usize {
    if path.starts_with(root()) { root().len() } else { 0 }
}

/// Where a path leads, if it is one of ours.
pub fn redirect(path: &CStr) -> Option<Redirected> {
    let path = path.to_bytes();
    PREFIXES.iter().find(|prefix| path.starts_with(prefix.as_bytes()))?;
    let node = Path::new(OsStr::from_bytes(path)).strip_prefix("/dev/infiniband").ok();
    let device = node.and_then(|node| DeviceFile::all().find(|file| *node == *file.name()));
    Some(Redirected { path: CString::new([root(), path].concat()).ok()?, device })
}

/// Whether a path that was not redirected is worth [`open_within`]'s while. This makes no call.
pub fn may_lead_within(path: &CStr, flags: c_int) -> bool {
    let path = path.to_bytes();
    let others = OFlag::O_ACCMODE | OFlag::O_CREAT | OFlag::O_PATH | OFlag::O_DIRECTORY;
    let names_tree = || path.windows(tree::PREFIX.len()).any(|it| it == tree::PREFIX.as_bytes());
    !OFlag::from_bits_retain(flags).intersects(others)
        && live::may_be_named_by(path)
        && (!path.starts_with(b"/") || names_tree())
}

/// Opens a file that changes, for a program that is in the tree already, by `chdir` or by `folder`.
pub fn open_within(folder: RawFd, path: &CStr) -> Option<Result<RawFd, Errno>> {
    let start = if folder == AT_FDCWD { ".".into() } else { format!("/proc/self/fd/{folder}") };
    let path = Path::new(&start).join(OsStr::from_bytes(path.to_bytes()));
    Some(live::open(&path)?.map(IntoRawFd::into_raw_fd))
}

impl Redirected {
    /// Opens a device, or a file that changes. For anything else, the file in the tree will do.
    pub fn open(&self, flags: c_int) -> Option<Result<RawFd, Errno>> {
        let flags = OFlag::from_bits_retain(flags);
        if flags.intersects(OFlag::O_PATH | OFlag::O_DIRECTORY) {
            return None;
        }
        let path = Path::new(OsStr::from_bytes(self.path.to_bytes()));
        let opened = match self.device {
            Some(file) => file.open().inspect(|&fd| nodes::set_device_number(fd, file.number())),
            // Root could write to the tree, which other runs use too.
            None if flags.contains(OFlag::O_CREAT) => Err(Errno::EACCES),
            None if flags.intersects(OFlag::O_ACCMODE) && path.exists() => Err(Errno::EACCES),
            None => live::open(path)?.map(IntoRawFd::into_raw_fd),
        };
        Some(opened.and_then(|opened| {
            // SAFETY: it has just been opened.
            let descriptor = unsafe { BorrowedFd::borrow_raw(opened) };
            fcntl(descriptor, FcntlArg::F_SETFL(flags & OFlag::O_NONBLOCK))?;
            // A node means nothing to the next program, whatever the caller asks.
            fcntl(descriptor, FcntlArg::F_SETFD(FdFlag::FD_CLOEXEC))?;
            Ok(opened)
        }))
    }
}
