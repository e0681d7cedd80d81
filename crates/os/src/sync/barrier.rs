//! An asymmetric store-load fence, built on `membarrier(2)`.
//!
//! One side stores and then loads for every message, and the other side does so rarely. The
//! frequent (light) side uses only a compiler fence. The rare (heavy) side has the kernel fence
//! every running thread.

use super::fence;
use crate::process::cancellation::uncancelled;
use nix::libc::{
    self, MEMBARRIER_CMD_GLOBAL_EXPEDITED, MEMBARRIER_CMD_PRIVATE_EXPEDITED,
    MEMBARRIER_CMD_REGISTER_GLOBAL_EXPEDITED, MEMBARRIER_CMD_REGISTER_PRIVATE_EXPEDITED,
};
use std::sync::atomic::{Ordering::SeqCst, compiler_fence};

#[cfg(loom)]
std::thread_local! {
    /// Whether the loom model runs a heavy fence. All of a model's threads share one real thread.
    pub static MODEL_HAS_HEAVY_FENCE: std::cell::Cell<bool> = const { std::cell::Cell::new(true) };
}

/// The light and heavy sides of an asymmetric fence. Where `membarrier` is refused, both are
/// ordinary fences.
#[derive(Clone, Copy, Debug)]
pub struct Barrier {
    asymmetric: bool,
}

impl Barrier {
    /// Ordinary fences on both sides.
    pub const EVEN: Self = Self { asymmetric: false };

    /// Registers this process for expedited `membarrier`.
    pub fn new() -> Self {
        let asymmetric = cfg!(loom)
            || membarrier(MEMBARRIER_CMD_REGISTER_PRIVATE_EXPEDITED)
                && membarrier(MEMBARRIER_CMD_REGISTER_GLOBAL_EXPEDITED);
        Self { asymmetric }
    }

    /// Whether [`Self::light`] is only a compiler fence.
    #[inline]
    pub fn is_asymmetric(self) -> bool {
        self.asymmetric
    }

    /// The fence to use with another process. It is asymmetric only if both processes' fences are.
    pub fn towards(self, peer_is_asymmetric: bool) -> Self {
        Self { asymmetric: self.asymmetric && peer_is_asymmetric }
    }

    /// The frequent side's fence.
    #[inline]
    pub fn light(self) {
        if self.asymmetric { Self::light_asymmetric() } else { fence(SeqCst) }
    }

    /// [`Self::light`], for a caller that knows that the fence is asymmetric.
    #[inline]
    pub fn light_asymmetric() {
        // loom has no `membarrier`, so a full fence models it, unless no heavy side will run.
        #[cfg(loom)]
        MODEL_HAS_HEAVY_FENCE.get().then(|| fence(SeqCst));
        compiler_fence(SeqCst);
    }

    /// The rare side's fence, against the threads of this process.
    pub fn heavy_private(self) {
        self.heavy(MEMBARRIER_CMD_PRIVATE_EXPEDITED);
    }

    /// The rare side's fence, against the threads of every registered process.
    pub fn heavy_global(self) {
        self.heavy(MEMBARRIER_CMD_GLOBAL_EXPEDITED);
    }

    fn heavy(self, command: libc::c_int) {
        fence(SeqCst);
        if self.asymmetric && !cfg!(loom) && !membarrier(command) {
            // A seccomp filter was installed after registration. Store buffers drain well within
            // this sleep.
            uncancelled(|| std::thread::sleep(std::time::Duration::from_millis(10)));
        }
    }
}

impl Default for Barrier {
    fn default() -> Self {
        Self::new()
    }
}

fn membarrier(command: libc::c_int) -> bool {
    // SAFETY: the call takes no pointers.
    unsafe { libc::syscall(libc::SYS_membarrier, command, 0, 0) == 0 }
}
