//! libc's wrappers of the calls that change mappings, and `syscall`.

use super::redirect::redirect;
use bnxt_re_os::pinning::{intercept, intercepts};
use bnxt_re_os::raw_syscall;
use nix::errno::Errno;
use nix::libc::{self, c_int, c_long, c_void};
use std::ffi::CStr;
use std::ptr::null_mut;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicPtr, AtomicU32};

unsafe extern "C" {
    /// Where glibc's `sbrk` takes the break to be.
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
    // One thread could protect a page that another is writing. The lock holds a process id, so that
    // a `fork` child passes one that it inherited held.
    static REDIRECTING: AtomicU32 = AtomicU32::new(0);
    let process = std::process::id();
    while REDIRECTING.swap(process, Acquire) == process {
        std::thread::sleep(std::time::Duration::from_micros(50));
    }
    // SAFETY: each makes the same system call, and reports its result in the same way.
    let done =
        replacements.into_iter().try_for_each(|(name, ours)| unsafe { redirect(name, ours) });
    REDIRECTING.store(0, Release);
    done
}

fn with_errno(result: Result<usize, Errno>) -> isize {
    result.inspect_err(|error| error.set()).map_or(-1, |value| value as isize)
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
    with_errno(unsafe { intercept(NUMBER, [a, b, c as usize, d as usize, e as usize, f]) })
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
    with_errno(unsafe { intercept(libc::SYS_mremap, [old, old_len, len, flags as usize, new, 0]) })
}

unsafe extern "C" fn brk(wanted: usize) -> isize {
    // SAFETY: this is the program's own argument, and it keeps its calls of `brk` apart.
    let result =
        unsafe { intercept(libc::SYS_brk, [wanted, 0, 0, 0, 0, 0]).inspect(|&now| __curbrk = now) };
    with_errno(result.and_then(|now| if now < wanted { Err(Errno::ENOMEM) } else { Ok(0) }))
}

type Syscall =
    unsafe extern "C-unwind" fn(c_long, usize, usize, usize, usize, usize, usize) -> isize;

/// The `syscall` that ours hides. An allocator may call ours while `dlsym` waits for it, so it is
/// looked up at load time and not at the first call.
static HIDDEN: AtomicPtr<c_void> = AtomicPtr::new(null_mut());

// SAFETY: the section holds pointers to functions, and this one needs no runtime.
#[used]
#[unsafe(link_section = ".init_array")]
static LOOK_UP: extern "C" fn() = {
    extern "C" fn look_up() {
        // SAFETY: the name is a C string.
        HIDDEN.store(unsafe { libc::dlsym(libc::RTLD_NEXT, c"syscall".as_ptr()) }, Relaxed);
    }
    look_up
};

/// # Safety
/// As for libc's, which takes six arguments after the number whatever it was given.
// A sanitizer's runtime may call it before instrumented code can run.
#[cfg_attr(not(sanitized), unsafe(no_mangle))]
#[cfg_attr(sanitized, allow(dead_code))]
// Inlined, it would take in our own calls to libc's function too.
#[inline(never)]
unsafe extern "C-unwind" fn syscall(
    number: c_long,
    a: usize,
    b: usize,
    c: usize,
    d: usize,
    e: usize,
    f: usize,
) -> isize {
    // SAFETY: these are the program's own arguments, and `syscall` has that type.
    crate::kernel::spare_private(number, [a, b, c], |a, b| unsafe {
        match std::mem::transmute::<*mut c_void, Option<Syscall>>(HIDDEN.load(Relaxed)) {
            _ if intercepts(number) => with_errno(intercept(number, [a, b, c, d, e, f])),
            Some(hidden) => hidden(number, a, b, c, d, e, f),
            None => with_errno(raw_syscall(number, [a, b, c, d, e, f])),
        }
    })
}
