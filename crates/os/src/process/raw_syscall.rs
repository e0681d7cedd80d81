//! System calls that bypass libc, and so any hook on it.

use super::cancellation::uncancelled;
use nix::errno::Errno;
use nix::libc::{self, c_long};
use std::ffi::CStr;

/// Makes a system call. It leaves `errno` alone, and is no cancellation point.
///
/// # Safety
/// The arguments must meet the requirements of that system call, and its effect must not invalidate
/// memory or descriptors that other code owns.
pub unsafe fn raw_syscall<const N: usize>(
    number: c_long,
    arguments: [usize; N],
) -> Result<usize, Errno> {
    let [a, b, c, d, e, f] = std::array::from_fn(|at| arguments.get(at).copied().unwrap_or(0));
    #[cfg(all(target_arch = "x86_64", not(miri)))]
    {
        let result: isize;
        // SAFETY: the caller's promise. The kernel changes only the registers that are named.
        unsafe {
            std::arch::asm!("syscall", inout("rax") number as isize => result,
                in("rdi") a, in("rsi") b, in("rdx") c, in("r10") d, in("r8") e, in("r9") f,
                out("rcx") _, out("r11") _, options(nostack));
        }
        match result {
            -4095..0 => Err(Errno::from_raw(-result as i32)),
            _ => Ok(result as usize),
        }
    }
    // The preload does not hook `syscall` on these targets.
    #[cfg(not(all(target_arch = "x86_64", not(miri))))]
    {
        let errno = Errno::last_raw();
        // SAFETY: the caller's promise.
        let result = Errno::result(unsafe { libc::syscall(number, a, b, c, d, e, f) });
        Errno::set_raw(errno);
        result.map(|value| value as usize)
    }
}

/// Calls libc without changing `errno` and without a cancellation point.
fn preserving_errno(call: impl FnOnce() -> libc::c_int) -> Result<libc::c_int, Errno> {
    let errno = Errno::last_raw();
    let result = uncancelled(|| Errno::result(call()));
    Errno::set_raw(errno);
    result
}

/// A file for use with [`raw_syscall`]. libc opens and closes it, so that the preload can hide the
/// descriptor from the program.
pub struct RawFile(usize);

impl RawFile {
    pub fn open(path: &CStr, flags: libc::c_int) -> Result<Self, Errno> {
        // SAFETY: the path is a C string.
        preserving_errno(|| unsafe {
            libc::openat(libc::AT_FDCWD, path.as_ptr(), flags | libc::O_CLOEXEC)
        })
        .map(|descriptor| Self(descriptor as usize))
    }

    pub fn descriptor(&self) -> usize {
        self.0
    }

    pub fn read(&self, into: &mut [u8]) -> Result<usize, Errno> {
        // SAFETY: the slice has that many bytes.
        unsafe { raw_syscall(libc::SYS_read, [self.0, into.as_mut_ptr() as usize, into.len()]) }
    }
}

impl Drop for RawFile {
    fn drop(&mut self) {
        // SAFETY: the descriptor is ours.
        let _ = preserving_errno(|| unsafe { libc::close(self.0 as libc::c_int) });
    }
}
