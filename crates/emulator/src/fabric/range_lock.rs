//! Non-blocking OFD (open file description) locks on byte ranges of a fabric's files. The kernel
//! releases them when their process dies.

use nix::errno::Errno;
use nix::fcntl::{FcntlArg, fcntl};
use nix::libc;
use std::fs::File;
use std::ops::Range;

/// How a range is to be locked.
#[derive(Clone, Copy, Debug)]
pub enum RangeLock {
    /// `F_RDLCK`.
    Shared = libc::F_RDLCK as isize,
    /// `F_WRLCK`.
    Exclusive = libc::F_WRLCK as isize,
    /// `F_UNLCK`.
    Unlocked = libc::F_UNLCK as isize,
}

fn request(kind: RangeLock, range: Range<u64>) -> libc::flock {
    let (l_start, l_len) = (range.start as _, (range.end - range.start) as _);
    libc::flock { l_type: kind as _, l_whence: libc::SEEK_SET as _, l_start, l_len, l_pid: 0 }
}

/// Sets the lock on a range. Returns false if another open file's lock is in the way.
pub fn try_lock_range(file: &File, kind: RangeLock, range: Range<u64>) -> nix::Result<bool> {
    match fcntl(file, FcntlArg::F_OFD_SETLK(&request(kind, range))) {
        Err(Errno::EAGAIN | Errno::EACCES) => Ok(false),
        other => other.map(|_| true),
    }
}

/// The whole range of a lock that overlaps `range` and belongs to another open file.
pub fn conflicting_lock(file: &File, range: Range<u64>) -> nix::Result<Option<Range<u64>>> {
    let mut lock = request(RangeLock::Exclusive, range);
    fcntl(file, FcntlArg::F_OFD_GETLK(&mut lock))?;
    let start = lock.l_start as u64;
    Ok((i32::from(lock.l_type) != libc::F_UNLCK).then_some(start..start + lock.l_len as u64))
}
