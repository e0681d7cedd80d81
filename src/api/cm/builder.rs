//! The settings of a connection, and how they combine with the peer's.

use super::failure::{Action, Failure};
use super::manager::Handle;
use crate::QueuePair;
use bnxt_re_backend::cm::Param;
use bnxt_re_backend::{Access, Error, OsContext, QpAttributes, QpState, Result, Transport, within};
use nix::errno::Errno;
use std::collections::VecDeque;
use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

/// Settings for [connecting](Self::connect) to an address, or for a [listener](Self::bind) and the
/// connections that it accepts.
#[derive(Clone, Debug)]
#[must_use = "call `connect` or `bind`"]
pub struct ConnectionBuilder {
    pub(super) private_data: Vec<u8>,
    pub(super) timeout: Duration,
    pub(super) source: Option<IpAddr>,
    access: Access,
    read_depth: u8,
    retry_count: u8,
    rnr_retry: u8,
    min_rnr_timer: u8,
    ack_timeout: Option<u8>,
}

impl Default for ConnectionBuilder {
    fn default() -> Self {
        let crate::ConnectOptions { access, retry_count, rnr_retry, min_rnr_timer, .. } =
            Default::default();
        Self {
            private_data: Vec::new(),
            timeout: Duration::from_secs(30),
            source: None,
            access,
            read_depth: u8::MAX,
            retry_count,
            rnr_retry,
            min_rnr_timer,
            ack_timeout: None,
        }
    }
}

impl ConnectionBuilder {
    /// Sends these bytes in the handshake: up to 56 from a client, and 196 from a server.
    pub fn private_data(self, bytes: &[u8]) -> Self {
        Self { private_data: bytes.into(), ..self }
    }

    /// Limits the handshake with each address or client. It is 30 seconds by default.
    pub fn timeout(self, timeout: Duration) -> Self {
        Self { timeout, ..self }
    }

    /// Connects from this address of the QP's device, and only to addresses of its IP version. By
    /// default the route chooses. A listener ignores it.
    ///
    /// On InfiniBand, give the port's IPoIB address if the route leads through another port.
    pub fn source(self, address: impl Into<IpAddr>) -> Self {
        Self { source: Some(address.into().to_canonical()), ..self }
    }

    /// Sets what the peer may do; everything by default. Each region has its own rights too.
    pub fn access(self, access: Access) -> Self {
        Self { access, ..self }
    }

    /// Limits the outstanding READs and atomics in each direction. The connection gets the least of
    /// this, the device's limit and what the peer offers.
    pub fn read_depth(self, read_depth: u8) -> Self {
        Self { read_depth, ..self }
    }

    /// Sets the retransmissions after a timeout, up to the default of 7. The client's value
    /// applies to both ends.
    pub fn retry_count(self, retry_count: u8) -> Self {
        Self { retry_count, ..self }
    }

    /// Sets how often the *peer* repeats a SEND for which this end has no receive. The default of 7
    /// means for ever.
    pub fn rnr_retry(self, rnr_retry: u8) -> Self {
        Self { rnr_retry, ..self }
    }

    /// Sets how long the peer waits before such a repeat. The default of 12 is 0.64 ms.
    pub fn min_rnr_timer(self, min_rnr_timer: u8) -> Self {
        Self { min_rnr_timer, ..self }
    }

    /// Sets this end's ACK timeout to 4.096 µs times two to this power. By default rdma_cm derives
    /// it from the path, which on RoCE gives about a second.
    pub fn ack_timeout(self, exponent: u8) -> Self {
        Self { ack_timeout: Some(exponent), ..self }
    }

    /// Refuses bad settings before any peer hears of them.
    pub(super) fn check(&self, private_data_limit: usize) -> Result<()> {
        check_private_data(&self.private_data, private_data_limit)?;
        within("retry_count", self.retry_count, 7_u8)?;
        within("rnr_retry", self.rnr_retry, 7_u8)?;
        within("min_rnr_timer", self.min_rnr_timer, 31_u8)?;
        within("ack_timeout", self.ack_timeout.unwrap_or(0), 31_u8)?;
        match self.timeout {
            Duration::ZERO => Err(Error::Invalid("a connection's timeout cannot be zero".into())),
            _ => Ok(()),
        }
    }

