//! Finding the function that a hook hides: libc's, or that of the next preloaded library.

use nix::libc::{RTLD_NEXT, dlerror, dlsym, dlvsym};
use std::ffi::{CStr, c_void};
use std::ptr::{NonNull, null_mut};
use std::sync::atomic::{AtomicPtr, Ordering::Relaxed};

/// Since glibc 2.33, `__xstat` and its kin are found only by version.
const OLD_VERSIONS: [&CStr; 3] = [c"GLIBC_2.2.5", c"GLIBC_2.4", c"GLIBC_2.17"];

pub struct Hidden {
    name: &'static CStr,
    address: AtomicPtr<c_void>,
}

impl Hidden {
    pub const fn new(name_with_nul: &'static str) -> Self {
        let Ok(name) = CStr::from_bytes_with_nul(name_with_nul.as_bytes()) else { panic!() };
        Self { name, address: AtomicPtr::new(null_mut()) }
    }

    #[inline]
    pub fn address(&self) -> Option<NonNull<c_void>> {
        NonNull::new(self.address.load(Relaxed)).or_else(|| self.look_up())
    }

    #[cold]
    fn look_up(&self) -> Option<NonNull<c_void>> {
        let find = |version: Option<&CStr>| {
            // SAFETY: both are C strings. `dlerror` keeps a failure of ours from the program.
            unsafe {
                let found = NonNull::new(match version {
                    Some(version) => dlvsym(RTLD_NEXT, self.name.as_ptr(), version.as_ptr()),
                    None => dlsym(RTLD_NEXT, self.name.as_ptr()),
                });
                if found.is_none() {
                    dlerror();
                }
                found
            }
        };
        // Before glibc 2.36, `dlsym` gives the oldest version, which for these does less.
        let preferred = match self.name.to_bytes() {
            b"realpath" => Some(Some(c"GLIBC_2.3")),
            b"nftw" | b"nftw64" => Some(Some(c"GLIBC_2.3.3")),
            b"glob" | b"glob64" => Some(Some(c"GLIBC_2.27")),
            _ => None,
        };
        let mut versions = preferred.into_iter().chain([None]).chain(OLD_VERSIONS.map(Some));
        versions.find_map(find).inspect(|found| self.address.store(found.as_ptr(), Relaxed))
    }
}
