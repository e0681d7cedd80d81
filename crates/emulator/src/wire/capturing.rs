//! Which of the packets that arrive go into a capture.

use super::Way;
use crate::engine::Engine;
use crate::transport::roce::{Batch, Capture, Envelope, Header, Operation};

impl Engine {
    /// Adds them before they are served, so that no answer comes before its request there.
    /// `damaged` has the places of those with a wrong ICRC, in order.
    #[cold]
    pub(super) fn capture_arrivals(
        &self,
        capture: &Capture,
        inbox: &Batch,
        damaged: &[usize],
        is_remote: bool,
    ) {
        let kept = inbox.packets().enumerate().filter(|&(at, (&envelope, packet))| {
            !is_remote
                || damaged.binary_search(&at).is_err() && self.expects(envelope, packet)
                || capture.admits_stray(packet)
        });
        capture.record(kept.map(|(_, packet)| packet));
    }

    /// Whether a packet from the network comes from a QP's peer, or has a QP's Q_Key.
    fn expects(&self, envelope: Envelope, packet: &[u8]) -> bool {
        let Some((header, _)) = Header::decode(packet) else { return false };
        let home = self.cx.common.home(header.to.0).filter(|home| home.engine == self.index);
        home.map(|home| &self.qps[home.slot]).is_some_and(|qp| match header.operation {
            Operation::Datagram(_) => qp.attributes.qkey == Some(header.key.0),
            _ => qp.way_back(Way { envelope, is_remote: true }).is_some(),
        })
    }
}
