//! A store-load fence whose cost falls on one side.
//!
//! Where one party stores then loads on every message and the other does so rarely, the first
//! only restrains the compiler and the second has the kernel fence every running thread.

use super::sync::{fence, free_fence};
use nix::libc;
use std::sync::atomic::Ordering::SeqCst;

const GLOBAL_EXPEDITED: libc::c_int = 1 << 1;
const REGISTER_GLOBAL_EXPEDITED: libc::c_int = 1 << 2;
const PRIVATE_EXPEDITED: libc::c_int = 1 << 3;
const REGISTER_PRIVATE_EXPEDITED: libc::c_int = 1 << 4;

/// The two halves of a fence. Where `membarrier` is refused, both are ordinary fences.
#[derive(Clone, Copy, Debug)]
pub struct Barrier {
    asymmetric: bool,
}

impl Barrier {
    /// Ordinary fences on both sides.
    pub const EVEN: Self = Self { asymmetric: false };

    /// Enrols this process with the kernel.
    pub fn new() -> Self {
        let asymmetric = cfg!(loom)
            || membarrier(REGISTER_PRIVATE_EXPEDITED) && membarrier(REGISTER_GLOBAL_EXPEDITED);
        Self { asymmetric }
    }

    /// Whether [`Self::light`] is free, and the heavy halves make up for it.
    #[inline(always)]
    pub fn is_asymmetric(self) -> bool {
        self.asymmetric
    }

    /// The barrier to use towards a process whose own is, or is not, lopsided.
    pub fn towards(self, peer_is_asymmetric: bool) -> Self {
        Self { asymmetric: self.asymmetric && peer_is_asymmetric }
    }

    /// The frequent side.
    #[inline(always)]
    pub fn light(self) {
        if self.asymmetric { Self::free_half() } else { fence(SeqCst) }
    }

    /// The frequent side, for a caller that knows the barrier to be lopsided.
    #[inline(always)]
    pub fn free_half() {
        free_fence();
    }

    /// The rare side, against threads of this process.
    pub fn heavy_here(self) {
        self.heavy(PRIVATE_EXPEDITED);
    }

    /// The rare side, against threads of every enrolled process.
    pub fn heavy_everywhere(self) {
        self.heavy(GLOBAL_EXPEDITED);
    }

    fn heavy(self, command: libc::c_int) {
        fence(SeqCst);
        if self.asymmetric && !cfg!(loom) && !membarrier(command) {
            // A sandbox has closed since enrolment. No store stays buffered for this long.
            super::uncancelled(|| std::thread::sleep(std::time::Duration::from_millis(10)));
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
