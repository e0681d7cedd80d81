//! Creating QPs.

use super::backend::{ByBackend, on_either};
use super::domain::EmulatedPd;
use super::{Buffers, CompletionQueue, ProtectionDomain, QueuePair, SharedReceiveQueue};
use bnxt_re_backend::{Capabilities, Error, QpAttributes, QpState, Result, Transport, within};
use bnxt_re_driver::{Qp, QpConfig};
use bnxt_re_verbs as verbs;
use nix::libc::EINVAL;
use std::sync::Arc;

/// Settings for a QP, from which any number can be made.
///
/// By default a QP holds 128 sends and 128 receives, each of up to 6 buffers or 96 inline
/// bytes, and has a CQ of its own for both. A device that takes fewer buffers or bytes gives what it can.
#[derive(Clone, Debug)]
#[must_use = "call `rc`, `ud` or `create` to make the QP"]
pub struct QpBuilder {
    pd: ProtectionDomain,
    capabilities: Capabilities,
    send_cq: Option<CompletionQueue>,
    recv_cq: Option<CompletionQueue>,
    srq: Option<SharedReceiveQueue>,
    signal_all: bool,
    /// Whether the program has left the size of requests to the builder.
    has_default_sizes: bool,
}

impl QpBuilder {
    pub(super) fn new(pd: ProtectionDomain) -> Self {
        let max_sge = pd.device().queried_limits().max_sge.min(6);
        let capabilities = Capabilities {
            max_send_wr: 128,
            max_recv_wr: 128,
            max_send_sge: max_sge,
            max_recv_sge: max_sge,
            max_inline: 96,
        };
        let (send_cq, recv_cq, srq, signal_all) = Default::default();
        Self { pd, capabilities, send_cq, recv_cq, srq, signal_all, has_default_sizes: true }
    }

    /// Sets how many sends and how many receives can be outstanding.
    pub fn depth(mut self, sends: u32, receives: u32) -> Self {
        (self.capabilities.max_send_wr, self.capabilities.max_recv_wr) = (sends, receives);
        self
    }

    /// Sets all of the queue sizes and limits.
    pub fn capabilities(self, capabilities: Capabilities) -> Self {
        Self { capabilities, has_default_sizes: false, ..self }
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
        qp.init(crate::Access::REMOTE)?;
        Ok(qp)
    }

    /// Makes a UD QP that is ready to send, and takes datagrams that carry `qkey`.
    pub fn ud(&self, qkey: u32) -> Result<QueuePair> {
        let mut qp = self.create(Transport::Ud)?;
        qp.modify(&QpAttributes { qkey: Some(qkey), ..qp.to_init() })?;
        qp.modify(&QpAttributes::to(QpState::Rtr))?;
        qp.modify(&QpAttributes { sq_psn: Some(0), ..QpAttributes::to(QpState::Rts) })?;
        Ok(qp)
    }

    /// Makes a QP in RESET, to be moved on with [`QueuePair::modify`].
    pub fn create(&self, transport: Transport) -> Result<QueuePair> {
        let (send_cq, recv_cq) = match (self.send_cq.clone(), self.recv_cq.clone()) {
            (Some(send_cq), Some(recv_cq)) => (send_cq, recv_cq),
            (send_cq, recv_cq) => {
                let own = self.pd.device().create_cq(self.most_completions()?)?;
                (send_cq.unwrap_or_else(|| own.clone()), recv_cq.unwrap_or(own))
            }
        };
        let driver = match self.pd.backend() {
            ByBackend::Emulated(pd) => {
                ByBackend::Emulated(self.emulated(pd, transport, [&send_cq, &recv_cq])?)
            }
            ByBackend::Verbs(pd) => {
                ByBackend::Verbs(self.real(pd, transport, [&send_cq, &recv_cq])?)
            }
        };
        let (pd, srq) = (self.pd.clone(), self.srq.clone());
        let first_psn = bnxt_re_os::secret() as u32 >> 8;
        Ok(QueuePair {
            #[cfg(feature = "cm")]
            attachment: None,
            #[cfg(feature = "tokio")]
            unclaimed: super::awaiting::UnclaimedCompletions::new(
                on_either!(&driver, qp => qp.number()),
                [&send_cq, &recv_cq],
            ),
            driver,
            first_psn,
            send_cq,
            recv_cq,
            srq,
            pd,
        })
    }

    /// The size of a CQ that one such QP cannot overrun.
    fn most_completions(&self) -> Result<u32> {
        let (asked, srq) = (self.capabilities, self.srq.as_ref());
        let sends = match self.pd.device().profile() {
            Ok(profile) => {
                asked.granted(profile, srq.is_some())?.send_geometry(profile).most_wqes()
            }
            Err(_) => {
                Capabilities { max_inline: 0, ..asked }
                    .check(&self.pd.device().queried_limits())?;
                asked.max_send_wr
            }
        };
        Ok(sends
            + srq.map_or(asked.max_recv_wr, |it| on_either!(&it.driver, srq => srq.capacity()))
            + 1)
    }

    fn on_another_device(&self) -> Error {
        let reason = "a QP's CQs, SRQ and domain must be on one device";
        self.pd.refused("create_qp", Error::Invalid(reason.into()))
    }

    fn emulated(
        &self,
        pd: &EmulatedPd,
        transport: Transport,
        cqs: [&CompletionQueue; 2],
    ) -> Result<Qp<Buffers>> {
        let [send_cq, recv_cq] = cqs.map(|cq| match &cq.0 {
            ByBackend::Emulated(cq) if std::ptr::addr_eq(&**cq.device(), &*pd.nic) => {
                Ok(cq.driver.clone())
            }
            _ => Err(self.on_another_device()),
        });
        let srq = self.srq.as_ref().map(|srq| match &srq.driver {
            ByBackend::Emulated(srq) => Ok(srq.clone()),
            ByBackend::Verbs(_) => Err(self.on_another_device()),
        });
        Qp::create(QpConfig {
            pd: pd.id,
            transport,
            capabilities: self.capabilities,
            signal_all: self.signal_all,
            send_cq: send_cq?,
            recv_cq: recv_cq?,
            srq: srq.transpose()?,
        })
    }

    fn real(
        &self,
        pd: &Arc<verbs::Pd>,
        transport: Transport,
        cqs: [&CompletionQueue; 2],
    ) -> Result<verbs::Qp<Buffers>> {
        let create = |capabilities| {
            let [send_cq, recv_cq] =
                cqs.map(|cq| cq.0.verbs().cloned().ok_or_else(|| self.on_another_device()));
            let srq = self
                .srq
                .as_ref()
                .map(|srq| srq.driver.verbs().ok_or_else(|| self.on_another_device()));
            verbs::Qp::create(verbs::QpConfig {
                pd: pd.clone(),
                transport,
                capabilities,
                signal_all: self.signal_all,
                send_cq: send_cq?,
                recv_cq: recv_cq?,
                srq: srq.transpose()?.cloned(),
            })
        };
        create(self.capabilities).or_else(|error| {
            let is_too_large = |&limit: &u32| limit < self.capabilities.max_inline;
            let limit = (error.errno() == EINVAL).then(|| self.pd.device().limits().max_inline);
            match limit.filter(is_too_large) {
                Some(max_inline) if self.has_default_sizes => {
                    create(Capabilities { max_inline, ..self.capabilities })
                }
                Some(limit) => {
                    within("max_inline_data", self.capabilities.max_inline, limit).and(Err(error))
                }
                None => Err(error),
            }
        })
    }
}
