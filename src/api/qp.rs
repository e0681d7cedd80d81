//! Queue pairs and their states. The posting calls are in `raw`.

use super::backend::{ByBackend, on_either};
use super::{Buffers, CompletionQueue, ProtectionDomain, SharedReceiveQueue};
use bnxt_re_backend::{Capabilities, QpAttributes, QpNum, QpState, Result, Transport};
use bnxt_re_driver::{Qp, SendChain};
use std::fmt;

/// A queue pair (QP), either RC or UD. [`ProtectionDomain::qp`] makes one.
///
/// Dropping it destroys the QP, and then frees the buffers of its outstanding requests.
pub struct QueuePair {
    // The connection ends first, and the QP is destroyed before its CQs, SRQ and PD.
    #[cfg(feature = "cm")]
    pub(super) attachment: Option<super::cm::Attachment>,
    pub(super) driver: ByBackend<Qp<Buffers>, bnxt_re_verbs::Qp<Buffers>>,
    #[cfg(feature = "tokio")]
    pub(super) unclaimed: super::awaiting::UnclaimedCompletions,
    pub(super) first_psn: u32,
    pub(super) send_cq: CompletionQueue,
    pub(super) recv_cq: CompletionQueue,
    pub(super) srq: Option<SharedReceiveQueue>,
    pub(super) pd: ProtectionDomain,
}

impl QueuePair {
    /// Its number, which no other QP on its device or fabric has.
    #[inline]
    pub fn number(&self) -> QpNum {
        on_either!(&self.driver, qp => qp.number())
    }

    /// RC or UD.
    pub fn transport(&self) -> Transport {
        on_either!(&self.driver, qp => qp.config().transport)
    }

    /// Its queue sizes and limits, as granted.
    pub fn capabilities(&self) -> Capabilities {
        on_either!(&self.driver, qp => qp.config().capabilities)
    }

    /// Its protection domain.
    pub fn pd(&self) -> &ProtectionDomain {
        &self.pd
    }

    /// The CQ for its sends.
    #[inline]
    pub fn send_cq(&self) -> &CompletionQueue {
        &self.send_cq
    }

    /// The CQ for its receives. By default that is also the CQ for its sends.
    #[inline]
    pub fn recv_cq(&self) -> &CompletionQueue {
        &self.recv_cq
    }

    /// The shared queue that its receives come from, if any.
    pub fn srq(&self) -> Option<&SharedReceiveQueue> {
        self.srq.as_ref()
    }

    /// Starts a chain of requests, which one doorbell announces when it is dropped.
    #[inline]
    pub fn chain(&mut self) -> Chain<'_> {
        Chain(match &mut self.driver {
            ByBackend::Emulated(qp) => ByBackend::Emulated(qp.send.chain()),
            ByBackend::Verbs(qp) => ByBackend::Verbs(qp.chain()),
        })
    }

    /// Its attributes, as the device has them now.
    pub fn query(&self) -> Result<QpAttributes> {
        on_either!(&self.driver, qp => qp.query())
    }

    /// Its state. A failure changes it with no call from the program.
    pub fn state(&self) -> Result<QpState> {
        Ok(self.query()?.state.unwrap_or_default())
    }

    /// Changes its state or attributes, by the rules of verbs. A refusal changes nothing.
    ///
    /// A move to [`QpState::Error`] flushes every request. A move to [`QpState::Reset`]
    /// discards them and their unread completions, and returns their buffers. It also ends a
    /// connection that was made by address.
    pub fn modify(&mut self, change: &QpAttributes) -> Result<Buffers> {
        #[cfg(feature = "cm")]
        if change.state == Some(QpState::Reset) && self.attachment.is_some() {
            bnxt_re_backend::check_transition(self.transport(), self.state()?, change)?;
            self.attachment = None;
        }
        let buffers = on_either!(&mut self.driver, qp => qp.modify(change))?;
        #[cfg(feature = "tokio")]
        if change.state == Some(QpState::Reset) {
            return Ok(self.unclaimed.discard(buffers));
        }
        Ok(buffers)
    }

    /// Destroys it, and returns the buffers of the requests whose completions were not polled.
    pub fn destroy(self) -> Buffers {
        #[cfg(feature = "cm")]
        drop(self.attachment);
        let buffers = on_either!(self.driver, qp => qp.destroy());
        #[cfg(feature = "tokio")]
        let buffers = self.unclaimed.discard(buffers);
        #[allow(clippy::let_and_return)] // It is so only without that feature.
        buffers
    }
}

impl fmt::Debug for QueuePair {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "QueuePair({} {})", self.transport(), self.number())
    }
}

/// Requests that share a doorbell, which rings when this is dropped.
///
/// If the chain is leaked, its requests wait for the next doorbell. The QP cannot be reset while a
/// chain exists:
///
/// ```compile_fail,E0499
/// # use bnxt_re::*;
/// # let (mut qp, _) = Device::private()?.alloc_pd()?.connected_pair()?;
/// let mut chain = qp.chain();
/// qp.modify(&QpAttributes::to(QpState::Reset))?;
/// chain.post_send(Request::send(()))?;
/// # Ok::<(), Error>(())
/// ```
pub struct Chain<'a>(
    pub(super) ByBackend<SendChain<'a, Buffers>, bnxt_re_verbs::SendChain<'a, Buffers>>,
);

impl Chain<'_> {
    /// How many requests have been accepted, which is also the index of one just refused.
    pub fn accepted(&self) -> usize {
        on_either!(&self.0, chain => chain.accepted())
    }
}
