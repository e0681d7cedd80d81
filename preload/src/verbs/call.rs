//! The steps around a verb: the fault rules before it, and the journal entry if it fails.

use super::abi::objects as raw;
use super::context::Context;
use super::ownership::try_free;
use super::reply::{Failure, Result};
use crate::device::removal::allows_destroy;
use crate::runtime::system_call::as_system_call;
use bnxt_re::{Call, Error, QpNum};
use bnxt_re_backend::Attempt;
use bnxt_re_emulator::CallInProgress;

/// A verb's first argument, which leads to its device. It is dereferenced only if the verb fails,
/// so a destroy verb has not freed it.
#[derive(Clone, Copy)]
pub enum Origin {
    Context(*const Context),
    Qp(*const raw::Qp),
    /// Any other verbs object whose first field is its context.
    Object(*const *mut raw::Context),
}

/// Chooses the [`Origin`] by the name of a verb's first argument. Each argument is passed twice,
/// because macro hygiene needs one token to match and another to use.
macro_rules! origin {
    (context $it:ident $($rest:tt)*) => { origin!(@Context $it) };
    (qp $it:ident $($rest:tt)*) => { origin!(@Qp $it) };
    (pd $it:ident $($rest:tt)*) => { origin!(@Object $it) };
    (cq $it:ident $($rest:tt)*) => { origin!(@Object $it) };
    (srq $it:ident $($rest:tt)*) => { origin!(@Object $it) };
    (region $it:ident $($rest:tt)*) => { origin!(@Object $it) };
    (window $it:ident $($rest:tt)*) => { origin!(@Object $it) };
    (channel $it:ident $($rest:tt)*) => { origin!(@Object $it) };
    (ah $it:ident $($rest:tt)*) => { origin!(@Object $it) };
    (@$kind:ident $it:ident) => { Origin::$kind((&raw const *$it).cast()) };
    ($($other:ident)*) => { Origin::Object(std::ptr::null()) };
}
pub(super) use origin;

/// A verb in progress.
#[derive(Clone, Copy)]
pub struct CurrentCall {
    name: &'static str,
    origin: Origin,
    progress: CallInProgress,
}

impl CurrentCall {
    #[inline]
    pub fn new(name: &'static str, origin: Origin) -> Self {
        Self { name, origin, progress: CallInProgress::begin() }
    }

    /// Runs the first part of a blocking call, which clones the `Arc`s of what it will wait on. The
    /// rest must not touch the call's object, which another thread may destroy.
    ///
    /// # Safety
    /// As for [`Self::explain`].
    pub unsafe fn begin_wait<T>(self, clone: impl FnOnce() -> Result<T>) -> Result<T> {
        // SAFETY: the caller's promise.
        clone().inspect_err(|failure| as_system_call(|| unsafe { self.explain(failure) }))
    }

    /// # Safety
    /// The origin must be null or live.
    #[cold]
    pub unsafe fn explain(self, failure: &Failure) {
        let mut call = Attempt::of(self.name.trim_start_matches('_').trim_start_matches("ibv_"));
        // SAFETY: the caller's promise, and a context outlives its objects.
        let context = unsafe {
            match self.origin {
                Origin::Context(context) => context.as_ref(),
                Origin::Qp(qp) => qp.as_ref().map(|qp| {
                    call = call.on(QpNum(qp.qp_num));
                    Context::of(qp.context)
                }),
                Origin::Object(object) => Context::of_object(object),
            }
        };
        if let Some(context) = context {
            failure.explain(call, self.progress, &context.nic);
        }
    }
}

/// Applies the fault rules to a call on an object. This is for calls that do not reach the
/// emulator, or that the driver also makes internally.
///
/// # Safety
/// As for [`Context::of_object`].
pub unsafe fn admit<T>(object: *const T, call: Call) -> Result<()> {
    // SAFETY: the caller's promise.
    match unsafe { Context::of_object(object) }.map_or(Ok(()), |context| context.nic.admit(call)) {
        Err(Error::DeviceRemoved { .. }) if call.is_teardown() && allows_destroy() => Ok(()),
        outcome => Ok(outcome?),
    }
}

/// Frees an object, unless a fault rule fails the call or `release` refuses.
///
/// # Safety
/// As for [`admit`] and [`try_free`], and `release` may rely on the object's pointers.
pub unsafe fn destroy<T>(object: *mut T, call: Call, release: unsafe fn(&T) -> Result) -> Result {
    // SAFETY: the caller's promise.
    unsafe { admit(object, call).and_then(|()| try_free(object, |object| release(object))) }
}
