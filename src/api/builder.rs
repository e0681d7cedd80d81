//! Creating QPs.

use super::{CompletionQueue, ProtectionDomain, QueuePair, SharedReceiveQueue};
use bnxt_re_backend::{Capabilities, QpAttributes, QpState, Result, Transport};
use bnxt_re_driver::{Qp, QpConfig};

/// Settings for a QP, from which any number can be made.
///
/// By default a QP holds 128 sends and 128 receives, each of up to 6 buffers or 96 inline
/// bytes, and has a CQ of its own for both.
#[derive(Clone, Debug)]
#[must_use = "call `rc`, `ud` or `create` to make the QP"]
pub struct QpBuilder {
    pd: ProtectionDomain,
    capabilities: Capabilities,
    send_cq: Option<CompletionQueue>,
    recv_cq: Option<CompletionQueue>,
    srq: Option<SharedReceiveQueue>,
    signal_all: bool,
}

impl QpBuilder {
    pub(super) fn new(pd: ProtectionDomain) -> Self {
        let capabilities = Capabilities {
            max_send_wr: 128,
            max_recv_wr: 128,
            max_send_sge: 6,
            max_recv_sge: 6,
            max_inline: 96,
        };
        Self { pd, capabilities, send_cq: None, recv_cq: None, srq: None, signal_all: false }
    }

    /// Sets how many sends and how many receives can be outstanding.
    pub fn depth(mut self, sends: u32, receives: u32) -> Self {
        (self.capabilities.max_send_wr, self.capabilities.max_recv_wr) = (sends, receives);
        self
    }

    /// Sets all of the queue sizes and limits.
    pub fn capabilities(self, capabilities: Capabilities) -> Self {
        Self { capabilities, ..self }
    }

    /// Uses this CQ for both sends and receives.
    pub fn cq(self, cq: &CompletionQueue) -> Self {
        self.send_cq(cq).recv_cq(cq)
    }

    /// Uses this CQ for sends.
    pub fn send_cq(self, cq: &CompletionQueue) -> Self {
        Self { send_cq: Some(cq.clone()), ..self }
    }

    /// Uses this CQ for receives.
    pub fn recv_cq(self, cq: &CompletionQueue) -> Self {
        Self { recv_cq: Some(cq.clone()), ..self }
    }

    /// Takes receives from a shared queue.
    pub fn srq(self, srq: &SharedReceiveQueue) -> Self {
        Self { srq: Some(srq.clone()), ..self }
    }

    /// Signals every send, even one marked [`unsignalled`](crate::Request::unsignalled).
    pub fn signal_all(self) -> Self {
        Self { signal_all: true, ..self }
    }

    /// Makes an RC QP in INIT: it takes receives, and is ready to [`connect`](QueuePair::connect).
    pub fn rc(&self) -> Result<QueuePair> {
        let mut qp = self.create(Transport::Rc)?;
        qp.modify(&QpAttributes {
            access: Some(crate::Access::REMOTE),
            ..super::connect::to_init()
        })?;
        Ok(qp)
    }

    /// Makes a UD QP that is ready to send, and takes datagrams that carry `qkey`.
    pub fn ud(&self, qkey: u32) -> Result<QueuePair> {
        let mut qp = self.create(Transport::Ud)?;
        qp.modify(&QpAttributes { qkey: Some(qkey), ..super::connect::to_init() })?;
        qp.modify(&QpAttributes::to(QpState::Rtr))?;
        qp.modify(&QpAttributes { sq_psn: Some(0), ..QpAttributes::to(QpState::Rts) })?;
        Ok(qp)
    }

    /// Makes a QP in RESET, to be moved on with [`QueuePair::modify`].
    pub fn create(&self, transport: Transport) -> Result<QueuePair> {
        let (device, srq) = (self.pd.device(), self.srq.as_ref().map(|srq| srq.driver.clone()));
        let capabilities = self.capabilities.granted(device.profile(), srq.is_some())?;
        let (send_cq, recv_cq) = match (self.send_cq.clone(), self.recv_cq.clone()) {
            (Some(send_cq), Some(recv_cq)) => (send_cq, recv_cq),
            (send_cq, recv_cq) => {
                let receives = srq.as_ref().map_or(capabilities.max_recv_wr, |srq| srq.capacity());
                let own = device.create_cq(
                    capabilities.send_geometry(device.profile()).most_wqes() + receives + 1,
                )?;
                (send_cq.unwrap_or_else(|| own.clone()), recv_cq.unwrap_or(own))
            }
        };
        if !std::ptr::addr_eq(&**send_cq.driver().device(), &**device.nic()) {
            let reason = "a QP's CQs and its domain must be on one device";
            return Err(self.pd.refused("create_qp", crate::Error::Invalid(reason.into())));
        }
        let driver = Qp::create(QpConfig {
            pd: self.pd.id(),
            transport,
            capabilities,
            signal_all: self.signal_all,
            send_cq: send_cq.driver().clone(),
            recv_cq: recv_cq.driver().clone(),
            srq,
        })?;
        let (pd, srq) = (self.pd.clone(), self.srq.clone());
        let first_psn = bnxt_re_os::secret() as u32 >> 8;
        Ok(QueuePair { driver, first_psn, send_cq, recv_cq, srq, pd })
    }
}
