//! How a result becomes a C return value and `errno`.

use nix::errno::Errno;
use std::ffi::c_int;

/// Why a call failed.
#[derive(Clone, Copy)]
pub struct Failure(pub Errno);

pub type Result<T> = std::result::Result<T, Failure>;

pub const INVALID: Failure = Failure(Errno::EINVAL);
pub const UNSUPPORTED: Failure = Failure(Errno::EOPNOTSUPP);
pub const BUSY: Failure = Failure(Errno::EBUSY);

impl From<bnxt_re::Error> for Failure {
    fn from(error: bnxt_re::Error) -> Self {
        Self(Errno::from_raw(error.errno()))
    }
}

impl From<std::io::Error> for Failure {
    fn from(error: std::io::Error) -> Self {
        Self(error.raw_os_error().map_or(Errno::EIO, Errno::from_raw))
    }
}

impl Failure {
    /// Sets `errno`, and gives it.
    pub fn report(self) -> c_int {
        self.0.set();
        self.0 as c_int
    }
}

pub fn require(condition: bool, failure: Failure) -> Result<()> {
    if condition { Ok(()) } else { Err(failure) }
}

/// Gives an object to the program.
pub fn hand_over<T>(object: T) -> *mut T {
    Box::into_raw(Box::new(object))
}

/// Frees an object that came from [`hand_over`], unless `release` refuses.
///
/// # Safety
/// The object must be live, and on success nobody may use it again.
pub unsafe fn take_back<T>(object: *mut T, release: impl FnOnce(&T) -> Result<()>) -> Result<()> {
    // SAFETY: the caller's promise.
    unsafe {
        release(object.as_ref().ok_or(INVALID)?)?;
        drop(Box::from_raw(object));
    }
    Ok(())
}

/// What a function gives, as the C type `C`.
pub trait Reply<C> {
    fn reply(self) -> C;
}

impl<C> Reply<C> for C {
    fn reply(self) -> C {
        self
    }
}

/// Zero, or the `errno` itself.
impl Reply<c_int> for Result<()> {
    fn reply(self) -> c_int {
        self.map_or_else(Failure::report, |()| 0)
    }
}

/// A number, or -1.
impl Reply<c_int> for Result<c_int> {
    fn reply(self) -> c_int {
        self.inspect_err(|failure| failure.0.set()).unwrap_or(-1)
    }
}

impl<T> Reply<*mut T> for Result<*mut T> {
    fn reply(self) -> *mut T {
        self.inspect_err(|failure| failure.0.set()).unwrap_or_default()
    }
}
