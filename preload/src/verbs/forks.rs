//! Removes the fast paths from the contexts that a `fork` child inherits.
//!
//! The slow paths refuse an inherited queue before they lock it, so the fast paths need no check.

use super::abi::objects::Context;
use super::{data_path, wrapped_ops};
use crate::runtime::slots::Slots;
use std::sync::Once;

static OPEN: Slots<Context, ()> = Slots::new();

extern "C" fn in_child() {
    for context in OPEN.drain() {
        // SAFETY: a context is forgotten before it is freed, and the child has no other thread.
        let ops = unsafe { &mut (*context).ops };
        ops.post_send = data_path::post_send_list as _;
        ops.post_recv = data_path::post_recv_list as _;
        ops.poll_cq = data_path::poll_several as _;
        *ops = wrapped_ops::context(std::mem::take(ops));
    }
}

/// # Safety
/// The context must live until it is given to [`forget`].
pub unsafe fn watch(context: *mut Context) {
    static HOOK: Once = Once::new();
    // SAFETY: the handler takes no lock and makes no call.
    HOOK.call_once(|| _ = unsafe { nix::libc::pthread_atfork(None, None, Some(in_child)) });
    OPEN.insert(context);
}

pub fn forget(context: *mut Context) {
    OPEN.remove(context);
}
