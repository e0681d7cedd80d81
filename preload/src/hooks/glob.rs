//! The hook on `glob`, whose internal calls to read directories would bypass the other hooks.

use super::directories;
use super::paths::{self, Path};
use crate::elf::symbols::Object;
use nix::libc::{self, RTLD_NEXT, c_int, c_void};

const GLOB_ALTDIRFUNC: c_int = 1 << 9;
#[cfg(target_arch = "x86_64")]
const FIRST_VERSION: &std::ffi::CStr = c"GLIBC_2.2.5";
#[cfg(not(target_arch = "x86_64"))]
const FIRST_VERSION: &std::ffi::CStr = c"GLIBC_2.17";

type Glob = unsafe extern "C-unwind" fn(Path, c_int, usize, *mut Matches) -> c_int;

/// `glob_t`.
#[repr(C)]
pub(super) struct Matches {
    paths: [usize; 3],
    flags: c_int,
    /// `closedir`, `readdir`, `opendir`, `lstat` and `stat`.
    functions: [*const (); 5],
}

/// Whether a caller that passes `GLOB_ALTDIRFUNC` was linked to the `glob` of glibc 2.27, the first
/// to call `gl_lstat`. An older caller may leave that pointer unset.
///
/// # Safety
/// `matches` has the three functions on directories filled in.
unsafe fn sets_lstat(matches: *const Matches) -> bool {
    // SAFETY: the caller's promise.
    let objects =
        (0..3).filter_map(|at| Object::holding(unsafe { (*matches).functions[at] }.cast()));
    objects.filter(|it| !it.is_ours() && !it.is_libc()).any(|caller| caller.mentions(c"GLIBC_2.27"))
}

hooks! { real;
    [glob glob64](pattern: Path, flags: c_int, on_error: usize, matches: *mut Matches) -> c_int {
        if matches.is_null() {
            return real(pattern, flags, on_error, matches);
        }
        // The caller's own directory functions go through the hooks.
        if flags & GLOB_ALTDIRFUNC != 0 {
            let first = || libc::dlvsym(RTLD_NEXT, c"glob".as_ptr(), FIRST_VERSION.as_ptr());
            let older = (!sets_lstat(matches)).then(first).filter(|found| !found.is_null());
            let glob = older.map_or(real, |older| std::mem::transmute::<*mut c_void, Glob>(older));
            return glob(pattern, flags, on_error, matches);
        }
        (*matches).functions = [
            directories::closedir as _,
            directories::readdir64 as _,
            directories::opendir as _,
            paths::lstat64 as _,
            paths::stat64 as _,
        ];
        let result = real(pattern, flags | GLOB_ALTDIRFUNC, on_error, matches);
        if result == 0 {
            (*matches).flags &= !GLOB_ALTDIRFUNC;
        }
        result
    }
}
