//! Run-time look-up of symbols that only some processes have.

use nix::libc::{self, c_void};
use std::ffi::CStr;
use std::ptr::NonNull;

/// The address of a symbol, if the process has it.
pub(super) fn optional_symbol(name: &CStr) -> Option<NonNull<c_void>> {
    // SAFETY: the name is a C string. `dlerror` clears our failure, so that the program does not see it.
    unsafe {
        let found = NonNull::new(libc::dlsym(libc::RTLD_DEFAULT, name.as_ptr()));
        if found.is_none() {
            libc::dlerror();
        }
        found
    }
}
