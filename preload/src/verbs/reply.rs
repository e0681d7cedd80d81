//! How a result becomes a C return value and `errno`.

pub use crate::device::failure::{Failure, Result, invalid, require, unsupported};
use nix::errno::Errno;
use std::ffi::c_int;

pub const NULL: Failure = invalid("a pointer that it needs is null");
pub const OTHER_CONTEXT: Failure =
    invalid("its objects are from different contexts. Make them all from one ibv_open_device");

impl Failure {
    /// Sets `errno`, and returns the same value.
    pub fn report(self) -> c_int {
        let errno = self.errno();
        drop(self);
        errno.set();
        errno as c_int
    }
}

/// Converts a result to the C return type `C`. A failure goes to `explain` first.
pub trait Reply<C> {
    fn reply(self, explain: impl FnOnce(&Failure)) -> C;
}

impl<C> Reply<C> for C {
    fn reply(self, _: impl FnOnce(&Failure)) -> C {
        self
    }
}

/// Zero, or the `errno` itself.
impl Reply<c_int> for Result<()> {
    fn reply(self, explain: impl FnOnce(&Failure)) -> c_int {
        self.inspect_err(explain).map_or_else(Failure::report, |()| 0)
    }
}

/// A number, or -1.
impl Reply<c_int> for Result<c_int> {
    fn reply(self, explain: impl FnOnce(&Failure)) -> c_int {
        self.inspect_err(explain).map_err(Failure::report).unwrap_or(-1)
    }
}

impl<T> Reply<*mut T> for Result<*mut T> {
    fn reply(self, explain: impl FnOnce(&Failure)) -> *mut T {
        self.inspect_err(explain).map_err(Failure::report).unwrap_or_default()
    }
}

/// The result of a function that the real libibverbs lacks. A weak reference can still reach the
/// export.
pub fn missing_function<C: NotSupported>(function: &str) -> C {
    Errno::EOPNOTSUPP.set();
    C::not_supported(function)
}

/// A C return type, and its value for "not supported".
pub trait NotSupported: Default {
    fn not_supported(_function: &str) -> Self {
        Self::default()
    }
}

impl NotSupported for () {}
impl NotSupported for u64 {}
impl<T> NotSupported for *const T {}
impl<T> NotSupported for *mut T {}

impl NotSupported for c_int {
    fn not_supported(function: &str) -> Self {
        let gives_number = function.ends_with("_fd") || function.ends_with("_index");
        if gives_number { -1 } else { Errno::EOPNOTSUPP as Self }
    }
}

impl NotSupported for isize {
    fn not_supported(_function: &str) -> Self {
        -(Errno::EOPNOTSUPP as Self)
    }
}
