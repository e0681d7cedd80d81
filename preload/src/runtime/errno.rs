//! Reporting failure as a C function does.

use nix::errno::Errno;

/// A C return type, and the value by which it says that `errno` has been set.
pub trait ErrorValue {
    const ERROR: Self;
}

macro_rules! error_values {
    ($($type:ty = $value:expr),*) => {$(
        impl ErrorValue for $type {
            const ERROR: Self = $value;
        }
    )*};
}

error_values!(
    () = (),
    i32 = -1,
    i64 = -1,
    isize = -1,
    nix::libc::sighandler_t = nix::libc::SIG_ERR
);

impl<T> ErrorValue for *mut T {
    const ERROR: Self = std::ptr::null_mut();
}

/// Sets `errno`, and returns the value that says so.
pub fn fail<T: ErrorValue>(error: Errno) -> T {
    error.set();
    T::ERROR
}

/// Zero for success, or -1 with `errno` set.
pub fn status<T>(result: Result<T, Errno>) -> i32 {
    result.map_or_else(fail, |_| 0)
}

/// A non-negative value, or -1 with `errno` set.
pub fn ssize(result: Result<usize, Errno>) -> isize {
    result.map_or_else(fail, |value| value as isize)
}

/// Runs Rust code inside a hook, and restores `errno`. A panic aborts; a cancellation unwinds.
#[cold]
#[inline(never)]
pub fn keeping_errno<R>(act: impl FnOnce() -> R) -> R {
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
