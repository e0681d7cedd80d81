//! Backtraces captured without allocating, so that a hook inside `free` can take one.
//!
//! The checker recognises our own frames by this file's name.

/// Enough for the program's frames after ours, libibverbs's and the allocator's.
const DEPTH: usize = 64;

/// Return addresses, innermost first, and then zeros.
#[derive(Clone, Copy, Debug)]
pub struct CallStack([usize; DEPTH]);

impl CallStack {
    /// A stack with no frames.
    pub const EMPTY: Self = Self([0; DEPTH]);

    /// The calling thread's stack. It is empty without the `backtrace` feature.
    #[inline(never)]
    #[cfg_attr(not(feature = "backtrace"), expect(unused))]
    pub fn capture() -> Self {
        let mut frames = [0; DEPTH];
        let mut slots = frames.iter_mut();
        let mut record = |address| slots.next().map(|slot| *slot = address).is_some();
        #[cfg(feature = "backtrace")]
        // SAFETY: the unwinder on Linux is thread-safe.
        unsafe {
            backtrace::trace_unsynchronized(|frame| record(frame.ip().addr()))
        };
        Self(frames)
    }

    /// The return addresses, innermost first.
    pub fn addresses(&self) -> impl Iterator<Item = usize> {
        self.0.iter().copied().take_while(|&address| address != 0)
    }
}
