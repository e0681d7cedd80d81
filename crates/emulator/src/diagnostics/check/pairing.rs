//! Whether the two ends of a connection agree, as the responder sees from a request.

use super::findings::{Findings, Mistake};
use crate::diagnostics::observer::Object;
use crate::qp::Qp;
use crate::transport::shm::Fragment;
use bnxt_re_backend::{QpNum, Transport};

pub fn check(qp: &Qp, fragment: &Fragment, findings: &mut Findings) {
    let (own, peer, tag) = (qp.number, QpNum(fragment.route.from()), fragment.tag);
    if tag.datagram() || !tag.first() || qp.check_open(Transport::Rc).is_err() || qp.peer() != peer
    {
        return;
    }
    let (mtu, peers_mtu) = (qp.rq.mtu.bytes(), 128 << tag.mtu());
    if mtu != peers_mtu {
        findings.error(Mistake::MtuMismatch, Object::Qp(own), || {
            format!(
                "QP {own} has a path MTU of {mtu}, and its peer, QP {peer}, of {peers_mtu}; any \
                 message of over {} bytes fails, so give both the same path_mtu",
                mtu.min(peers_mtu)
            )
        });
    }
    let Some((depth, outstanding)) = fragment.fetch_depth() else { return };
    let limit = qp.attributes.max_dest_rd_atomic.unwrap_or(0);
    if outstanding > limit {
        findings.error(Mistake::ReadDepthMismatch, Object::Qp(own), || {
            format!(
                "QP {own} has a max_dest_rd_atomic of {limit}, and its peer, QP {peer}, had \
                 {outstanding} READs and atomics outstanding; lower the peer's max_rd_atomic \
                 from {depth}, or a card will fail the connection"
            )
        });
    } else if depth > limit {
        findings.warning(Mistake::ReadDepthMismatch, Object::Qp(own), || {
            format!(
                "QP {own} has a max_dest_rd_atomic of {limit}, and its peer, QP {peer}, a \
                 max_rd_atomic of {depth}; a card fails the connection if the peer uses that depth"
            )
        });
    }
}
