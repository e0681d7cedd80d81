//! What a connection means for its QP.

use super::addresses::{Route, wildcard_like};
use super::agent::{End, State};
use super::message::{Request, UDP_QKEY};
use crate::GidEntry;
use bnxt_re_backend::{Access, Gid, Mtu, Path, QpAttributes, QpState, Transport, gid_of};
use nix::errno::Errno;

/// The device's `local_ca_ack_delay`, as Linux's driver gives it. Like the other times here, it is
/// the exponent in 4.096 µs × 2ⁿ.
pub const ACK_DELAY: u8 = 16;
/// The packet lifetime that Linux assumes for RoCE.
const DEFAULT_PACKET_LIFE: u8 = 16;

/// What is fixed when a route is resolved. A request brings the caller's to the listener.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PathTerms {
    /// The path MTU.
    pub mtu: Mtu,
    /// The traffic class.
    pub traffic_class: u8,
    /// How long a packet may be on its way.
    pub packet_life: u8,
    /// The QP's `timeout`, unless its own id has set one.
    pub ack_timeout: u8,
}

impl PathTerms {
    /// The caller's, whose timeout covers a round trip and the responder's delay.
    pub fn new(mtu: Mtu, traffic_class: u8, packet_life: u8) -> Self {
        let round_trip = packet_life.saturating_add(1).min(31);
        // The sum of two powers of two is rounded up only if they are close.
        let sum = round_trip.max(ACK_DELAY) + u8::from(round_trip.abs_diff(ACK_DELAY) <= 1);
        Self { mtu, traffic_class, packet_life, ack_timeout: sum.min(31) }
    }

    pub(super) fn resolved(mtu: Mtu, traffic_class: u8, ack_timeout: Option<u8>) -> Self {
        let asked = ack_timeout.and_then(|timeout| timeout.checked_sub(1));
        Self::new(mtu, traffic_class, asked.unwrap_or(DEFAULT_PACKET_LIFE))
    }

    pub(super) fn requested(&Request { mtu, traffic_class, ack_timeout, .. }: &Request) -> Self {
        let ack_timeout = ack_timeout.max(1);
        Self { mtu, traffic_class, packet_life: ack_timeout - 1, ack_timeout }
    }
}

impl<Peer> End<Peer> {
    /// Every address of this host stands for the device's own, or else for the port's RoCE v2 GID
    /// of its family. A program that looks a path's or a datagram's GID up in the table must find it.
    fn gid_index(&self) -> Option<u8> {
        let address = self.source?.ip().to_canonical();
        let index = if address.is_ipv4() || self.host.is_some() { 3 } else { 1 };
        (!address.is_unspecified()).then_some(index)
    }

    pub fn gid(&self) -> Option<Gid> {
        Some(GidEntry::table(self.host)[usize::from(self.gid_index()?)].gid)
    }

    fn destination_gid(&self) -> Option<Gid> {
        let address = self.destination?.ip();
        if self.is_remote { Some(gid_of(address)) } else { self.gid() }
    }

    pub fn path(&self) -> Option<Path> {
        let gid = self.destination_gid().filter(|_| self.state >= State::RouteResolved)?;
        let (source_index, traffic_class) = (self.gid_index()?, self.path_terms.traffic_class);
        Some(Path { source_index, traffic_class, ..Path::to(gid) })
    }

    pub fn route(&self) -> Route {
        Route {
            source: self.source,
            destination: self.destination.or(self.source.map(wildcard_like)),
            gid: self.gid(),
            path: self.path(),
            path_terms: self.path_terms,
            destination_gid: self.destination_gid(),
        }
    }

    /// The attributes that move this end's QP to `state`. Until there is a connection, and always
    /// for UD, Linux gives those of INIT whatever is asked.
    pub fn qp_attributes(&self, state: QpState) -> nix::Result<QpAttributes> {
        self.gid().ok_or(Errno::EINVAL)?;
        let (bare, terms) = (QpAttributes::to(state), &self.terms);
        let on_port = QpAttributes { pkey_index: Some(0), port: Some(1), ..bare };
        let knows_peer = (State::ReqReceived..=State::Established).contains(&self.state);
        Ok(match (self.transport, state) {
            (Transport::Ud, _) => QpAttributes { qkey: Some(UDP_QKEY), ..on_port },
            _ if self.state < State::ReqSent && self.state != State::Listening => {
                QpAttributes { access: Some(Access::empty()), ..on_port }
            }
            (Transport::Rc, QpState::Init) if knows_peer || self.state == State::ReqSent => {
                let serves_reads = terms.responder_resources != 0;
                let access = if serves_reads { Access::REMOTE } else { Access::REMOTE_WRITE };
                QpAttributes { access: Some(access), ..on_port }
            }
            (Transport::Rc, QpState::Rtr) if knows_peer => QpAttributes {
                path: self.path(),
                path_mtu: Some(self.path_terms.mtu),
                dest_qp: Some(terms.qp),
                rq_psn: Some(self.receive_psn),
                max_dest_rd_atomic: Some(terms.responder_resources),
                // The longest delay, 655 ms, as in Linux.
                min_rnr_timer: Some(0),
                ..bare
            },
            (Transport::Rc, QpState::Rts) if knows_peer => QpAttributes {
                sq_psn: Some(self.send_psn),
                timeout: self.ack_timeout.or(Some(self.path_terms.ack_timeout)),
                retry_count: Some(terms.retry_count),
                rnr_retry: Some(terms.rnr_retry),
                max_rd_atomic: Some(terms.initiator_depth),
                ..bare
            },
            _ => return Err(Errno::EINVAL),
        })
    }
}
