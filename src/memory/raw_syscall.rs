//! System calls that pass through neither libc nor any hook on it.

use nix::errno::Errno;
use nix::libc::{self, c_long};
use std::ffi::CStr;

/// Makes a system call. It leaves `errno` alone, and is no cancellation point.
///
/// # Safety
/// As the manual of that call says.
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
    // Nothing of ours stands in front of `syscall` here.
    #[cfg(not(all(target_arch = "x86_64", not(miri))))]
    {
        let errno = Errno::last_raw();
        // SAFETY: the caller's promise.
        let result = Errno::result(unsafe { libc::syscall(number, a, b, c, d, e, f) });
        Errno::set_raw(errno);
        result.map(|value| value as usize)
    }
}

/// A file that is opened and closed by such calls.
pub(super) struct RawFile(pub usize);

impl RawFile {
    pub fn open(path: &CStr, flags: libc::c_int) -> Result<Self, Errno> {
        let (path, flags) = (path.as_ptr() as usize, (flags | libc::O_CLOEXEC) as usize);
        // SAFETY: the path is a C string.
        unsafe { raw_syscall(libc::SYS_openat, [libc::AT_FDCWD as usize, path, flags]) }.map(Self)
    }

    pub fn read(&self, into: &mut [u8]) -> Result<usize, Errno> {
        // SAFETY: the slice has that many bytes.
        unsafe { raw_syscall(libc::SYS_read, [self.0, into.as_mut_ptr() as usize, into.len()]) }
    }
}

impl Drop for RawFile {
    fn drop(&mut self) {
        // SAFETY: the descriptor is ours.
        let _ = unsafe { raw_syscall(libc::SYS_close, [self.0]) };
    }
}
