//! Shows ThreadSanitizer the device as a card would be: its memory accesses unseen, and only its
//! promises of order known.
//!
//! The sanitizer sees our calls to `memcpy`, `free` and the like, but not the locks and rings
//! that order them. In a program that has no sanitizer, all this does nothing.

use super::thread::optional_symbol;
use std::cell::Cell;
use std::ffi::{c_char, c_int, c_void};
use std::mem::transmute;
use std::ptr::{NonNull, null};
use std::sync::OnceLock;

/// It takes a file and a line, which the sanitizer has no use for.
type Annotation = unsafe extern "C" fn(*const c_char, c_int);
/// It takes an address, which is only a name.
type Edge = unsafe extern "C" fn(*const c_void);

struct Runtime {
    /// Each has the call that begins to ignore something, and the call that ends that.
    ignores: [[Annotation; 2]; 3],
    acquire: Edge,
    release: Edge,
}

static RUNTIME: OnceLock<Runtime> = OnceLock::new();

thread_local! {
    static IS_IGNORED: Cell<bool> = const { Cell::new(false) };
}

impl Runtime {
    fn find() -> Option<Self> {
        // SAFETY: these are the signatures in the sanitizer's interface.
        unsafe {
            let edge = |name| Some(transmute::<NonNull<c_void>, Edge>(optional_symbol(name)?));
            let one = |name| Some(transmute::<NonNull<c_void>, Annotation>(optional_symbol(name)?));
            Some(Self {
                acquire: edge(c"__tsan_acquire")?,
                release: edge(c"__tsan_release")?,
                ignores: [
                    [one(c"AnnotateIgnoreReadsBegin")?, one(c"AnnotateIgnoreReadsEnd")?],
                    [one(c"AnnotateIgnoreWritesBegin")?, one(c"AnnotateIgnoreWritesEnd")?],
                    [one(c"AnnotateIgnoreSyncBegin")?, one(c"AnnotateIgnoreSyncEnd")?],
                ],
            })
        }
    }

    /// Says whether this thread was ignored before.
    #[cold]
    fn set_ignored(&self, is_ignored: bool) -> bool {
        let was_ignored = IS_IGNORED.replace(is_ignored);
        for [begin, end] in self.ignores.iter().filter(|_| was_ignored != is_ignored) {
            // SAFETY: the file may be null, and beginnings and ends alternate.
            unsafe { (if is_ignored { begin } else { end })(null(), 0) };
        }
        was_ignored
    }

    #[cold]
    fn draw(&self, edge: Edge, name: *const c_void) {
        let was_ignored = self.set_ignored(false);
        // SAFETY: the address is not followed.
        unsafe { edge(name) };
        self.set_ignored(was_ignored);
    }
}

/// Looks for the sanitizer. This crate must not have been compiled with it.
pub fn attach() {
    if let Some(runtime) = Runtime::find() {
        let _ = RUNTIME.set(runtime);
    }
}

/// Whether [`attach`] has found it.
#[inline]
pub fn is_attached() -> bool {
    RUNTIME.get().is_some()
}

/// Runs `act` out of the sanitizer's sight. The thread must not end inside it.
#[inline]
pub fn ignored<R>(act: impl FnOnce() -> R) -> R {
    struct Restore(&'static Runtime, bool);
    impl Drop for Restore {
        fn drop(&mut self) {
            self.0.set_ignored(self.1);
        }
    }
    let _restore = RUNTIME.get().map(|runtime| Restore(runtime, runtime.set_ignored(true)));
    act()
}

/// What this thread has done so far comes before whatever follows an [`acquire`] of `object`.
#[inline]
pub fn release<T>(object: &T) {
    if let Some(runtime) = RUNTIME.get() {
        runtime.draw(runtime.release, std::ptr::from_ref(object).cast());
    }
}

/// The other half of [`release`].
#[inline]
pub fn acquire<T>(object: &T) {
    if let Some(runtime) = RUNTIME.get() {
        runtime.draw(runtime.acquire, std::ptr::from_ref(object).cast());
    }
}

/// This thread hands work to a device.
#[inline]
pub fn note_request() {
    release(&RUNTIME);
}

/// This thread has a completion or an event. Any earlier request may have led to that, if only
/// through a peer's reply on another QP.
#[inline]
pub fn note_completion() {
    acquire(&RUNTIME);
}
