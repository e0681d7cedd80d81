//! The heap objects that the program holds pointers to, and the process that each belongs to.

use super::reply::{NULL, Result, require};
use bnxt_re_os::Owner;

/// Linux finds an object by the `handle` in its struct, which the program can overwrite.
pub fn check_handle(what: &'static str, handle: u32, number: u32) -> Result<()> {
    require(handle == number, bnxt_re::Error::NotFound { what, handle }.into())
}

/// A verbs object and its owning process. In a `fork` child, an inherited object's numbers may have
/// been reused.
#[repr(C)]
struct Tracked<T> {
    object: T,
    owner: Owner,
}

/// Moves an object to the heap, and returns the pointer that the program will hold.
pub fn to_program<T>(object: T) -> *mut T {
    let handed = Box::new(Tracked { object, owner: Owner::current() });
    crate::runtime::leak_check::forget(Box::into_raw(handed)).cast()
}

/// The process that an object belongs to.
///
/// # Safety
/// The object must be null, or have come from [`to_program`] and outlive the result.
pub unsafe fn owner<'a, T>(object: *const T) -> Option<&'a Owner> {
    // SAFETY: the caller's promise.
    (!object.is_null()).then(|| unsafe { &(*object.cast::<Tracked<T>>()).owner })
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

/// Borrows an object, unless it is null or inherited.
///
/// # Safety
/// As for [`owner`], and no other thread may use the object meanwhile.
pub unsafe fn owned<'a, T>(object: *mut T) -> Result<&'a mut T> {
    // SAFETY: the caller's promise.
    unsafe { check_owner(object).and(object.as_mut().ok_or(NULL)) }
}

/// Frees an object that came from [`to_program`].
///
/// # Safety
/// The object must be null or live, and nobody may use it again.
pub unsafe fn free<T>(object: *mut T) {
    if !object.is_null() {
        // SAFETY: the caller's promise.
        drop(unsafe { Box::from_raw(object.cast::<Tracked<T>>()) });
    }
}

/// As [`free`], unless the object is inherited or `release` refuses.
///
/// # Safety
/// The object must be live, and on success nobody may use it again.
pub unsafe fn try_free<T>(object: *mut T, release: impl FnOnce(&T) -> Result<()>) -> Result<()> {
    // SAFETY: the caller's promise.
    unsafe {
        check_owner(object)?;
        release(object.as_ref().ok_or(NULL)?)?;
        free(object);
    }
    Ok(())
}
