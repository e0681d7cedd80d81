//! The dynamic loader: finding the real libibverbs, and serving programs that `dlopen` it.
//!
//! A lookup on that library's handle would pass us by, so `dlsym` and `dlvsym` are wrapped. glibc
//! tells who is asking by the return address, so every other lookup is passed on by a jump.

use super::symbols;
use nix::libc::{self, RTLD_DEFAULT, RTLD_LAZY, RTLD_NEXT};
use std::ffi::{CStr, c_char, c_void};
use std::mem::{MaybeUninit, transmute};
use std::ptr::null_mut;
use std::sync::atomic::AtomicPtr;
use std::sync::atomic::Ordering::{Acquire, Release};

type Address = *mut c_void;
type Dlsym = unsafe extern "C" fn(Address, *const c_char) -> Address;
type Dlvsym = unsafe extern "C" fn(Address, *const c_char, *const c_char) -> Address;

/// A function that somebody else defines.
pub struct Real {
    name: &'static CStr,
    /// A race only finds the same address twice, and there is no lock for a `fork` to strand.
    address: AtomicPtr<c_void>,
}

static DLSYM: Real = Real::named("dlsym\0");
static DLVSYM: Real = Real::named("dlvsym\0");

impl Real {
    pub const fn named(name: &'static str) -> Self {
        let Ok(name) = CStr::from_bytes_with_nul(name.as_bytes()) else { panic!("it needs a nul") };
        Self { name, address: AtomicPtr::new(null_mut()) }
    }

    fn find(&self, search: fn(&CStr) -> Option<Address>) -> Address {
        if self.address.load(Acquire).is_null() {
            let Some(found) = search(self.name) else {
                eprintln!("bnxt-re: cannot find the real {}", self.name.to_string_lossy());
                std::process::abort();
            };
            self.address.store(found, Release);
        }
        self.address.load(Acquire)
    }

    /// `RTLD_NEXT` would miss a library that a plug-in has brought in for itself.
    pub fn in_libibverbs(&self) -> Address {
        // SAFETY: the names are C strings, and the library is never closed.
        self.find(|name| unsafe {
            let library = libc::dlopen(c"libibverbs.so.1".as_ptr(), RTLD_LAZY).as_mut()?;
            Some(real_dlsym()(library, name.as_ptr())).filter(|found| !found.is_null())
        })
    }
}

fn real_dlsym() -> Dlsym {
    // SAFETY: that is its signature.
    unsafe { transmute::<Address, Dlsym>(DLSYM.find(symbols::glibcs)) }
}

fn real_dlvsym() -> Dlvsym {
    // SAFETY: that is its signature.
    unsafe { transmute::<Address, Dlvsym>(DLVSYM.find(symbols::glibcs)) }
}

/// Our function of this name, if it is a verb.
///
/// # Safety
/// `name` must be a C string.
unsafe fn our_verb(name: *const c_char) -> Option<Address> {
    // SAFETY: the caller's promise.
    let name = unsafe { CStr::from_ptr(name) };
    let is_verb = [&b"ibv_"[..], b"_ibv_"].iter().any(|start| name.to_bytes().starts_with(start));
    is_verb.then(|| symbols::ours(name))?
}

/// What a lookup found, or our own function if that was libibverbs's.
///
/// # Safety
/// `name` must be a C string.
unsafe fn substitute(found: Address, name: *const c_char) -> Address {
    let mut info = MaybeUninit::<libc::Dl_info>::uninit();
    // SAFETY: the caller's promise, and `dladdr` fills `info` unless it gives zero.
    unsafe {
        if libc::dladdr(found, info.as_mut_ptr()) == 0 {
            return found;
        }
        let path = CStr::from_ptr(info.assume_init().dli_fname).to_bytes();
        let file = path.rsplit(|&byte| byte == b'/').next().unwrap_or(path);
        our_verb(name).filter(|_| file.starts_with(b"libibverbs")).unwrap_or(found)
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
            return real_dlsym()(handle, name);
        }
        substitute(found, name)
    }
}

unsafe extern "C" fn route_dlsym(handle: Address, name: *const c_char) -> Dlsym {
    // SAFETY: these are the program's own arguments.
    let is_ours = handle != RTLD_NEXT && unsafe { our_verb(name) }.is_some();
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
            // The first version had other structs. Only the calls on channels have kept it.
            let is_current = CStr::from_ptr(version) != c"IBVERBS_1.0"
                || CStr::from_ptr(name).to_bytes().ends_with(b"_comp_channel");
            is_current && our_verb(name).is_some()
        };
    if is_ours { dlvsym_verb } else { real_dlvsym() }
}

/// Exports a function of up to three arguments that jumps to wherever `$route` says.
macro_rules! routed {
    ($name:ident, $route:ident) => {
        // SAFETY: it keeps the arguments and the return address, and aligns the stack for the call.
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
