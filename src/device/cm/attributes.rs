//! What a connection means for its QP.

use super::addresses::Route;
use super::agent::{End, State};
use super::message::UDP_QKEY;
use crate::control::{Access, Gid, Path, QpAttributes, QpState, Transport, gid_of};
use crate::device::GidEntry;
use nix::errno::Errno;

/// About half a second, as Linux has it for RoCE.
const DEFAULT_ACK_TIMEOUT: u8 = 17;

impl<Peer> End<Peer> {
    /// Every address of this host stands for the device's own, or else for the port's RoCE v2 GID
    /// of its family. A program that looks a path's or a datagram's GID up in the table must find it.
    fn gid_index(&self) -> Option<u8> {
        let address = self.source?.ip().to_canonical();
        let index = if address.is_ipv4() || self.host.is_some() { 3 } else { 1 };
        (!address.is_unspecified()).then_some(index)
    }

    fn gid(&self) -> Option<Gid> {
        Some(GidEntry::table(self.host)[usize::from(self.gid_index()?)].gid)
    }

    fn destination_gid(&self) -> Option<Gid> {
        let address = self.destination?.ip();
        if self.is_remote { Some(gid_of(address)) } else { self.gid() }
    }

    pub fn path(&self) -> Option<Path> {
        let gid = self.destination_gid().filter(|_| self.state >= State::RouteResolved)?;
        let (source_index, traffic_class) = (self.gid_index()?, self.traffic_class);
        Some(Path { source_index, traffic_class, ..Path::to(gid) })
    }

    pub fn ack_timeout(&self) -> u8 {
        self.ack_timeout.unwrap_or(DEFAULT_ACK_TIMEOUT)
    }

    pub fn route(&self) -> Route {
        let Self { source, destination, mtu, .. } = *self;
        let (ack_timeout, destination_gid) = (self.ack_timeout(), self.destination_gid());
        Route {
            source,
            destination,
            gid: self.gid(),
            path: self.path(),
            ack_timeout,
            mtu,
            destination_gid,
        }
    }

    /// The attributes that move this end's QP to `state`.
    pub fn qp_attributes(&self, state: QpState) -> nix::Result<QpAttributes> {
        self.gid().ok_or(Errno::EINVAL)?;
        let (bare, terms) = (QpAttributes::to(state), &self.terms);
        let on_port = QpAttributes { pkey_index: Some(0), port: Some(1), ..bare };
        let knows_peer = (State::ReqReceived..=State::Established).contains(&self.state);
        Ok(match (self.transport, state) {
            (Transport::Ud, QpState::Init) => QpAttributes { qkey: Some(UDP_QKEY), ..on_port },
            (Transport::Ud, QpState::Rtr) => bare,
            (Transport::Ud, QpState::Rts) => QpAttributes { sq_psn: Some(0), ..bare },
            (Transport::Rc, QpState::Init) if self.state <= State::Established => {
                let access = match terms.responder_resources {
                    _ if self.state < State::ReqSent => Access::empty(),
                    0 => Access::REMOTE_WRITE,
                    _ => Access::REMOTE,
                };
                QpAttributes { access: Some(access), ..on_port }
            }
            (Transport::Rc, QpState::Rtr) if knows_peer => QpAttributes {
                path: self.path(),
                path_mtu: Some(self.mtu),
                dest_qp: Some(terms.qp),
                rq_psn: Some(self.receive_psn),
                max_dest_rd_atomic: Some(terms.responder_resources),
                // The longest delay, 655 ms, as in Linux.
                min_rnr_timer: Some(0),
                ..bare
            },
            (Transport::Rc, QpState::Rts) if knows_peer => QpAttributes {
                sq_psn: Some(self.send_psn),
                timeout: Some(self.ack_timeout()),
                retry_count: Some(terms.retry_count),
                rnr_retry: Some(terms.rnr_retry),
                max_rd_atomic: Some(terms.initiator_depth),
                ..bare
            },
            _ => return Err(Errno::EINVAL),
        })
    }
}
