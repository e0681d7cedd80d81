//! Overwrites the start of one of libc's functions with a jump.

use super::symbols;
use bnxt_re_os::{raw_syscall, valgrind};
use nix::libc::{self, PROT_EXEC, PROT_READ, PROT_WRITE};
use std::ffi::CStr;
use std::io;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::{Acquire, Release};

const PAGE: usize = 4096;
const ENDBR64: [u8; 4] = [0xf3, 0x0f, 0x1e, 0xfa];
const JMP_REL32: u8 = 0xe9;
const JUMP_BYTES: usize = 5;

/// The first bytes of a function that this library, another one or a debugger has patched: a jump,
/// the load of an address into `rax` or `r11`, or a breakpoint.
const TAKEN: [&[u8]; 6] =
    [&[JMP_REL32], &[0xeb], &[0xff, 0x25], &[0x48, 0xb8], &[0x49, 0xbb], &[0xcc]];

/// Redirects every call of each libc function to its replacement, unless the function is already
/// patched. Says whether none was.
///
/// # Safety
/// Each replacement must do all that its function does.
pub unsafe fn redirect_all(replacements: &[(&CStr, *const ())]) -> io::Result<bool> {
    // Without a lock, one thread could write-protect a page that another is patching. The lock
    // holds a process id, so a `fork` child can take a lock that it inherited held.
    static REDIRECTING: AtomicU32 = AtomicU32::new(0);
    let process = std::process::id();
    while REDIRECTING.swap(process, Acquire) == process {
        std::thread::sleep(std::time::Duration::from_micros(50));
    }
    // SAFETY: the caller's promise.
    let each = |all, &(name, ours)| Ok(all & unsafe { redirect(name, ours) }?);
    let done = replacements.iter().try_fold(true, each);
    REDIRECTING.store(0, Release);
    done
}

/// # Safety
/// As for [`redirect_all`].
unsafe fn redirect(name: &CStr, replacement: *const ()) -> io::Result<bool> {
    let function = symbols::in_glibc(name).ok_or_else(|| io::Error::other("libc is not glibc"))?;
    // SAFETY: libc is never unloaded, and each patched function is longer than the bytes read.
    let (entry, mut code) = unsafe {
        let mut entry = function as usize;
        if (entry as *const [u8; 4]).read() == ENDBR64 {
            entry += ENDBR64.len();
        }
        (entry, (entry as *const [u8; 8]).read())
    };
    if TAKEN.iter().any(|start| code.starts_with(start)) {
        return Ok(false);
    }
    let distance = i32::try_from(replacement.addr().wrapping_sub(entry + JUMP_BYTES) as isize)
        .map_err(|_| io::Error::other("libc lies over 2 GiB from the preloaded library"))?;
    code[0] = JMP_REL32;
    code[1..JUMP_BYTES].copy_from_slice(&distance.to_le_bytes());

    let first = entry / PAGE * PAGE;
    // SAFETY: the code stays executable throughout. One store changes it, so another thread runs
    // the old instruction or the new, and one that waits in the system call returns past the jump.
    unsafe {
        let protect = |rights: i32| {
            raw_syscall(libc::SYS_mprotect, [first, entry + code.len() - first, rights as usize])
        };
        protect(PROT_READ | PROT_WRITE | PROT_EXEC)?;
        std::arch::asm!("xchg [{}], {}", in(reg) entry, inout(reg) u64::from_le_bytes(code) => _);
        protect(PROT_READ | PROT_EXEC)?;
    }
    valgrind::discard_translations(entry, JUMP_BYTES);
    Ok(true)
}
