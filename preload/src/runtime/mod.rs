//! What Rust code needs in order to run inside an arbitrary C program.

/// Has the loader evaluate an expression when it loads this library, before the program's `main`.
macro_rules! on_load {
    ($action:expr) => {
        const _: () = {
            extern "C" fn constructor() {
                let _ = $action;
            }
            // SAFETY: the section holds pointers to functions, and this one needs no runtime.
            #[used]
            #[unsafe(link_section = ".init_array")]
            static CONSTRUCTOR: extern "C" fn() = constructor;
        };
    };
}

mod allocator;
pub mod errno;
pub mod handlers;
pub mod leak_check;
pub mod per_process;
pub mod signals;
pub mod slots;
pub mod system_call;
pub mod waiter;
