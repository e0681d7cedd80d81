//! How a result becomes a C return value and `errno`.

pub use crate::device::failure::{Failure, invalid, unsupported};
use bnxt_re_os::Owner;
use nix::errno::Errno;
use std::ffi::c_int;

pub type Result<T> = std::result::Result<T, Failure>;

pub const NULL: Failure = invalid("a pointer that it needs is null");
pub const OTHER_CONTEXT: Failure =
    invalid("its objects are from different contexts. Make them all from one ibv_open_device");

impl Failure {
    /// Sets `errno`, and gives it.
    pub fn report(self) -> c_int {
        let errno = self.errno();
        drop(self);
        errno.set();
        errno as c_int
    }
}

pub fn require(condition: bool, failure: Failure) -> Result<()> {
    if condition { Ok(()) } else { Err(failure) }
}

/// Linux finds an object by the `handle` in its struct, which the program can overwrite.
pub fn check_handle(what: &'static str, handle: u32, number: u32) -> Result<()> {
    require(handle == number, bnxt_re::Error::NotFound { what, handle }.into())
}

/// An object of the program's. In a `fork` child, its numbers may be those of another by now.
#[repr(C)]
struct Handed<T> {
    object: T,
    owner: Owner,
}

/// Gives an object to the program.
pub fn hand_over<T>(object: T) -> *mut T {
    let handed = Box::new(Handed { object, owner: Owner::current() });
    crate::runtime::leak_check::forget(Box::into_raw(handed)).cast()
}

/// The process that an object belongs to.
///
/// # Safety
/// The object must be null, or have come from [`hand_over`] and outlive the result.
pub unsafe fn owner<'a, T>(object: *const T) -> Option<&'a Owner> {
    // SAFETY: the caller's promise.
    (!object.is_null()).then(|| unsafe { &(*object.cast::<Handed<T>>()).owner })
}

/// Refuses an object that this process has inherited.
///
/// # Safety
/// As for [`owner`].
pub unsafe fn check_owner<T>(object: *const T) -> Result<()> {
    // SAFETY: the caller's promise.
    let is_inherited = unsafe { owner(object) }.is_some_and(Owner::is_inherited);
    require(!is_inherited, bnxt_re::Error::Inherited.into())
}

/// Frees an object that came from [`hand_over`].
///
/// # Safety
/// The object must be null or live, and nobody may use it again.
pub unsafe fn free<T>(object: *mut T) {
    if !object.is_null() {
        // SAFETY: the caller's promise.
        drop(unsafe { Box::from_raw(object.cast::<Handed<T>>()) });
    }
}

/// As [`free`], unless the object is inherited or `release` refuses.
///
/// # Safety
/// The object must be live, and on success nobody may use it again.
pub unsafe fn take_back<T>(object: *mut T, release: impl FnOnce(&T) -> Result<()>) -> Result<()> {
    // SAFETY: the caller's promise.
    unsafe {
        check_owner(object)?;
        release(object.as_ref().ok_or(NULL)?)?;
        free(object);
    }
    Ok(())
}

/// What a function gives, as the C type `C`.
pub trait Reply<C> {
    fn reply(self) -> C;

    fn failure(&self) -> Option<&Failure> {
        None
    }
}

impl<C> Reply<C> for C {
    fn reply(self) -> C {
        self
    }
}

/// Zero, or the `errno` itself.
impl Reply<c_int> for Result<()> {
    fn failure(&self) -> Option<&Failure> {
        self.as_ref().err()
    }

    fn reply(self) -> c_int {
        self.map_or_else(Failure::report, |()| 0)
    }
}

/// A number, or -1.
impl Reply<c_int> for Result<c_int> {
    fn failure(&self) -> Option<&Failure> {
        self.as_ref().err()
    }

    fn reply(self) -> c_int {
        self.map_err(Failure::report).unwrap_or(-1)
    }
}

impl<T> Reply<*mut T> for Result<*mut T> {
    fn failure(&self) -> Option<&Failure> {
        self.as_ref().err()
    }

    fn reply(self) -> *mut T {
        self.map_err(Failure::report).unwrap_or_default()
    }
}

/// The result of a function that the real library lacks, which a weak reference can still reach.
pub fn absent<C: Refusal>(function: &str) -> C {
    Errno::EOPNOTSUPP.set();
    C::refusal(function)
}

/// A C type in which a function says that it is not supported.
pub trait Refusal: Default {
    fn refusal(_function: &str) -> Self {
        Self::default()
    }
}

impl Refusal for () {}
impl Refusal for u64 {}
impl<T> Refusal for *const T {}
impl<T> Refusal for *mut T {}

impl Refusal for c_int {
    fn refusal(function: &str) -> Self {
        let gives_number = function.ends_with("_fd") || function.ends_with("_index");
        if gives_number { -1 } else { Errno::EOPNOTSUPP as Self }
    }
}

impl Refusal for isize {
    fn refusal(_function: &str) -> Self {
        -(Errno::EOPNOTSUPP as Self)
    }
}
