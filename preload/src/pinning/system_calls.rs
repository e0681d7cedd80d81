//! Replacements for libc's wrappers of the system calls that change mappings.

use crate::elf::redirect::redirect_all;
use crate::runtime::errno::ssize;
use bnxt_re_os::pinning::intercept;
use nix::errno::Errno;
use nix::libc::{self, c_int, c_long};
use std::ffi::CStr;

unsafe extern "C" {
    /// glibc's cached program break, which `sbrk` reads.
    static mut __curbrk: usize;
}

pub fn redirect_libc() -> std::io::Result<()> {
    let replacements: [(&CStr, *const ()); _] = [
        (c"munmap", wrapper::<{ libc::SYS_munmap }> as _),
        (c"mmap", wrapper::<{ libc::SYS_mmap }> as _),
        (c"madvise", wrapper::<{ libc::SYS_madvise }> as _),
        (c"mprotect", wrapper::<{ libc::SYS_mprotect }> as _),
        (c"shmat", wrapper::<{ libc::SYS_shmat }> as _),
        (c"shmdt", wrapper::<{ libc::SYS_shmdt }> as _),
        (c"mremap", mremap as _),
        (c"brk", brk as _),
    ];
    // SAFETY: each makes the same system call, and reports its result in the same way.
    unsafe { redirect_all(&replacements) }.map(drop)
}

/// The kernel ignores the arguments that a call does not have, and the upper half of an `int`.
unsafe extern "C" fn wrapper<const NUMBER: c_long>(
    a: usize,
    b: usize,
    c: c_int,
    d: c_int,
    e: c_int,
    f: usize,
) -> isize {
    // SAFETY: these are the program's own arguments.
    ssize(unsafe { intercept(NUMBER, [a, b, c as usize, d as usize, e as usize, f]) })
}

unsafe extern "C" fn mremap(
    old: usize,
    old_len: usize,
    len: usize,
    flags: c_int,
    new: usize,
) -> isize {
    let new = if flags & (libc::MREMAP_FIXED | libc::MREMAP_DONTUNMAP) != 0 { new } else { 0 };
    // SAFETY: these are the program's own arguments.
    ssize(unsafe { intercept(libc::SYS_mremap, [old, old_len, len, flags as usize, new, 0]) })
}

unsafe extern "C" fn brk(wanted: usize) -> isize {
    // SAFETY: this is the program's own argument, and the program serialises its `brk` calls.
    let result =
        unsafe { intercept(libc::SYS_brk, [wanted, 0, 0, 0, 0, 0]).inspect(|&now| __curbrk = now) };
    ssize(result.and_then(|now| if now < wanted { Err(Errno::ENOMEM) } else { Ok(0) }))
}
