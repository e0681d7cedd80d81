//! The hook on `syscall(2)`.
//!
//! UCX and libfabric unmap memory through `syscall`, and programs written for a glibc older than
//! 2.34 use it for `close_range`.

use super::closing::{close_many, close_one, replace};
use crate::elf::real_function::{RealFunction, rtld_next};
use crate::runtime::errno::ssize;
use bnxt_re_os::pinning::{intercept, intercepts};
use bnxt_re_os::raw_syscall;
use nix::libc::{self, c_int, c_long, c_uint};

type Syscall =
    unsafe extern "C-unwind" fn(c_long, usize, usize, usize, usize, usize, usize) -> isize;

static REAL: RealFunction = RealFunction::named("syscall\0");

// An allocator may call `syscall` while `dlsym` waits for that allocator, so the lookup happens
// only at load time.
on_load!(REAL.address(rtld_next));

/// # Safety
/// As for libc's `syscall`, which always reads six arguments after the number.
// A sanitizer's runtime may call it before instrumented code can run.
#[cfg_attr(not(sanitized), unsafe(no_mangle))]
#[cfg_attr(sanitized, allow(dead_code))]
// If this were inlined, the library's own calls to `syscall` would reach the hook.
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
    let call = |a, b| unsafe {
        match REAL.get::<Syscall>(|_| None) {
            _ if intercepts(number) => ssize(intercept(number, [a, b, c, d, e, f])),
            Some(real) => real(number, a, b, c, d, e, f),
            None => ssize(raw_syscall(number, [a, b, c, d, e, f])),
        }
    };
    let close_range = |first, last| call(first as usize, last as usize) as c_int;
    match number {
        libc::SYS_close => close_one(a as c_int, || call(a, b) as c_int) as isize,
        libc::SYS_close_range => close_many(a as u32, b as u32, c as c_uint, close_range) as isize,
        libc::SYS_dup2 | libc::SYS_dup3 => {
            replace(a as c_int, b as c_int, || call(a, b) as c_int) as isize
        }
        libc::SYS_exit_group | libc::SYS_execve | libc::SYS_execveat => {
            crate::device::delayed_acks::send_all();
            call(a, b)
        }
        _ => call(a, b),
    }
}
