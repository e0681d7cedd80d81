//! Offering, accepting and revoking direct access: direct mappings and cross-memory writes.

use super::Engine;
use crate::links::{Inbound, Issued};
use crate::qp::{Context, Qp};
use crate::transport::shm::{
    CrossMemoryOffer, CrossMemoryRequest, Fragment, MappingOffer, Message,
};
use bnxt_re_backend::{Access, Key, QpNum};
use std::fs::File;
use std::os::fd::AsFd;

/// After a one-sided fragment has been served: offers a direct mapping, if its region is shared.
#[inline(never)]
pub fn offer_mapping(
    link: &mut Inbound,
    (slot, qp): (usize, &Qp),
    fragment: &Fragment,
    cx: &Context,
) -> Option<()> {
    let region = cx.keys.cached(fragment.key).filter(|_| !cx.is_hooked)?;
    let (shared, span) = (region.memory.shared()?, region.memory.span());
    let access = qp.direct_rights(region, Some(fragment.tag.mtu()))?;
    let (handle, file) = link.issue_mapping(slot as u32, region)?;
    let offer = MappingOffer {
        handle,
        requester: qp.peer(),
        responder: qp.number(),
        access,
        start: region.start,
        length: span.len() as u64,
        offset: (span.address() - shared.address()) as u64,
        asymmetric: cx.common.barrier.is_asymmetric(),
    };
    // If the offer is lost, the requester goes on using the link.
    link.channel.send(&Message::DirectMapping(offer), &[file.as_fd()]).ok()
}

impl Engine {
    /// Offers cross-memory access, if the QP would take any WRITE to that region from its peer.
    pub(super) fn offer_cross_memory(
        &mut self,
        link: usize,
        request: CrossMemoryRequest,
    ) -> Option<()> {
        let slot = self.cx.slot_of(request.responder.0).filter(|_| !self.cx.is_hooked)?;
        let (qp, link) = (&self.qps[slot], &mut self.links.inbound[link]);
        let region = self.cx.common.keys().region(request.key).ok()?.clone();
        if !qp.direct_rights(&region, None)?.contains(Access::REMOTE_WRITE)
            || region.memory.is_shared()
            || !region.memory.is_direct()
        {
            return None;
        }
        let (handle, target) = link.issue_cross_memory(slot as u32, request)?;
        let offer = CrossMemoryOffer {
            handle,
            requester: qp.peer(),
            responder: qp.number(),
            start: region.start,
            length: region.memory.span().len() as u64,
            address: region.memory.span().address() as u64,
            proof: target.proof(),
        };
        link.channel.send(&Message::CrossMemory(offer), &[]).ok()
    }

    /// The slot of the QP that an offer is for, if it still sends on the link that brought it.
    fn offer_target(&mut self, link: u32, requester: QpNum) -> Option<usize> {
        let slot = self.cx.slot_of(requester.0).filter(|&it| self.qps[it].link() == Some(link))?;
        self.links.outbound[link as usize].holders.insert(slot);
        Some(slot)
    }

    pub(super) fn take_mapping(&mut self, index: u32, offer: MappingOffer, file: &File) {
        if let Some(slot) = self.offer_target(index, offer.requester) {
            let link = &self.links.outbound[index as usize];
            self.qps[slot].accept_mapping(offer, file, link, self.cx.common.barrier);
        }
    }

    pub(super) fn take_cross_memory(&mut self, index: u32, offer: CrossMemoryOffer) {
        if let Some(slot) = self.offer_target(index, offer.requester) {
            self.qps[slot].accept_cross_memory(offer, &self.links.outbound[index as usize]);
        }
    }

    /// Has the QPs on a link drop the accesses that the peer has revoked.
    pub(super) fn drop_revoked(&mut self, index: u32) {
        let link = &mut self.links.outbound[index as usize];
        let mut holders = std::mem::take(&mut link.holders);
        holders.retain(|&slot| {
            self.qps
                .get_mut(slot)
                .is_some_and(|qp| qp.link() == Some(index) && qp.drop_revoked(link))
        });
        link.holders = holders;
    }

    /// Moves expected PSNs past the requests that peers have made through the direct accesses that
    /// `picked` selects.
    pub(super) fn sync_psns(&mut self, picked: impl Fn(&Issued) -> bool) {
        for (_, link) in &mut self.links.inbound {
            link.accesses
                .take_packets(&picked, |slot, packets| self.qps[slot].skip_packets(packets));
        }
    }

    /// Revokes the direct accesses that `picked` selects. On return, nothing touches memory through
    /// them.
    pub fn revoke(&mut self, picked: impl Fn(&Issued) -> bool) {
        self.sync_psns(&picked);
        self.links.inbound.iter_mut().for_each(|(_, link)| link.revoke(&picked));
        self.count_cross_memory_writes();
    }

    pub(super) fn revoke_qp(&mut self, slot: usize) {
        self.revoke(|issued| issued.qp as usize == slot);
    }

    /// Stops using a region, and revokes all direct access to it.
    pub fn forget_region(&mut self, key: Key) {
        self.cx.keys.forget(key);
        self.revoke(|issued| issued.handle.key == key);
    }

    pub fn count_cross_memory_writes(&mut self) {
        for (_, link) in &mut self.links.inbound {
            link.count_cross_memory_writes(&mut self.cx.counters.served);
        }
    }
}
