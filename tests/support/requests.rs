//! Requests and state changes that several tests build.

use bnxt_re::*;

#[derive(Clone, Copy, Debug)]
pub enum OneSided {
    Write,
    Read,
    Add,
}

impl OneSided {
    pub const ALL: [(Self, Access); 3] = [
        (Self::Write, Access::REMOTE_WRITE),
        (Self::Read, Access::REMOTE_READ),
        (Self::Add, Access::REMOTE_ATOMIC),
    ];

    /// A request for 8 bytes, which changes zeroed memory unless it is a READ.
    pub fn at(self, pd: &ProtectionDomain, at: RemoteAddress) -> Request<Buffer> {
        self.with(pd.buffer_from(&[1; 8]).unwrap(), at)
    }

    pub fn with(self, data: Buffer, at: RemoteAddress) -> Request<Buffer> {
        match self {
            Self::Write => Request::write(data, at),
            Self::Read => Request::read(data, at),
            Self::Add => Request::fetch_add(data, at, 1),
        }
    }
}

pub fn to_rtr(peer: Endpoint, mtu: Mtu) -> QpAttributes {
    QpAttributes {
        path: Some(Path::to(peer.gid)),
        path_mtu: Some(mtu),
        dest_qp: Some(peer.qp),
        rq_psn: Some(peer.psn),
        max_dest_rd_atomic: Some(3),
        min_rnr_timer: Some(5),
        ..QpAttributes::to(QpState::Rtr)
    }
}

pub fn to_rts(psn: u32) -> QpAttributes {
    QpAttributes {
        sq_psn: Some(psn),
        timeout: Some(13),
        retry_count: Some(6),
        rnr_retry: Some(7),
        max_rd_atomic: Some(2),
        ..QpAttributes::to(QpState::Rts)
    }
}