    /// What this end tells the peer. Its depths are no more than the peer's, if those are known.
    pub(super) fn offer(&self, qp: &QueuePair, peer: Option<&Param>) -> Param {
        let limit = qp.pd().device().queried_limits().max_rd_atomic;
        let own = u8::try_from(limit).unwrap_or(u8::MAX).min(self.read_depth);
        Param {
            qp: qp.number(),
            responder_resources: peer.map_or(own, |peer| peer.responder_resources.min(own)),
            initiator_depth: peer.map_or(own, |peer| peer.initiator_depth.min(own)),
            retry_count: self.retry_count,
            rnr_retry: self.rnr_retry,
            srq: qp.srq().is_some(),
            private_data: self.private_data.clone(),
        }
    }

    /// Takes a QP to RTS, with the path, the MTU, the PSNs and the retry counts of its handshake.
    /// A failure that the peer may have caused is an [`Error::Connection`].
    pub(super) fn make_ready(
        &self,
        qp: &mut QueuePair,
        handle: &Handle,
        agreed: &Param,
        action: Action,
    ) -> Result<()> {
        let table = handle.table()?;
        // All are fetched first, so that a peer that has given up leaves the QP as it was.
        let [init, rtr, rts] = [QpState::Init, QpState::Rtr, QpState::Rts].map(|state| {
            let attributes = table.channel.qp_attributes(handle.id, state);
            attributes.map_err(|errno| {
                table
                    .cause(handle.id, "rdma_init_qp_attr", errno)
                    .into_error(action, &handle.device)
            })
        });
        drop(table);
        let (init, rtr, rts) = (init?, rtr?, rts?);
        let served =
            if agreed.responder_resources == 0 { Access::REMOTE_WRITE } else { Access::REMOTE };
        qp.modify(&QpAttributes { access: Some(self.access & served), ..init })?;
        let refused = |error: Error| {
            Failure::Modify(Errno::from_raw(error.errno()), error.to_string())
                .into_error(action, &handle.device)
        };
        qp.modify(&QpAttributes {
            max_dest_rd_atomic: Some(agreed.responder_resources),
            // rdma_cm would choose 655 ms.
            min_rnr_timer: Some(self.min_rnr_timer),
            ..rtr
        })
        .map_err(refused)?;
        qp.modify(&QpAttributes {
            max_rd_atomic: Some(agreed.initiator_depth),
            timeout: self.ack_timeout.or(rts.timeout),
            ..rts
        })
        .map_err(refused)?;
        Ok(())
    }
}

pub(super) fn check_private_data(bytes: &[u8], limit: usize) -> Result<()> {
    within("the length of the private data", bytes.len() as u64, limit as u64)
}

/// Refuses a QP that cannot be connected.
pub(super) fn check_qp(qp: &QueuePair) -> Result<()> {
    match (qp.transport(), qp.state()?) {
        (Transport::Rc, QpState::Reset | QpState::Init) => Ok(()),
        (transport, state) => Err(Error::Invalid(format!(
            "QP {} is {transport} and in {state}, but a connection needs an RC QP in RESET or INIT",
            qp.number()
        ))),
    }
}

/// The addresses that a name has been resolved to, in the form that rdma_cm takes.
pub(super) fn candidates(
    resolved: std::io::Result<impl Iterator<Item = SocketAddr>>,
) -> Result<VecDeque<SocketAddr>> {
    let canonical = |mut address: SocketAddr| {
        address.set_ip(address.ip().to_canonical());
        address
    };
    let all: VecDeque<_> = resolved.in_order_to("resolve \"host:port\"")?.map(canonical).collect();
    if all.is_empty() { Err(Error::Invalid("no address was given".into())) } else { Ok(all) }
}
