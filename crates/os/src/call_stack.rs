//! The return addresses of a thread, taken with no allocation, so that a hook inside `free` can.

use arrayvec::ArrayVec;

/// Enough for the program's frames after our own, libibverbs's and the allocator's.
const DEPTH: usize = 64;

/// Return addresses, innermost first, and then zeros.
#[derive(Clone, Copy, Debug)]
pub struct CallStack([usize; DEPTH]);

impl CallStack {
    pub const EMPTY: Self = Self([0; DEPTH]);

    /// This thread's.
    #[inline(never)]
    pub fn capture() -> Self {
        let mut frames = ArrayVec::<usize, DEPTH>::new();
        // SAFETY: Linux's unwinder needs no lock of ours around it.
        unsafe {
            backtrace::trace_unsynchronized(|frame| frames.try_push(frame.ip().addr()).is_ok());
        }
        Self(std::array::from_fn(|at| frames.get(at).copied().unwrap_or(0)))
    }

    pub fn addresses(&self) -> impl Iterator<Item = usize> {
        self.0.iter().copied().take_while(|&address| address != 0)
    }
}
