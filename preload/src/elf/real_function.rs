//! The function that an export interposes on: libc's, libibverbs' or another preloaded library's.

use nix::libc::{RTLD_NEXT, dlerror, dlsym, dlvsym};
use std::ffi::{CStr, c_void};
use std::sync::atomic::AtomicPtr;
use std::sync::atomic::Ordering::{Acquire, Release};

/// A way to find a function by name.
pub type Search = fn(&CStr) -> Option<*mut c_void>;

/// A function's name, and its address once that has been found.
pub struct RealFunction {
    name: &'static CStr,
    /// Racing threads store the same address. A lock could be left held by a `fork`.
    address: AtomicPtr<c_void>,
}

impl RealFunction {
    pub const fn named(name_with_nul: &'static str) -> Self {
        let Ok(name) = CStr::from_bytes_with_nul(name_with_nul.as_bytes()) else { panic!() };
        Self { name, address: AtomicPtr::new(std::ptr::null_mut()) }
    }

    /// The function's address. `search` runs only until it has succeeded once.
    #[inline]
    pub fn address(&self, search: Search) -> Option<*mut c_void> {
        Some(self.address.load(Acquire)).filter(|it| !it.is_null()).or_else(|| self.look_up(search))
    }

    #[cold]
    fn look_up(&self, search: Search) -> Option<*mut c_void> {
        search(self.name).inspect(|&found| self.address.store(found, Release))
    }

    /// As [`Self::address`], as a function pointer.
    ///
    /// # Safety
    /// `F` must be the function's type.
    #[inline]
    pub unsafe fn get<F>(&self, search: Search) -> Option<F> {
        // SAFETY: the caller's promise.
        self.address(search).map(|address| unsafe { std::mem::transmute_copy(&address) })
    }

    /// As [`Self::get`], for a function that every libc has. Aborts if the function is missing.
    ///
    /// # Safety
    /// `F` must be the function's type.
    pub unsafe fn expect<F>(&self, search: Search) -> F {
        // SAFETY: the caller's promise.
        unsafe { self.get(search) }.unwrap_or_else(|| {
            eprintln!("bnxt-re: cannot find the real {}", self.name.to_string_lossy());
            std::process::abort()
        })
    }
}

/// Searches with `RTLD_NEXT`, for the symbol version that a program would have been linked to.
pub fn rtld_next(name: &CStr) -> Option<*mut c_void> {
    /// Since glibc 2.33, the `__xstat` family can be found only with `dlvsym`.
    const OLD_VERSIONS: [&CStr; 3] = [c"GLIBC_2.2.5", c"GLIBC_2.4", c"GLIBC_2.17"];
    // SAFETY: both are C strings. `dlerror` clears a failure, so the program does not see it.
    let find = |version: Option<&CStr>| unsafe {
        let found = match version {
            Some(version) => dlvsym(RTLD_NEXT, name.as_ptr(), version.as_ptr()),
            None => dlsym(RTLD_NEXT, name.as_ptr()),
        };
        if found.is_null() {
            dlerror();
        }
        (!found.is_null()).then_some(found)
    };
    // Before glibc 2.36, `dlsym` returns the oldest version, which for these functions does less.
    let preferred = match name.to_bytes() {
        b"realpath" => Some(c"GLIBC_2.3"),
        b"nftw" | b"nftw64" => Some(c"GLIBC_2.3.3"),
        b"glob" | b"glob64" => Some(c"GLIBC_2.27"),
        _ => None,
    };
    preferred.map(Some).into_iter().chain([None]).chain(OLD_VERSIONS.map(Some)).find_map(find)
}
