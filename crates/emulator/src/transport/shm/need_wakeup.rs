//! The need-wakeup flag, by which one end of a link sleeps without missing the other's writes.

use bnxt_re_os::Barrier;
use bnxt_re_os::sync::{AtomicU64, fence};
use std::sync::atomic::Ordering::{Relaxed, SeqCst};

/// The reader needs no wake-up, but may go to sleep after an ordinary fence.
const AWAKE: u64 = 0;
/// The reader must be woken.
const ASLEEP: u64 = 2;
/// The reader needs no wake-up, and runs a heavy fence before it sleeps, so the writer needs no
/// fence.
const POLLING: u64 = 1;

/// A shared word by which a reader tells a writer whether it needs waking, like io_uring's
/// `IORING_SQ_NEED_WAKEUP`.
#[derive(Clone, Copy, Debug)]
pub struct NeedWakeup<'a>(pub(super) &'a AtomicU64);

impl NeedWakeup<'_> {
    /// Reader: announces that it is polling.
    pub fn announce_polling(self, barrier: Barrier) {
        self.0.store(if barrier.is_asymmetric() { POLLING } else { AWAKE }, Relaxed);
    }

    /// Reader: announces that it needs no wake-up, while the writer keeps its fence.
    pub fn announce_awake(self) {
        // A writer may be relying on the heavy fence that `POLLING` promises.
        _ = self.0.compare_exchange(ASLEEP, AWAKE, Relaxed, Relaxed);
    }

    /// Reader: asks to be woken, and returns whether [`Self::fence_before_sleep`] must be heavy. After that
    /// fence, the reader must check the ring once more.
    pub fn request_wakeup(self) -> bool {
        self.0.swap(ASLEEP, Relaxed) == POLLING
    }

    /// Reader: the fence between asking for wake-ups, on any number of links, and checking them
    /// again.
    pub fn fence_before_sleep(barrier: Barrier, heavy: bool) {
        if heavy { barrier.heavy_global() } else { fence(SeqCst) }
    }

    /// Writer, after a write: whether the reader is certain to see it.
    #[inline]
    pub fn is_polling(self, barrier: Barrier) -> bool {
        Barrier::light_asymmetric();
        // The reader's `membarrier` does not reach an unregistered writer, which needs its own
        // fence.
        self.0.load(Relaxed) & POLLING & u64::from(barrier.is_asymmetric()) != 0
    }

    /// Writer: whether a write would probably have to wake the reader.
    pub fn is_asleep(self) -> bool {
        self.0.load(Relaxed) == ASLEEP
    }

    /// Writer, after a write: whether this caller must wake the reader. Only one caller is told to.
    #[inline]
    pub fn needs_waking(self, barrier: Barrier) -> bool {
        !self.is_polling(barrier) && self.claim_wakeup()
    }

    #[cold]
    fn claim_wakeup(self) -> bool {
        fence(SeqCst);
        self.0.load(Relaxed) == ASLEEP
            && self.0.compare_exchange(ASLEEP, AWAKE, Relaxed, Relaxed).is_ok()
    }
}
