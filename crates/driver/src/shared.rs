//! The state that a QP's posting thread shares with the thread that polls its CQ.

use super::handle::QpHandle;
use bnxt_re_backend::Side;
use bnxt_re_os::Barrier;
use bnxt_re_os::sync::{AtomicBool, AtomicU64};
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

pub struct QpShared {
    pub handle: QpHandle,
    /// A running count of the send slots that polls have freed.
    pub freed_slots: AtomicU64,
    flushing: [AtomicBool; 2],
    /// Set while a side is flushing. Always set if the kernel has no asymmetric fence.
    needs_check: [AtomicBool; 2],
    barrier: Barrier,
}

impl QpShared {
    pub fn new(handle: QpHandle) -> Arc<Self> {
        let (freed_slots, flushing, needs_check) = Default::default();
        let shared = Self { handle, freed_slots, flushing, needs_check, barrier: Barrier::new() };
        shared.stop_flushing(Side::Send);
        shared.stop_flushing(Side::Receive);
        Arc::new(shared)
    }

    /// A test with no fence, which is true whenever [`Self::is_flushing`] would be.
    #[inline]
    pub fn may_be_flushing(&self, side: Side) -> bool {
        Barrier::light_asymmetric();
        self.needs_check[side as usize].load(Relaxed)
    }

    /// A posting thread calls this after recording a request. Either it sees the flush, or the
    /// flush sees the request.
    pub fn is_flushing(&self, side: Side) -> bool {
        self.barrier.light();
        self.flushing[side as usize].load(Acquire)
    }

    pub fn start_flushing(&self, side: Side) {
        self.needs_check[side as usize].store(true, Relaxed);
        if !self.flushing[side as usize].swap(true, Release) {
            self.barrier.heavy_private();
        }
    }

    pub fn stop_flushing(&self, side: Side) {
        self.flushing[side as usize].store(false, Release);
        self.needs_check[side as usize].store(!self.barrier.is_asymmetric(), Relaxed);
    }
}
