//! Showing the fault rules those calls that the device cannot tell from a driver's own.

use super::abi::objects as raw;
use super::context::Context;
use super::reply::Result;
use bnxt_re::Call;

/// Makes a call on an object, unless a rule fails it.
///
/// # Safety
/// The object must be null, or live and one of those in verbs that start with their context.
pub unsafe fn admitted<T>(
    object: *const T,
    call: Call,
    act: impl FnOnce() -> Result<()>,
) -> Result<()> {
    // SAFETY: the caller's promise, and a context outlives its objects.
    let context =
        unsafe { object.cast::<*mut raw::Context>().as_ref().map(|&raw| Context::of(raw)) };
    if let Some(context) = context {
        context.nic.admit(call)?;
    }
    act()
}
