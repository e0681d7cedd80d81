//! Completion queues: polling, blocking, and waiting on a descriptor.

use super::backend::{ByBackend, on_either};
use super::emulated_cq::EmulatedCq;
use super::{Buffers, Completion, Device};
use bnxt_re_backend::{CqId, Result};
use bnxt_re_os::sync::tuning::LOOKS_PER_CLOCK;
use std::fmt;
use std::os::fd::BorrowedFd;
use std::sync::Arc;
use std::time::Duration;

/// A completion queue (CQ). Clones are handles to the same queue, and any thread may use one.
#[derive(Clone)]
pub struct CompletionQueue(
    pub(super) ByBackend<EmulatedCq, Arc<bnxt_re_verbs::Cq<Buffers>>>,
    #[cfg(feature = "tokio")] pub(super) super::awaiting::Registration,
);

impl CompletionQueue {
    pub(super) fn new(device: &Device, capacity: u32) -> Result<Self> {
        let cq = match &device.0 {
            ByBackend::Emulated(nic) => ByBackend::Emulated(EmulatedCq::new(nic, capacity)?),
            ByBackend::Verbs(real) => {
                ByBackend::Verbs(Arc::new(bnxt_re_verbs::Cq::create(&real.context, capacity)?))
            }
        };
        Ok(Self(
            cq,
            #[cfg(feature = "tokio")]
            Default::default(),
        ))
    }

    /// Its number, as events give it.
    pub fn id(&self) -> CqId {
        on_either!(&self.0, cq => cq.id())
    }

    /// How many unread completions it holds. More than that can overrun the CQ, and fail its QPs.
    pub fn capacity(&self) -> u32 {
        on_either!(&self.0, cq => cq.capacity())
    }

    /// Changes the capacity, keeping every unread completion.
    pub fn resize(&self, capacity: u32) -> Result<()> {
        on_either!(&self.0, cq => cq.resize(capacity))
    }

    /// Takes the next completion, if there is one. It fails if the queue has overrun, though a real device
    /// may report that only by [`CqError`](crate::AsyncEvent::CqError).
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub fn poll(&self) -> Result<Option<Completion>> {
        on_either!(&self.0, cq => cq.poll_one_into(Completion::new))
    }

    /// Appends up to `max` completions, and says how many.
    #[inline]
    pub fn poll_into(&self, completions: &mut Vec<Completion>, max: usize) -> Result<usize> {
        on_either!(&self.0, cq => cq.poll_cq(max, |polled| completions.push(Completion::new(polled))))
    }

    /// Takes the next completion, polling briefly and then sleeping. After `timeout` it fails
    /// with [`Error::TimedOut`](crate::Error::TimedOut); `Duration::MAX` waits for ever.
    pub fn wait(&self, timeout: Duration) -> Result<Completion> {
        (0..LOOKS_PER_CLOCK)
            .find_map(|_| self.poll().transpose())
            .unwrap_or_else(|| on_either!(&self.0, cq => cq.wait(timeout)).map(Completion::new))
    }

    /// The descriptor that [`Self::arm`] makes readable. Do not read from it.
    ///
    /// To await a completion: `poll`, and if that gives none, `arm` and `poll` again. If there is still
    /// none, wait until the descriptor is readable and start again. The `tokio` feature does so.
    pub fn descriptor(&self) -> Result<BorrowedFd<'_>> {
        on_either!(&self.0, cq => cq.descriptor())
    }

    /// Clears the descriptor, and makes it readable once at the next completion. If a completion is
    /// already unread, that happens at once.
    ///
    /// On the emulator, unless another of this thread's CQs has an event, the call first waits briefly
    /// for a completion, which spares the event loop a sleep. It yields the core, and while completions
    /// come in quick succession it spins for up to 100 µs.
    pub fn arm(&self) -> Result<()> {
        on_either!(&self.0, cq => cq.arm(false))
    }

    /// As [`Self::arm`], but only for a failure or a [solicited](crate::Request::solicited)
    /// message. On a real device, any completion that is already unread counts too.
    pub fn arm_solicited(&self) -> Result<()> {
        on_either!(&self.0, cq => cq.arm(true))
    }
}

impl fmt::Debug for CompletionQueue {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "CompletionQueue({})", self.id())
    }
}
