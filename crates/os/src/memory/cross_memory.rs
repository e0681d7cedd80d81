//! The system calls behind cross-memory writes, which go through `/proc/PID/mem`.

use crate::sync::AtomicU64;
use nix::libc;
use std::os::fd::{AsRawFd, BorrowedFd};

/// Whether the kernel copies an aligned word with a single instruction, which takes FSRM on x86-64.
/// Without it the word is always stored twice, and the second store could overwrite the program's reply to
/// the first.
pub fn kernel_stores_words_once() -> bool {
    const FAST_SHORT_REP_MOV: u32 = 1 << 4;
    cfg_select! {
        all(target_arch = "x86_64", not(miri)) => {
            use std::arch::x86_64::{__cpuid, __cpuid_count};
            __cpuid(0).eax >= 7 && __cpuid_count(7, 0).edx & FAST_SHORT_REP_MOV != 0
        }
        _ => { _ = FAST_SHORT_REP_MOV; false }
    }
}

/// The calling thread's id (`gettid`).
pub fn thread_number() -> u32 {
    // SAFETY: the call takes no pointers.
    unsafe { libc::syscall(libc::SYS_gettid) as u32 }
}

/// `pwritev`, with the `iovec` list (address, length) in shared memory. Returns the bytes written.
///
/// The kernel reads the list once, at the start of the call. The addresses are not trusted: the
/// kernel checks them and only reads from them. Whoever can write to the list can therefore have
/// any of this process's memory copied to `file`.
pub fn write_listed(file: BorrowedFd<'_>, list: &[[AtomicU64; 2]], offset: u64) -> usize {
    // SAFETY: the kernel only reads the list and what it names, and reports a bad address. The
    // bare call is no cancellation point.
    let written = unsafe {
        libc::syscall(libc::SYS_pwritev, file.as_raw_fd(), list.as_ptr(), list.len(), offset, 0)
    };
    written.try_into().unwrap_or(0)
}
