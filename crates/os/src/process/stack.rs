//! Switches to a spare stack when the calling thread's stack is small.
//!
//! A program may call verbs on a 16 KiB stack, because with a real NIC the kernel does the work on
//! its own stack.

use corosensei::stack::{DefaultStack, Stack};
use nix::libc;
use std::cell::Cell;
use std::mem::MaybeUninit;
use std::ptr::null_mut;
use std::sync::Mutex;

/// The deepest use is symbolising a backtrace.
const NEEDED_BYTES: usize = 192 << 10;
const SPARE_BYTES: usize = 512 << 10;
/// An unlimited main-thread stack reports bounds that include other mappings.
const MOST_TRUSTED_BYTES: usize = 8 << 20;

/// The stack pointers that leave enough room below them.
#[derive(Clone, Copy)]
struct SafeRange {
    lowest: usize,
    highest: usize,
}

thread_local! {
    static SAFE_RANGE: Cell<Option<SafeRange>> = const { Cell::new(None) };
}

/// Cached spare stacks. The locks are only tried, so one that a `fork` leaves held blocks nobody.
static SPARES: [Mutex<Option<DefaultStack>>; 16] = [const { Mutex::new(None) }; _];

impl SafeRange {
    fn within(bottom: usize, top: usize) -> Self {
        let bottom = bottom.max(top.saturating_sub(MOST_TRUSTED_BYTES));
        Self { lowest: bottom + NEEDED_BYTES, highest: top }
    }

    /// Finds the bounds of this thread's stack. A coroutine's stack lies outside them, and so
    /// counts as small.
    #[cold]
    fn of_this_thread() -> Self {
        // glibc allocates here, which may re-enter this module through the allocator hooks.
        SAFE_RANGE.set(Some(Self::within(0, 0)));
        let (mut attributes, mut bottom, mut size) = (MaybeUninit::uninit(), null_mut(), 0);
        // SAFETY: the attributes are used only if the first call has filled them in.
        unsafe {
            if libc::pthread_getattr_np(libc::pthread_self(), attributes.as_mut_ptr()) == 0 {
                libc::pthread_attr_getstack(attributes.as_ptr(), &mut bottom, &mut size);
                libc::pthread_attr_destroy(attributes.as_mut_ptr());
            }
        }
        let own = Self::within(bottom.addr(), bottom.addr() + size);
        SAFE_RANGE.set(Some(own));
        own
    }
}

/// Runs `act` on this stack if that has plenty of room, and otherwise on a spare one.
#[inline]
pub(super) fn with_large_stack<R>(act: impl FnOnce() -> R) -> R {
    let (mut act, mut result) = (Some(act), None);
    run(&mut || result = act.take().map(|act| act()));
    result.expect("it has been run")
}

/// Takes `dyn` and is never inlined, so that `act`'s frame cannot merge into its caller's.
#[inline(never)]
fn run(act: &mut dyn FnMut()) {
    let (here, own) =
        ((&raw const act).addr(), SAFE_RANGE.get().unwrap_or_else(SafeRange::of_this_thread));
    if (own.lowest..own.highest).contains(&here) {
        return act();
    }
    let (mut cached, mut temporary) = (SPARES.iter().find_map(|it| it.try_lock().ok()), None);
    let slot = cached.as_deref_mut().unwrap_or(&mut temporary);
    *slot = slot.take().or_else(|| DefaultStack::new(SPARE_BYTES).ok());
    let Some(spare) = slot else { return act() };
    SAFE_RANGE.set(Some(SafeRange::within(spare.limit().get(), spare.base().get())));
    corosensei::on_stack(spare, act);
    SAFE_RANGE.set(Some(own));
}
