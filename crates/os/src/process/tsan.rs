//! ThreadSanitizer annotations that make the emulator look like a real NIC: its memory accesses are
//! hidden, and only the ordering that verbs guarantee is reported.
//!
//! The sanitizer intercepts our calls to `memcpy`, `free` and the like, but does not see the locks
//! and rings that order them. Without the sanitizer, this module does nothing.

use super::symbols::optional_symbol;
use std::cell::Cell;
use std::ffi::{c_char, c_int, c_void};
use std::mem::transmute;
use std::ptr::{NonNull, null};
use std::sync::OnceLock;

/// Takes a file and a line, which the sanitizer ignores.
type Annotation = unsafe extern "C" fn(*const c_char, c_int);
/// Takes an address, which only identifies the happens-before edge.
type Edge = unsafe extern "C" fn(*const c_void);

struct Runtime {
    /// The begin and end calls for ignoring reads, writes and synchronisation.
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

    /// Returns whether this thread was ignored before.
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
    fn annotate(&self, edge: Edge, name: *const c_void) {
        let was_ignored = self.set_ignored(false);
        // SAFETY: the address is not followed.
        unsafe { edge(name) };
        self.set_ignored(was_ignored);
    }
}

/// Looks for the sanitizer's runtime in the process. This crate itself must not be instrumented.
pub fn attach() {
    if let Some(runtime) = Runtime::find() {
        let _ = RUNTIME.set(runtime);
    }
}

/// Whether [`attach`] has found the sanitizer.
#[inline]
pub fn is_attached() -> bool {
    RUNTIME.get().is_some()
}

/// Runs `act` with the sanitizer ignoring this thread. The thread must not exit inside it.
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

/// Reports that this thread's work so far happens before any later [`acquire`] of `object`.
#[inline]
pub fn release<T>(object: &T) {
    if let Some(runtime) = RUNTIME.get() {
        runtime.annotate(runtime.release, std::ptr::from_ref(object).cast());
    }
}

/// The other half of [`release`].
#[inline]
pub fn acquire<T>(object: &T) {
    if let Some(runtime) = RUNTIME.get() {
        runtime.annotate(runtime.acquire, std::ptr::from_ref(object).cast());
    }
}

/// Reports that this thread is posting work to a device.
#[inline]
pub fn note_request() {
    release(&RUNTIME);
}

/// Reports that this thread has taken a completion or an event. Every earlier request happens
/// before it, since any of them may have caused it, if only through a peer's reply on another QP.
#[inline]
pub fn note_completion() {
    acquire(&RUNTIME);
}
