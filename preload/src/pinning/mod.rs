//! Reports to [pinning] each call that could unmap a memory region's pages.
//!
//! Exporting `munmap` and the like is not enough. glibc's `free` and `realloc` call them by
//! internal names, even to trim a block that was freed long before. UCX and libfabric patch them in
//! libc and then use `syscall`. So this library patches them in libc too, and hooks `syscall`.
//! Either way its hook is the last before the kernel, and every other hook sees the program's call.
#![allow(unsafe_code)]

mod heap;
mod system_calls;

use bnxt_re_os::pinning;

/// Called before each device opens. Until then, a process runs libc's own code.
pub fn enable(is_checked: bool) {
    let enabled = pinning::enable(is_checked).map_err(std::io::Error::from);
    if is_checked {
        heap::watch();
    }
    // Without pinning, a request on unmapped memory fails. No correct program depends on more, so
    // only `--check` warns.
    if let (Err(error), true) = (enabled.and_then(|()| system_calls::redirect_libc()), is_checked) {
        eprintln!("bnxt-re: regions will not keep pages that are unmapped: {error}");
    }
}
