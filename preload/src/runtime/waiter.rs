//! Each thread's [`Waiter`]. A thread has one once it has taken a completion event, or blocked for one.
#![allow(unsafe_code)]

use super::handlers::BlockedSignals;
use super::system_call::as_system_call;
use bnxt_re_emulator::{Nic, Waiter};
use nix::libc::{self, c_void, pthread_key_t};
use std::ops::{Deref, DerefMut};
use std::sync::{Arc, OnceLock};

/// A `thread_local!` would register its destructor under the loader's lock.
static KEY: OnceLock<Option<pthread_key_t>> = OnceLock::new();

#[derive(Default)]
struct Kept {
    waiter: Waiter,
    /// The signals that the thread blocks outside signal handlers, if that is known.
    usual_mask: Option<u64>,
}

/// The calling thread's waiter, for one call. A signal handler's nested call finds none.
pub struct ThreadWaiter {
    kept: *mut Kept,
    key: pthread_key_t,
}

impl ThreadWaiter {
    /// The thread's waiter, if it has one. In a program without RDMA this is one load.
    #[inline]
    pub fn existing() -> Option<Self> {
        let key = (*KEY.get()?)?;
        // SAFETY: the key exists, and its value is null or a box that this thread owns.
        unsafe {
            let kept = libc::pthread_getspecific(key).cast::<Kept>();
            (!kept.is_null() && libc::pthread_setspecific(key, std::ptr::null()) == 0)
                .then(|| Self { kept, key })
        }
    }

    fn existing_or_new(key: pthread_key_t) -> Self {
        Self::existing().unwrap_or_else(|| Self { kept: Box::into_raw(Box::default()), key })
    }

    /// The thread's waiter, which from now on serves these engines, and with `alone` no others.
    /// `None` if the process has no key left. The caller must not be in a signal handler.
    pub fn serving(nic: &Arc<Nic>, engines: u32, alone: bool) -> Option<Self> {
        let mut waiter = Self::existing_or_new((*KEY.get_or_init(create_key))?);
        // A handler may have jumped out of the last wait.
        waiter.end();
        nic.assign(&mut waiter, engines, alone);
        let usual_mask = &mut waiter.kept().usual_mask;
        *usual_mask = usual_mask.or_else(|| Some(BlockedSignals::new(None).ok()?.own()));
        Some(waiter)
    }

    /// Runs the thread's engines once, if it has any. The caller must not be in a signal handler.
    pub fn poll_existing() {
        as_system_call(|| _ = Self::existing().map(|mut waiter| waiter.poll()));
    }

    fn kept(&mut self) -> &mut Kept {
        // SAFETY: `self` has the only pointer to the box.
        unsafe { &mut *self.kept }
    }

    /// Whether this call may come from a signal handler, whose own signal is blocked while it runs.
    /// The interrupted code could hold the heap's lock or an engine's.
    pub fn may_be_in_handler(&mut self, signals: &BlockedSignals) -> bool {
        let usual_mask = &mut self.kept().usual_mask;
        *usual_mask = usual_mask.filter(|usual| signals.own() & !usual == 0);
        usual_mask.is_none()
    }

    /// Leaves the waiter with the thread during `sleep`, which a signal handler may jump out of.
    pub fn released_for<R>(self, sleep: impl FnOnce() -> R) -> (Self, R) {
        let key = self.key;
        drop(self);
        let outcome = sleep();
        (Self::existing_or_new(key), outcome)
    }
}

fn create_key() -> Option<pthread_key_t> {
    extern "C" fn destroy(kept: *mut c_void) {
        // SAFETY: the value is a box, which nothing else uses now.
        as_system_call(|| drop(unsafe { Box::from_raw(kept.cast::<Kept>()) }));
    }
    let mut key = 0;
    // SAFETY: the library is never unloaded, so the destructor stays valid.
    (unsafe { libc::pthread_key_create(&raw mut key, Some(destroy)) } == 0).then_some(key)
}

impl Deref for ThreadWaiter {
    type Target = Waiter;

    fn deref(&self) -> &Waiter {
        // SAFETY: `self` has the only pointer to the box.
        unsafe { &(*self.kept).waiter }
    }
}

impl DerefMut for ThreadWaiter {
    fn deref_mut(&mut self) -> &mut Waiter {
        &mut self.kept().waiter
    }
}

impl Drop for ThreadWaiter {
    fn drop(&mut self) {
        // A nested call may have left a waiter of its own.
        if let Some(nested) = Self::existing().map(std::mem::ManuallyDrop::new) {
            // SAFETY: `nested` had the only pointer to that box.
            as_system_call(|| drop(unsafe { Box::from_raw(nested.kept) }));
        }
        // SAFETY: the key takes over the box.
        unsafe { libc::pthread_setspecific(self.key, self.kept.cast()) };
    }
}
