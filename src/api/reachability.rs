//! Why a peer does not answer datagrams.
//!
//! UD reports no loss, so on a real NIC only a timeout shows that a peer is unreachable. The
//! emulator often knows the reason at once. `None` from these queries proves nothing.

use super::Device;
use bnxt_re_backend::{Cause, Gid, QpNum, Refusal};
use std::time::Instant;

impl Device {
    /// Why a recent datagram from the local QP `from` to the QP `to` at `gid` could never arrive:
    /// there is no route, or that QP or its process is gone. `None` means that it is not known.
    pub fn peer_absence(&self, from: QpNum, gid: Gid, to: QpNum) -> Option<Refusal> {
        let is_absence = |refusal| match refusal {
            Refusal::NoRoute(unrouted) => unrouted == gid,
            Refusal::NoSuchQp | Refusal::PeerGone => self.is_local(gid),
            _ => false,
        };
        self.incidents().ok()?.iter().find_map(|incident| match *incident.cause {
            Cause::Dropped { from: source, to: target, refusal }
                if (source, target) == (from, to) && is_absence(refusal) =>
            {
                Some(refusal)
            }
            _ => None,
        })
    }

    /// The lack of descriptors or memory, at either end, that has prevented a link with the device
    /// of the QP `peer` at `gid` since the given time. Such a peer otherwise only seems slow.
    ///
    /// With no `peer`, it gives the shortage for which this device has declined a link, whose
    /// origin it could not learn. Other hosts need no link, so their `gid` gives `None`.
    pub fn link_shortage(&self, gid: Gid, peer: Option<QpNum>, since: Instant) -> Option<Refusal> {
        self.nic("links").ok().filter(|_| self.is_local(gid))?.link_failure(peer, since)
    }

    /// Whether `gid` is on this host. QP numbers on other hosts mean nothing to this device.
    fn is_local(&self, gid: Gid) -> bool {
        let is_loopback = |gid: Gid| gid.to_canonical().is_loopback();
        gid == self.gid() || is_loopback(gid) && !is_loopback(self.gid())
    }
}
