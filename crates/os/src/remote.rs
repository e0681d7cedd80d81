//! Writes to another process's memory file, from a list that lies in shared words.

use super::sync::AtomicU64;
use nix::libc;
use std::os::fd::{AsRawFd, BorrowedFd};

/// Whether the kernel copies an aligned word with one store. Where short string moves are slow,
/// it stores the word twice, and the second store could undo the program's answer to the first.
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

/// The calling thread's number.
pub fn thread_number() -> u32 {
    // SAFETY: the call takes no pointers.
    unsafe { libc::syscall(libc::SYS_gettid) as u32 }
}

/// Writes the pieces that `list` names, each by its address and length, in order from `offset`.
/// The kernel reads the list as the call begins. Gives how many bytes were written.
pub fn write_listed(file: BorrowedFd<'_>, list: &[[AtomicU64; 2]], offset: u64) -> usize {
    // SAFETY: the kernel only reads the list and what it names, and reports a bad address. The
    // bare call is no cancellation point.
    let written = unsafe {
        libc::syscall(libc::SYS_pwritev, file.as_raw_fd(), list.as_ptr(), list.len(), offset, 0)
    };
    written.try_into().unwrap_or(0)
}
