//! Checks, at the responder, that the two ends of a connection agree on path MTU and READ depth.

use super::Mistake;
use super::report::Findings;
use bnxt_re_backend::QpNum;
use bnxt_re_emulator::hooks::{Object, QpView};
use bnxt_re_emulator::transport::shm::Fragment;

pub fn check(qp: &QpView<'_>, fragment: &Fragment, findings: &mut Findings) {
    let (own, peer, tag) = (qp.number, QpNum(fragment.route.from()), fragment.tag);
    if tag.datagram() || !tag.first() || !qp.is_open() || qp.attributes.dest_qp != Some(peer) {
        return;
    }
    let (mtu, peer_mtu) = (qp.attributes.path_mtu.unwrap_or_default().bytes(), 128 << tag.mtu());
    if mtu != peer_mtu {
        findings.error(Mistake::MtuMismatch, Object::Qp(own), || {
            format!(
                "QP {own} has a path MTU of {mtu}, and its peer, QP {peer}, of {peer_mtu}; any \
                 message of over {} bytes fails, so give both the same path_mtu",
                mtu.min(peer_mtu)
            )
        });
    }
    let Some((depth, outstanding)) = fragment.rd_atomic_depth() else { return };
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
