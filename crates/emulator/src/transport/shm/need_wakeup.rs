//! How one end of a lane sleeps without missing what the other end writes.

use bnxt_re_os::Barrier;
use bnxt_re_os::sync::{AtomicU64, fence};
use std::sync::atomic::Ordering::{Relaxed, SeqCst};

/// The reader will look without being woken, but may fall asleep after an ordinary fence.
const AWAKE: u64 = 0;
/// The reader must be woken.
const ASLEEP: u64 = 2;
/// The reader will look, and pays for the writer's fence too before it sleeps.
const POLLING: u64 = 1;

/// As [`AWAKE`], since a writer on this core has woken it.
fn woken_from(core: usize) -> u64 {
    (core as u64 + 1) << 2
}

/// A word by which a reader tells a writer whether it needs waking.
#[derive(Clone, Copy, Debug)]
pub struct NeedWakeup<'a>(&'a AtomicU64);

impl<'a> NeedWakeup<'a> {
    #[inline(always)]
    pub(super) fn new(word: &'a AtomicU64) -> Self {
        Self(word)
    }

    /// Reader: says that it is looking all the time.
    pub fn attend(self, barrier: Barrier) {
        self.0.store(if barrier.is_asymmetric() { POLLING } else { AWAKE }, Relaxed);
    }

    /// Reader: asks to be woken, and says whether [`Self::settle`] must be heavy. After that
    /// it must look once more.
    pub fn retire(self) -> bool {
        self.0.swap(ASLEEP, Relaxed) == POLLING
    }

    /// Reader: the fence between retiring from any number of lanes and looking at them again.
    pub fn settle(barrier: Barrier, heavy: bool) {
        if heavy { barrier.heavy_everywhere() } else { fence(SeqCst) }
    }

    /// Reader: whether the writer was on this core when it last woke it.
    pub fn was_woken_from(self, core: usize) -> bool {
        self.0.load(Relaxed) == woken_from(core)
    }

    /// Writer: after a write, whether the reader is sure to see it.
    #[inline(always)]
    pub fn is_polling(self, barrier: Barrier) -> bool {
        Barrier::free_half();
        // A writer that the reader's fence does not reach must make its own.
        self.0.load(Relaxed) & POLLING & u64::from(barrier.is_asymmetric()) != 0
    }

    /// Writer: whether a write would probably have to wake the reader.
    pub fn is_asleep(self) -> bool {
        self.0.load(Relaxed) == ASLEEP
    }

    /// Writer: after a write, whether it falls to this call to wake the reader.
    #[inline(always)]
    pub fn needs_waking(self, barrier: Barrier) -> bool {
        !self.is_polling(barrier) && self.rouse()
    }

    #[cold]
    fn rouse(self) -> bool {
        fence(SeqCst);
        let awake = || nix::sched::sched_getcpu().map_or(AWAKE, woken_from);
        self.0.load(Relaxed) == ASLEEP
            && self.0.compare_exchange(ASLEEP, awake(), Relaxed, Relaxed).is_ok()
    }
}
