//! Handlers that run at `exit`, after all destructors.

use super::system_call::as_system_call;
use nix::libc::{c_int, c_void};
use std::sync::{Mutex, MutexGuard, Weak};
use std::time::Duration;

/// An object with work to do at process exit.
pub trait AtExit: Send + Sync {
    /// Does that work. Other threads may still be running, and `exit` may have been called from a
    /// signal handler.
    fn at_exit(&self);
}

static HANDLERS: Mutex<Vec<Weak<dyn AtExit>>> = Mutex::new(Vec::new());

unsafe extern "C" {
    fn __cxa_atexit(run: extern "C" fn(*mut c_void), with: *mut c_void, of: *mut c_void) -> c_int;
}

// SAFETY: the section holds pointers to functions that take nothing.
#[unsafe(link_section = ".fini_array")]
#[used]
static DESTRUCTOR: extern "C" fn() = from_destructor;

/// Calls `waiter` at `exit` if it is still alive, after the destructors of the program and its
/// libraries. Handlers run in reverse order, since a later one may depend on an earlier one.
pub fn after_destructors(waiter: Weak<dyn AtExit>) {
    if let Ok(mut waiting) = HANDLERS.lock() {
        waiting.retain(|waiter| waiter.strong_count() != 0);
        waiting.push(waiter);
    }
}

/// Tries to lock a mutex for 100 ms. The exiting thread itself may hold it.
pub fn lock_at_exit<T>(mutex: &Mutex<T>) -> Option<MutexGuard<'_, T>> {
    retry_at_exit(|| mutex.try_lock().ok())
}

/// As [`lock_at_exit`], for any kind of lock.
pub fn retry_at_exit<G>(try_lock: impl Fn() -> Option<G>) -> Option<G> {
    (0..100).find_map(|tries| {
        std::thread::sleep(Duration::from_millis(tries.min(1)));
        try_lock()
    })
}

/// One exit handler runs all destructors, so a handler registered from a destructor runs after
/// them.
extern "C" fn from_destructor() {
    // A `fork` child may have inherited the lock held.
    if HANDLERS.try_lock().is_ok_and(|all| all.iter().any(|waiter| waiter.strong_count() != 0)) {
        // SAFETY: the handler ignores its argument. A device is open, so this is `exit` and not
        // `dlclose`, which would also unmap the code that the progress thread is running.
        unsafe { __cxa_atexit(run_handlers, std::ptr::null_mut(), std::ptr::null_mut()) };
    }
}

extern "C" fn run_handlers(_: *mut c_void) {
    let waiting = HANDLERS.try_lock().map(|mut waiting| std::mem::take(&mut *waiting));
    for waiter in waiting.iter().flatten().rev().filter_map(Weak::upgrade) {
        as_system_call(|| waiter.at_exit());
    }
}
