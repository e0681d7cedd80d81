//! Finding the device that is to explain a call's failure.

use super::abi::objects as raw;
use super::context::Context;
use super::reply::Failure;
use bnxt_re::QpNum;
use bnxt_re_backend::Attempt;
use bnxt_re_emulator::CallInProgress;

/// A call's first argument. It is followed only if the call fails, which leaves it alive.
#[derive(Clone, Copy)]
pub enum Origin {
    Context(*const Context),
    Qp(*const raw::Qp),
    /// Any other of the objects in verbs that start with their context.
    Object(*const *mut raw::Context),
    Nowhere,
}

/// The origin of a call, told by the name of its first argument. Each argument is given twice.
macro_rules! origin {
    (context $it:ident $($rest:tt)*) => { origin!(@Context $it) };
    (_context $it:ident $($rest:tt)*) => { origin!(@Context $it) };
    (qp $it:ident $($rest:tt)*) => { origin!(@Qp $it) };
    (_qp $it:ident $($rest:tt)*) => { origin!(@Qp $it) };
    (pd $it:ident $($rest:tt)*) => { origin!(@Object $it) };
    (_pd $it:ident $($rest:tt)*) => { origin!(@Object $it) };
    (cq $it:ident $($rest:tt)*) => { origin!(@Object $it) };
    (srq $it:ident $($rest:tt)*) => { origin!(@Object $it) };
    (region $it:ident $($rest:tt)*) => { origin!(@Object $it) };
    (window $it:ident $($rest:tt)*) => { origin!(@Object $it) };
    (channel $it:ident $($rest:tt)*) => { origin!(@Object $it) };
    (ah $it:ident $($rest:tt)*) => { origin!(@Object $it) };
    (@$kind:ident $it:ident) => { Origin::$kind((&raw const *$it).cast()) };
    ($($other:ident)*) => { Origin::Nowhere };
}
pub(super) use origin;

/// A call that the program is in.
#[derive(Clone, Copy)]
pub struct Entry {
    name: &'static str,
    origin: Origin,
    progress: CallInProgress,
}

impl Entry {
    #[inline]
    pub fn new(name: &'static str, origin: Origin) -> Self {
        Self { name, origin, progress: CallInProgress::begin() }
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
                Origin::Object(object) => object.as_ref().map(|&raw| Context::of(raw)),
                Origin::Nowhere => None,
            }
        };
        if let Some(context) = context {
            failure.explain(call, self.progress, &context.nic);
        }
    }
}
