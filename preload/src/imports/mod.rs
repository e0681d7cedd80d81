//! Binds this library's own calls, std's included, straight to libc.
//!
//! The loader would bind each call to the first library that defines the name. That may be one of
//! this library's own hooks, or another preloaded library that is calling this one, as rsockets'
//! does. A kernel driver passes through neither, so the library rewrites its own GOT. A few calls
//! are bound to the replacements in the modules below.

#![allow(unsafe_code)]

/// Defines functions that replace this library's imports, and `replacement`, which finds one by
/// name.
///
/// Each has the contract of the libc function, which its body must not call. `| name` adds an
/// alias.
macro_rules! replacements {
    ($($name:ident $(| $alias:ident)* ($($parameter:ident: $type:ty),*) -> $result:ty $body:block)*) => {
        $(pub(super) unsafe extern "C" fn $name($($parameter: $type),*) -> $result {
            // SAFETY: the caller keeps the libc function's contract.
            unsafe { $body }
        })*

        pub(super) fn replacement(name: &str) -> Option<*const ()> {
            match name {
                $(stringify!($name) $(| stringify!($alias))* => Some($name as *const ()),)*
                _ => None,
            }
        }
    };
}

mod brokered;
mod descriptors;

use crate::elf::segments::Segments;
use crate::elf::symbols::{self, Object};
use std::ffi::CStr;
use std::sync::Once;

/// Prefixes of the functions that the whole process must share, whichever library defines them: the
/// heap, threads, the loader, the environment, `fork` and `exit`.
const SHARED: [&str; 19] = [
    "malloc",
    "calloc",
    "realloc",
    "free",
    "posix_memalign",
    "aligned_alloc",
    "pthread_",
    "sem_",
    "dl",
    "_dl",
    "__tls_",
    "getenv",
    "setenv",
    "unsetenv",
    "__cxa_",
    "__register_atfork",
    "fork",
    "exit",
    "abort",
];

/// The function to bind an import to, or `None` to keep the loader's binding.
fn target(name: &CStr) -> Option<*const ()> {
    let text = name.to_str().ok()?;
    if text != "pthread_sigmask" && SHARED.iter().any(|prefix| text.starts_with(prefix)) {
        return None;
    }
    let replacement = brokered::replacement(text).or_else(|| descriptors::replacement(text));
    replacement.or_else(|| Some(symbols::in_glibc(name)?.cast_const().cast()))
}

/// Runs at load time, or earlier if another library's constructor uses RDMA.
pub fn bind() {
    static BOUND: Once = Once::new();
    BOUND.call_once(|| {
        crate::descriptors::internal::watch_forks();
        let Some(segments) = Segments::around(bind as *const () as usize) else { return };
        let references = segments.object().into_iter().flat_map(Object::references);
        // SAFETY: each target has the type of the function whose name it has, or replaces.
        unsafe {
            segments.store(references.filter_map(|it| Some((it.slot, target(it.name)?.addr()))))
        };
    });
}

on_load!(bind());
