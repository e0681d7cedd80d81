//! What a QP's posting and polling ends share.

use super::handle::Handle;
use bnxt_re_backend::Side;
use bnxt_re_os::Barrier;
use bnxt_re_os::sync::{AtomicBool, AtomicU64};
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

pub struct Shared {
    pub handle: Handle,
    /// A running count of the send slots that polls have freed.
    pub freed_slots: AtomicU64,
    flushing: [AtomicBool; 2],
    /// Set while a side is flushing, and always if the barrier needs a real fence.
    in_doubt: [AtomicBool; 2],
    barrier: Barrier,
}

impl Shared {
    pub fn new(handle: Handle) -> Arc<Self> {
        let (freed_slots, flushing, in_doubt) = Default::default();
        let shared = Self { handle, freed_slots, flushing, in_doubt, barrier: Barrier::new() };
        shared.stop_flushing(Side::Send);
        shared.stop_flushing(Side::Receive);
        Arc::new(shared)
    }

    /// A quick test that is true whenever [`Self::is_flushing`] would be.
    #[inline(always)]
    pub fn may_be_flushing(&self, side: Side) -> bool {
        Barrier::free_half();
        self.in_doubt[side as usize].load(Relaxed)
    }

    /// A poster asks this after recording a request: either it sees the flush, or the flush
    /// sees its request.
    pub fn is_flushing(&self, side: Side) -> bool {
        self.barrier.light();
        self.flushing[side as usize].load(Acquire)
    }

    pub fn start_flushing(&self, side: Side) {
        self.in_doubt[side as usize].store(true, Relaxed);
        if !self.flushing[side as usize].swap(true, Release) {
            self.barrier.heavy_here();
        }
    }

    pub fn stop_flushing(&self, side: Side) {
        self.flushing[side as usize].store(false, Release);
        self.in_doubt[side as usize].store(!self.barrier.is_asymmetric(), Relaxed);
    }
}
