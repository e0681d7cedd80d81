//! Shows the library's [pinning] each call that could take pages from a region.
//!
//! Exporting `munmap` and its kin would not do. glibc's `free` and `realloc` call them by internal
//! names, even to trim a block that was freed long before, and UCX and libfabric overwrite them in
//! libc and then use `syscall`. So we redirect them in libc too, and stand in front of `syscall`.
//! Either way ours is the last hook before the kernel, and every other sees the program's call.
#![allow(unsafe_code)]

mod heap;
mod redirect;
mod system_calls;

use bnxt_re_os::pinning;

/// Called before each device opens. Until then, a process runs libc's own code.
pub fn enable(is_checked: bool) {
    let enabled = pinning::enable(is_checked).map_err(std::io::Error::from);
    if is_checked {
        heap::watch();
    }
    // Without it a request on memory that has gone fails, which is all that a correct program needs.
    if let (Err(error), true) = (enabled.and_then(|()| system_calls::redirect_libc()), is_checked) {
        eprintln!("bnxt-re: regions will not keep pages that are unmapped: {error}");
    }
}
