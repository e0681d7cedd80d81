//! Lends a stack to a thread that has little of its own.
//!
//! A program may call verbs on 16 KiB, since the kernel does their work on a stack of its own.

use corosensei::stack::{DefaultStack, Stack};
use nix::libc;
use std::cell::Cell;
use std::mem::MaybeUninit;
use std::ptr::null_mut;
use std::sync::atomic::AtomicPtr;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed};

/// The most that a call needs is for naming the frames of a backtrace.
const NEEDED_BYTES: usize = 192 << 10;
const SPARE_BYTES: usize = 512 << 10;
/// The main thread's stack may have no limit, and then its bounds take in other mappings.
const MOST_TRUSTED_BYTES: usize = 8 << 20;

/// The stack pointers that leave enough room below them.
#[derive(Clone, Copy)]
struct Ample {
    lowest: usize,
    highest: usize,
}

thread_local! {
    static AMPLE: Cell<Option<Ample>> = const { Cell::new(None) };
}

/// Spare stacks that are not in use. There is no lock for a `fork` to strand.
static IDLE: [AtomicPtr<DefaultStack>; 16] = [const { AtomicPtr::new(null_mut()) }; _];

impl Ample {
    fn within(bottom: usize, top: usize) -> Self {
        let bottom = bottom.max(top.saturating_sub(MOST_TRUSTED_BYTES));
        Self { lowest: bottom + NEEDED_BYTES, highest: top }
    }

    /// Finds this thread's own stack. A coroutine's lies outside that, and so counts as small.
    #[cold]
    fn learn() -> Self {
        // glibc allocates here, which may lead back to us.
        AMPLE.set(Some(Self::within(0, 0)));
        let (mut attributes, mut bottom, mut size) = (MaybeUninit::uninit(), null_mut(), 0);
        // SAFETY: the attributes are used only if the first call has filled them in.
        unsafe {
            if libc::pthread_getattr_np(libc::pthread_self(), attributes.as_mut_ptr()) == 0 {
                libc::pthread_attr_getstack(attributes.as_ptr(), &mut bottom, &mut size);
                libc::pthread_attr_destroy(attributes.as_mut_ptr());
            }
        }
        let own = Self::within(bottom.addr(), bottom.addr() + size);
        AMPLE.set(Some(own));
        own
    }
}

/// Runs `act` on this stack if that has plenty of room, and otherwise on a spare one.
#[inline]
pub(super) fn with_ample_stack<R>(act: impl FnOnce() -> R) -> R {
    let (mut act, mut result) = (Some(act), None);
    run(&mut || result = act.take().map(|act| act()));
    result.expect("it has been run")
}

/// `act` is opaque, so that its frame cannot become part of its caller's.
#[inline(never)]
fn run(act: &mut dyn FnMut()) {
    let (here, own) = ((&raw const act).addr(), AMPLE.get().unwrap_or_else(Ample::learn));
    if (own.lowest..own.highest).contains(&here) {
        return act();
    }
    let Some(mut spare) = take_spare() else { return act() };
    AMPLE.set(Some(Ample::within(spare.limit().get(), spare.base().get())));
    corosensei::on_stack(&mut *spare, act);
    AMPLE.set(Some(own));
    return_spare(spare);
}

fn take_spare() -> Option<Box<DefaultStack>> {
    match IDLE.iter().map(|idle| idle.swap(null_mut(), Acquire)).find(|spare| !spare.is_null()) {
        // SAFETY: `return_spare` gave up this box, and the swap has made it ours alone.
        Some(spare) => Some(unsafe { Box::from_raw(spare) }),
        None => DefaultStack::new(SPARE_BYTES).ok().map(Box::new),
    }
}

fn return_spare(spare: Box<DefaultStack>) {
    let spare = Box::into_raw(spare);
    if !IDLE.iter().any(|idle| idle.compare_exchange(null_mut(), spare, AcqRel, Relaxed).is_ok()) {
        // SAFETY: nobody else has been given it.
        drop(unsafe { Box::from_raw(spare) });
    }
}
