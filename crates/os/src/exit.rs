//! Work for the very end of a process.

use nix::libc::{c_int, c_void};
use std::sync::{Mutex, MutexGuard, Weak};
use std::time::Duration;

/// Something with a last duty.
pub trait AtExit: Send + Sync {
    /// Other threads may still be running, and this one may have been interrupted by a signal.
    fn at_exit(&self);
}

static WAITING: Mutex<Vec<Weak<dyn AtExit>>> = Mutex::new(Vec::new());

unsafe extern "C" {
    fn __cxa_atexit(run: extern "C" fn(*mut c_void), with: *mut c_void, of: *mut c_void) -> c_int;
}

// SAFETY: the section holds pointers to functions that take nothing.
#[unsafe(link_section = ".fini_array")]
#[used]
static DESTRUCTOR: extern "C" fn() = among_destructors;

/// Calls it at `exit` if it still lives, once the program and its libraries have had their chance
/// to clean up. The last to ask is called first, since it may be built on an earlier one.
pub fn after_destructors(waiter: Weak<dyn AtExit>) {
    if let Ok(mut waiting) = WAITING.lock() {
        waiting.retain(|waiter| waiter.strong_count() != 0);
        waiting.push(waiter);
    }
}

/// Tries for a lock for a tenth of a second, since the exiting thread itself may hold it.
pub fn lock_at_exit<T>(mutex: &Mutex<T>) -> Option<MutexGuard<'_, T>> {
    retry_at_exit(|| mutex.try_lock().ok())
}

/// The same for any kind of lock.
pub fn retry_at_exit<G>(try_lock: impl Fn() -> Option<G>) -> Option<G> {
    (0..100).find_map(|tries| {
        std::thread::sleep(Duration::from_millis(tries.min(1)));
        try_lock()
    })
}

/// Destructors are run by one exit handler, so a handler that is added now comes after them all.
extern "C" fn among_destructors() {
    // A `fork` child may have inherited the lock held.
    if WAITING.try_lock().is_ok_and(|all| all.iter().any(|waiter| waiter.strong_count() != 0)) {
        // SAFETY: the handler ignores its argument. A device is open, so this is an `exit`: a
        // library that was unloaded now would take the code from under the device's thread too.
        unsafe { __cxa_atexit(at_last, std::ptr::null_mut(), std::ptr::null_mut()) };
    }
}

extern "C" fn at_last(_: *mut c_void) {
    let waiting = WAITING.try_lock().map(|mut waiting| std::mem::take(&mut *waiting));
    for waiter in waiting.iter().flatten().rev().filter_map(Weak::upgrade) {
        super::as_system_call(|| waiter.at_exit());
    }
}
