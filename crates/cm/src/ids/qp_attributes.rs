//! An id's path, and the QP attributes that follow from its connection: `rdma_init_qp_attr`.

use super::IdEntry;
use super::addresses::{Route, wildcard_like};
use crate::protocol::{ACK_DELAY, ConnectRequest, State, UDP_QKEY};
use bnxt_re_backend::{Access, Gid, Mtu, Path, QpAttributes, QpState, Transport};
use bnxt_re_emulator::GidEntry;
use nix::errno::Errno;

/// The packet lifetime that Linux assumes for RoCE.
const DEFAULT_PACKET_LIFE: u8 = 16;

/// The path parameters that route resolution fixes. The REQ carries them to the passive side.
/// Times are exponents in 4.096 µs × 2ⁿ.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct PathParams {
    /// The path MTU.
    pub mtu: Mtu,
    /// The traffic class.
    pub traffic_class: u8,
    /// The packet lifetime.
    pub packet_life: u8,
    /// The QP's `timeout`, unless the id's option overrides it.
    pub ack_timeout: u8,
}

impl PathParams {
    /// The active side's parameters. The ACK timeout covers a round trip and the ACK delay.
    pub fn new(mtu: Mtu, traffic_class: u8, packet_life: u8) -> Self {
        let round_trip = packet_life.saturating_add(1).min(31);
        // The sum of two powers of two is rounded up only if they are close.
        let sum = round_trip.max(ACK_DELAY) + u8::from(round_trip.abs_diff(ACK_DELAY) <= 1);
        Self { mtu, traffic_class, packet_life, ack_timeout: sum.min(31) }
    }

    /// The parameters of a route that is resolved with these options.
    pub(super) fn resolved(mtu: Mtu, traffic_class: u8, ack_timeout: Option<u8>) -> Self {
        let asked = ack_timeout.and_then(|timeout| timeout.checked_sub(1));
        Self::new(mtu, traffic_class, asked.unwrap_or(DEFAULT_PACKET_LIFE))
    }

    /// The passive side's parameters.
    pub(super) fn requested(request: &ConnectRequest) -> Self {
        let ConnectRequest { mtu, traffic_class, .. } = *request;
        let ack_timeout = request.ack_timeout.max(1);
        Self { mtu, traffic_class, packet_life: ack_timeout - 1, ack_timeout }
    }
}

impl IdEntry {
    /// Maps any address of this host to the device's network address, or without one to the RoCE v2
    /// GID of its family. A program that looks up a path's or a datagram's GID must find it.
    fn gid_index(&self) -> Option<u8> {
        let address = self.source?.ip().to_canonical();
        let index = if address.is_ipv4() || self.nic.address.is_some() { 3 } else { 1 };
        (!address.is_unspecified()).then_some(index)
    }

    pub fn gid(&self) -> Option<Gid> {
        Some(GidEntry::table(self.nic.address)[usize::from(self.gid_index()?)].gid)
    }

    fn destination_gid(&self) -> Option<Gid> {
        self.destination.and(self.peer_gid.or_else(|| self.gid()))
    }

    pub fn path(&self) -> Option<Path> {
        let gid = self.destination_gid().filter(|_| self.state >= State::RouteResolved)?;
        let (source_index, traffic_class) = (self.gid_index()?, self.path_params.traffic_class);
        Some(Path { source_index: Some(source_index), traffic_class, ..Path::to(gid) })
    }

    pub fn route(&self) -> Route {
        Route {
            source: self.source,
            destination: self.destination.or(self.source.map(wildcard_like)),
            device: self.nic.device,
            gid: self.gid(),
            path: self.path(),
            path_params: self.path_params,
            destination_gid: self.destination_gid(),
        }
    }

    /// The attributes that move the local QP to `state`. Before a connection starts, and always
    /// for UD, Linux returns those for INIT whichever state is asked for.
    pub fn qp_attributes(&self, state: QpState) -> nix::Result<QpAttributes> {
        self.gid().ok_or(Errno::EINVAL)?;
        let (base, param) = (QpAttributes::to(state), &self.param);
        let on_port = QpAttributes { pkey_index: Some(0), port: Some(1), ..base };
        let knows_peer = (State::ReqReceived..=State::Established).contains(&self.state);
        Ok(match (self.transport, state) {
            (Transport::Ud, _) => QpAttributes { qkey: Some(UDP_QKEY), ..on_port },
            _ if self.state < State::ReqSent && self.state != State::Listening => {
                QpAttributes { access: Some(Access::empty()), ..on_port }
            }
            (Transport::Rc, QpState::Init) if knows_peer || self.state == State::ReqSent => {
                let serves_reads = param.responder_resources != 0;
                let access = if serves_reads { Access::REMOTE } else { Access::REMOTE_WRITE };
                QpAttributes { access: Some(access), ..on_port }
            }
            (Transport::Rc, QpState::Rtr) if knows_peer => QpAttributes {
                path: self.path(),
                path_mtu: Some(self.path_params.mtu),
                dest_qp: Some(param.qp),
                rq_psn: Some(self.receive_psn),
                max_dest_rd_atomic: Some(param.responder_resources),
                // The longest delay, 655 ms, as in Linux.
                min_rnr_timer: Some(0),
                ..base
            },
            (Transport::Rc, QpState::Rts) if knows_peer => QpAttributes {
                sq_psn: Some(self.send_psn),
                timeout: self.ack_timeout.or(Some(self.path_params.ack_timeout)),
                retry_count: Some(param.retry_count),
                rnr_retry: Some(param.rnr_retry),
                max_rd_atomic: Some(param.initiator_depth),
                ..base
            },
            _ => return Err(Errno::EINVAL),
        })
    }
}
