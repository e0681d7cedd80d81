//! The libc functions that we stand in front of.
//!
//! Our own calls, by `libc::`, nix or std, [pass them by](crate::imports). A hook that wants
//! another's behaviour calls it by its Rust name.
//!
//! They are `C-unwind` because `pthread_cancel` unwinds a thread that is blocked in one. A
//! variadic function is declared with its one optional argument, which the ABIs of 64-bit Linux
//! pass in the same register either way.

#![allow(unsafe_code)]

/// Defines C functions. In each body, the name before the `;` is the function that it hides.
///
/// A body may do what its function's manual lets libc do with the arguments.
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
            // Inlined, it would take in our own calls to libc's function too.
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
mod folders;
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
