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

        /// Looks them up at load time, since a first call may come from a signal handler.
        // SAFETY: the section holds pointers to functions, and this one needs no runtime.
        #[used]
        #[unsafe(link_section = ".init_array")]
        static LOOK_UP: extern "C" fn() = {
            extern "C" fn look_up() {
                $($($name::HIDDEN.address();)+)*
            }
            look_up
        };
    };
    (@one $real:ident $name:ident ($($parameter:ident: $type:ty),*) $result:ty $body:block) => {
        mod $name {
            use crate::kernel::hooks::real::Hidden;
            pub static HIDDEN: Hidden = Hidden::new(concat!(stringify!($name), "\0"));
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
            let Some(address) = $name::HIDDEN.address() else {
                return super::fail(nix::errno::Errno::ENOSYS);
            };
            // SAFETY: the function of this name has this type, and the caller keeps its contract.
            unsafe {
                let $real = std::mem::transmute::<*mut std::ffi::c_void, Function>(address.as_ptr());
                $body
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
mod handlers;
mod masks;
mod paths;
mod real;
mod sockets;
mod users;

pub use closing::spare_private;

use nix::errno::Errno;

/// What a C function returns when it has set `errno`.
trait Failure {
    const FAILURE: Self;
}

impl Failure for i32 {
    const FAILURE: Self = -1;
}

impl Failure for () {
    const FAILURE: Self = ();
}

impl Failure for i64 {
    const FAILURE: Self = -1;
}

impl Failure for isize {
    const FAILURE: Self = -1;
}

impl<T> Failure for *mut T {
    const FAILURE: Self = std::ptr::null_mut();
}

fn fail<T: Failure>(error: Errno) -> T {
    error.set();
    T::FAILURE
}

/// Runs our own code, and keeps `errno`. A panic aborts; a cancellation passes through.
#[cold]
#[inline(never)]
fn contained<R>(act: impl FnOnce() -> R) -> R {
    struct AbortOnPanic;
    impl Drop for AbortOnPanic {
        fn drop(&mut self) {
            if std::thread::panicking() {
                std::process::abort();
            }
        }
    }
    let (guard, errno) = (AbortOnPanic, Errno::last_raw());
    let result = act();
    std::mem::forget(guard);
    Errno::set_raw(errno);
    result
}
