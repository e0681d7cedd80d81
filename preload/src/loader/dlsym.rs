//! The dynamic loader: finding the real libibverbs, and serving programs that `dlopen` it.
//!
//! A lookup on libibverbs' handle would bypass this library, so `dlsym` and `dlvsym` are wrapped.
//! glibc identifies the caller by its return address, so every other lookup is forwarded by a jump.

use crate::device::settings::settings;
use crate::elf::real_function::RealFunction;
use crate::elf::symbols::{self, Object};
use nix::libc::{self, RTLD_DEFAULT, RTLD_LAZY, RTLD_NEXT, RTLD_NOLOAD};
use std::ffi::{CStr, c_char, c_int, c_void};

type Address = *mut c_void;
type Dlsym = unsafe extern "C" fn(Address, *const c_char) -> Address;
type Dlvsym = unsafe extern "C" fn(Address, *const c_char, *const c_char) -> Address;

/// Finds a function of the real libibverbs. `None` if the installed release is too old to have it.
pub fn libibverbs(name: &CStr) -> Option<Address> {
    in_libibverbs(name, RTLD_LAZY)
}

/// `RTLD_NEXT` would miss a library that a plug-in has brought in for itself.
fn in_libibverbs(name: &CStr, flags: c_int) -> Option<Address> {
    // SAFETY: the names are C strings, and the library is never closed.
    unsafe {
        let library = libc::dlopen(c"libibverbs.so.1".as_ptr(), flags).as_mut()?;
        Some(real_dlsym()(library, name.as_ptr())).filter(|found| !found.is_null())
    }
}

fn real_dlsym() -> Dlsym {
    static DLSYM: RealFunction = RealFunction::named("dlsym\0");
    // SAFETY: that is its signature.
    unsafe { DLSYM.expect(symbols::in_glibc) }
}

fn real_dlvsym() -> Dlvsym {
    static DLVSYM: RealFunction = RealFunction::named("dlvsym\0");
    // SAFETY: that is its signature.
    unsafe { DLVSYM.expect(symbols::in_glibc) }
}

/// This library's export of this name, if the name is a verb's.
///
/// # Safety
/// `name` must be a C string.
unsafe fn our_verb(name: *const c_char) -> Option<Address> {
    // SAFETY: the caller's promise.
    let name = unsafe { CStr::from_ptr(name) };
    let is_verb = [&b"ibv_"[..], b"_ibv_"].iter().any(|start| name.to_bytes().starts_with(start));
    is_verb.then(|| symbols::ours(name))?
}

/// Whether the stock provider is in use, and the loaded libibverbs lacks this function.
///
/// # Safety
/// `name` must be a C string.
unsafe fn is_absent(name: *const c_char) -> bool {
    // SAFETY: the caller's promise.
    let name = unsafe { CStr::from_ptr(name) };
    settings().stock && in_libibverbs(name, RTLD_LAZY | RTLD_NOLOAD).is_none()
}

/// Replaces a lookup's result with this library's export, if the result was in libibverbs. An
/// export that [`is_absent`] is skipped, as if this library did not define it.
///
/// # Safety
/// `name` must be a C string.
unsafe fn substitute(found: Address, name: *const c_char) -> Address {
    // SAFETY: the caller's promise.
    unsafe {
        if our_verb(name) == Some(found) && is_absent(name) {
            // A tail call would search after the caller instead.
            return std::hint::black_box(real_dlsym()(RTLD_NEXT, name));
        }
        let is_libibverbs = Object::holding(found).is_some_and(Object::is_libibverbs);
        our_verb(name).filter(|_| is_libibverbs).unwrap_or(found)
    }
}

unsafe extern "C" fn dlsym_verb(handle: Address, name: *const c_char) -> Address {
    // SAFETY: these are the program's own arguments.
    unsafe { substitute(real_dlsym()(handle, name), name) }
}

unsafe extern "C" fn dlvsym_verb(
    handle: Address,
    name: *const c_char,
    version: *const c_char,
) -> Address {
    // SAFETY: these are the program's own arguments.
    unsafe {
        let found = real_dlvsym()(handle, name, version);
        // The library may be in the caller's own scope, which cannot be searched from here.
        if found.is_null() && handle == RTLD_DEFAULT {
            return dlsym_verb(handle, name);
        }
        substitute(found, name)
    }
}

unsafe extern "C" fn route_dlsym(handle: Address, name: *const c_char) -> Dlsym {
    // SAFETY: these are the program's own arguments.
    let is_ours = unsafe { our_verb(name).is_some() && (handle != RTLD_NEXT || is_absent(name)) };
    if is_ours { dlsym_verb } else { real_dlsym() }
}

unsafe extern "C" fn route_dlvsym(
    handle: Address,
    name: *const c_char,
    version: *const c_char,
) -> Dlvsym {
    // SAFETY: these are the program's own arguments.
    let is_ours = handle != RTLD_NEXT
        && unsafe {
            // `IBVERBS_1.0` had different structs, and only the completion channel calls still have
            // that version.
            let is_current = CStr::from_ptr(version) != c"IBVERBS_1.0"
                || CStr::from_ptr(name).to_bytes().ends_with(b"_comp_channel");
            is_current && our_verb(name).is_some()
        };
    if is_ours { dlvsym_verb } else { real_dlvsym() }
}

/// Exports a function of up to three arguments that jumps to wherever `$route` says.
macro_rules! routed {
    ($name:ident, $route:ident) => {
        // SAFETY: the code keeps the arguments and the return address, and aligns the stack.
        #[unsafe(naked)]
        // A sanitizer calls these before instrumented code can run.
        #[cfg_attr(not(sanitized), unsafe(no_mangle))]
        #[cfg_attr(sanitized, allow(dead_code))]
        unsafe extern "C" fn $name() {
            #[cfg(target_arch = "x86_64")]
            std::arch::naked_asm!(
                "push rdi", "push rsi", "push rdx",
                "call {}",
                "pop rdx", "pop rsi", "pop rdi",
                "jmp rax",
                sym $route
            );
            #[cfg(target_arch = "aarch64")]
            std::arch::naked_asm!(
                "stp x0, x1, [sp, #-32]!", "stp x2, x30, [sp, #16]",
                "bl {}",
                "mov x16, x0",
                "ldp x2, x30, [sp, #16]", "ldp x0, x1, [sp], #32",
                "br x16",
                sym $route
            );
        }
    };
}

routed!(dlsym, route_dlsym);
routed!(dlvsym, route_dlvsym);
