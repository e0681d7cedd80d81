//! Has a `fork` child take the short ways out of the contexts that it inherits.
//!
//! What is left refuses an inherited queue before it takes a lock, and the short ways need no test of their own.

use super::abi::objects::Context;
use super::{data_path, shielded};
use std::ptr::null_mut;
use std::sync::Once;
use std::sync::atomic::{AtomicPtr, Ordering::SeqCst};

/// A place for one open context. Places are reused and never freed, so a child can walk them
/// whatever the parent's other threads were doing.
struct Place {
    context: AtomicPtr<Context>,
    next: AtomicPtr<Place>,
}

static FIRST: AtomicPtr<Place> = AtomicPtr::new(null_mut());

fn places() -> impl Iterator<Item = &'static Place> {
    // SAFETY: each link is null or a leaked place.
    let follow = |link: &AtomicPtr<Place>| unsafe { link.load(SeqCst).as_ref() };
    std::iter::successors(follow(&FIRST), move |place| follow(&place.next))
}

fn replace(old: *mut Context, new: *mut Context) -> bool {
    places().any(|place| place.context.compare_exchange(old, new, SeqCst, SeqCst).is_ok())
}

extern "C" fn in_child() {
    for place in places() {
        let context = place.context.swap(null_mut(), SeqCst);
        // SAFETY: a context is forgotten before it is freed, and the child has no other thread.
        if let Some(Context { ops, .. }) = unsafe { context.as_mut() } {
            ops.post_send = data_path::post_sends as _;
            ops.post_recv = data_path::post_receives as _;
            ops.poll_cq = data_path::poll_several as _;
            *ops = shielded::context(std::mem::take(ops));
        }
    }
}

/// # Safety
/// The context must live until it is given to [`forget`].
pub unsafe fn watch(context: *mut Context) {
    static HOOK: Once = Once::new();
    // SAFETY: the handler takes no lock and makes no call.
    HOOK.call_once(|| _ = unsafe { nix::libc::pthread_atfork(None, None, Some(in_child)) });
    if !replace(null_mut(), context) {
        let place: &Place =
            Box::leak(Box::new(Place { context: context.into(), next: AtomicPtr::default() }));
        let _ = FIRST.fetch_update(SeqCst, SeqCst, |first| {
            place.next.store(first, SeqCst);
            Some(std::ptr::from_ref(place).cast_mut())
        });
    }
}

pub fn forget(context: *mut Context) {
    replace(context, null_mut());
}
