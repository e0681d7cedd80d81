//! Shared receive queues.

use super::backend::{ByBackend, on_either};
use super::{Buffers, ProtectionDomain};
use bnxt_re_backend::{Result, SrqId};
use bnxt_re_driver::Srq;
use std::fmt;
use std::sync::Arc;

/// A shared receive queue (SRQ), from which several QPs take receives. Clones are handles to the
/// same queue.
#[derive(Clone)]
pub struct SharedReceiveQueue {
    pub(super) driver: ByBackend<Arc<Srq<Buffers>>, Arc<bnxt_re_verbs::Srq<Buffers>>>,
    _pd: ProtectionDomain,
}

impl ProtectionDomain {
    /// A queue for `depth` receives of up to `max_sge` buffers each. QPs join it through
    /// [`QpBuilder::srq`](crate::QpBuilder::srq).
    pub fn srq(&self, depth: u32, max_sge: u32) -> Result<SharedReceiveQueue> {
        let driver = match self.backend() {
            ByBackend::Emulated(pd) => {
                ByBackend::Emulated(Srq::create(pd.nic.clone(), pd.id, depth, max_sge)?.into())
            }
            ByBackend::Verbs(pd) => {
                ByBackend::Verbs(bnxt_re_verbs::Srq::create(pd, depth, max_sge)?.into())
            }
        };
        Ok(SharedReceiveQueue { driver, _pd: self.clone() })
    }
}

impl SharedReceiveQueue {
    /// Its number, as events give it.
    pub fn id(&self) -> SrqId {
        on_either!(&self.driver, srq => srq.id())
    }

    /// Asks for one [`SrqLimitReached`](crate::AsyncEvent::SrqLimitReached) when a message
    /// leaves fewer than `limit` receives.
    pub fn set_limit(&self, limit: u32) -> Result<()> {
        on_either!(&self.driver, srq => srq.set_limit(limit))
    }

    /// The limit, which is 0 once its event has been raised.
    pub fn limit(&self) -> Result<u32> {
        on_either!(&self.driver, srq => srq.limit())
    }
}

impl fmt::Debug for SharedReceiveQueue {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "SharedReceiveQueue({})", self.id())
    }
}
