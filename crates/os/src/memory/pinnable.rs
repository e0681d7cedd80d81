//! Predicts whether the kernel would pin a range of this process's pages, without pinning any.

use super::mappings::{Mapping, Mappings};
use super::pages::page_size;
use crate::process::raw_syscall::raw_syscall;
use nix::errno::Errno;
use nix::libc;
use std::ops::Range;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

/// Why `pin_user_pages` would fail with `EFAULT`. Each message follows a description of the range.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Unpinnable {
    /// There is a hole, or a page is protected.
    #[error("not all mapped with the rights asked for")]
    Rights,
    /// A mapping is longer than its file.
    #[error("which go past the end of the file that is mapped there")]
    PastEndOfFile,
    /// The memory has no ordinary pages: `VM_PFNMAP`, `VM_IO` or `memfd_secret`.
    #[error("which are a device's memory, or secret memory")]
    NotPages,
    /// A device's writes would bypass the file system's tracking of dirty pages.
    #[error(
        "a shared mapping of a file on disk, for writing (use a file in /dev/shm, a memfd, \
         MAP_PRIVATE or read-only rights)"
    )]
    WritableDiskFile,
}

/// Faults in the page at `address` for reading. Returns an error where a load would raise `SIGBUS`.
fn fault_in(address: usize) -> Result<(), Errno> {
    let arguments = [address - address % page_size(), 1, libc::MADV_POPULATE_READ as usize];
    // SAFETY: this advice changes no byte and no mapping.
    unsafe { raw_syscall(libc::SYS_madvise, arguments) }.map(drop)
}

/// Checks a file mapping by faulting in the last byte that the range needs.
fn check_last_byte(address: usize) -> Result<(), Unpinnable> {
    static ORDINARY: u8 = 0;
    match fault_in(address) {
        Err(Errno::EFAULT) => Err(Unpinnable::PastEndOfFile),
        // Before Linux 5.14 the advice is unknown, and the first access reports the fault instead.
        Err(Errno::EINVAL) if fault_in(&raw const ORDINARY as usize).is_ok() => {
            Err(Unpinnable::NotPages)
        }
        _ => Ok(()),
    }
}

/// Whether a file system writes dirty pages back to storage. The kernel's internal mounts (memfds
/// and shared anonymous memory) do not, and are absent from `mountinfo`.
fn writes_back([major, minor]: [u32; 2]) -> bool {
    const IN_MEMORY: [&str; 5] = ["tmpfs", "hugetlbfs", "ramfs", "devtmpfs", "rootfs"];
    /// Caches the last in-memory file system's minor number, since `mountinfo` is slow to read.
    static LAST_IN_MEMORY: AtomicU32 = AtomicU32::new(0);
    if major != 0 || minor == LAST_IN_MEMORY.load(Relaxed) {
        return major != 0;
    }
    let mounts = std::fs::read("/proc/thread-self/mountinfo").unwrap_or_default();
    let (mounts, device) = (String::from_utf8_lossy(&mounts), format!("0:{minor}"));
    let mount = mounts.lines().find(|line| line.split(' ').nth(2) == Some(&device));
    let kind = mount.and_then(|line| line.split_once(" - ")?.1.split(' ').next());
    let is_in_memory = kind.is_none_or(|kind| IN_MEMORY.contains(&kind));
    if is_in_memory {
        LAST_IN_MEMORY.store(minor, Relaxed);
    }
    !is_in_memory
}

/// Checks that every page of `range` is mapped and readable (writable if `writable`), and that each
/// mapping passes `check`. Only the last page of each mapped file is touched. Without `/proc` the
/// check passes, and the first access reports the fault instead.
pub(super) fn check_access(
    range: Range<usize>,
    writable: bool,
    check: impl Fn(&Mapping) -> Result<(), Unpinnable>,
) -> Result<(), Unpinnable> {
    let Ok(mut mappings) = Mappings::from(range.start) else { return Ok(()) };
    let mut covered = range.start;
    while covered < range.end {
        let has_right = |it: &Mapping| if writable { it.is_writable } else { it.is_readable };
        let mapping = mappings.next().filter(|it| it.range.start <= covered && has_right(it));
        let mapping = mapping.ok_or(Unpinnable::Rights)?;
        covered = mapping.range.end.min(range.end);
        if mapping.device != [0, 0] && mapping.is_readable {
            check_last_byte(covered - 1)?;
        }
        check(&mapping)?;
    }
    Ok(())
}

/// Checks `range` as `pin_user_pages` with `FOLL_LONGTERM` would.
pub fn check_pinnable(range: Range<usize>, writable: bool) -> Result<(), Unpinnable> {
    check_access(range, writable, |mapping| {
        match writable && mapping.is_shared && writes_back(mapping.device) {
            true => Err(Unpinnable::WritableDiskFile),
            false => Ok(()),
        }
    })
}
