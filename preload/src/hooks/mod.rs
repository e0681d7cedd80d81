//! The libc functions that this library interposes on.
//!
//! The library's own calls, through `libc::`, nix or std, [bypass the hooks](crate::imports). A
//! hook that needs another hook's behaviour calls it by its Rust name.
//!
//! The hooks are `C-unwind` because `pthread_cancel` unwinds a thread that is blocked in one. A
//! variadic function is declared with its one optional argument, which the ABIs of 64-bit Linux
//! pass in the same register either way.

#![allow(unsafe_code)]

/// Exports C functions. In each body, the name before the `;` is the real function.
///
/// A body may use its arguments in any way that the function's man page allows libc to.
macro_rules! hooks {
    ($real:ident; $([$($name:ident)+] $parameters:tt -> $result:ty $body:block)*) => {
        $($(hooks!(@one $real $name $parameters $result $body);)+)*

        // A first call may come from a signal handler, where a lookup is not safe.
        on_load!([$($($name::REAL.address(crate::elf::real_function::rtld_next),)+)*]);
    };
    (@one $real:ident $name:ident ($($parameter:ident: $type:ty),*) $result:ty $body:block) => {
        mod $name {
            use crate::elf::real_function::RealFunction;
            pub static REAL: RealFunction = RealFunction::named(concat!(stringify!($name), "\0"));
        }

        const _: () = {
            // If this were inlined, the library's own calls to the libc function would reach the
            // hook.
            #[inline(never)]
            #[unsafe(export_name = stringify!($name))]
            unsafe extern "C-unwind" fn exported($($parameter: $type),*) -> $result {
                // SAFETY: the caller keeps the function's contract.
                unsafe { $name($($parameter),*) }
            }
        };

        #[inline]
        pub(super) unsafe extern "C-unwind" fn $name($($parameter: $type),*) -> $result {
            type Function = unsafe extern "C-unwind" fn($($type),*) -> $result;
            // SAFETY: the function of this name has this type, and the caller keeps its contract.
            unsafe {
                match $name::REAL.get::<Function>(crate::elf::real_function::rtld_next) {
                    Some($real) => $body,
                    None => crate::runtime::errno::fail(nix::errno::Errno::ENOSYS),
                }
            }
        }
    };
}

mod closing;
mod descriptors;
mod directories;
mod event_loops;
mod exec;
mod fts;
mod ftw;
mod glob;
mod paths;
mod signal_handlers;
mod signal_masks;
mod sockets;
#[cfg(target_arch = "x86_64")]
mod syscall;
mod users;
