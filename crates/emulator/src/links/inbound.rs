//! A link that brings this engine requests, and the direct access that it has given the peer.

use super::Wake;
use super::batching::Batching;
use crate::fabric::EngineAddress;
use crate::memory::{PeerMapping, PeerMappings, Region};
use crate::transport::shm::{
    Channel, CrossMemoryRequest, CrossMemoryTarget, MappingHandle, MappingTable, Message,
    ResponderRing, ShmRing,
};
use bnxt_re_backend::{Key, Traffic};
use bnxt_re_os::Barrier;
use std::fs::File;
use std::sync::Arc;

/// The most cross-memory accesses on one link, so that direct mappings always have room.
const MAX_CROSS_MEMORY: usize = 128;

/// A direct mapping or a cross-memory access that the responder has given.
pub struct Issued {
    pub handle: MappingHandle,
    /// The slot of the responder's QP.
    pub qp: u32,
    /// The packets sent under it that the responder's expected PSN already includes.
    packets_seen: u32,
    /// None for cross-memory access.
    pub mapping: Option<Arc<PeerMapping>>,
}

/// The accesses that have been issued on one link.
pub struct Accesses {
    issuer: MappingTable,
    issued: Vec<Issued>,
}

impl Accesses {
    /// Gives `skip` each QP's slot and the packets that its peer has sent by direct access since the
    /// last call, for the entries that `wanted` picks. The QP's expected PSN must move past them.
    #[cold]
    pub fn take_packets(
        &mut self,
        wanted: impl Fn(&Issued) -> bool,
        mut skip: impl FnMut(usize, u32),
    ) {
        for issued in self.issued.iter_mut().filter(|issued| wanted(issued)) {
            let packets = self.issuer.packets(issued.handle);
            let seen = std::mem::replace(&mut issued.packets_seen, packets);
            skip(issued.qp as usize, packets.wrapping_sub(seen));
        }
    }
}

pub struct Inbound {
    pub ring: ResponderRing,
    pub channel: Channel,
    pub batching: Batching,
    pub place: EngineAddress,
    pub accesses: Accesses,
    mappings: Arc<PeerMappings>,
    cross_memory: Option<CrossMemoryTarget>,
}

impl Inbound {
    pub fn new(
        ring: ShmRing,
        channel: Channel,
        place: EngineAddress,
        mappings: Arc<PeerMappings>,
    ) -> Self {
        let (issuer, ring) = (MappingTable::new(ring.clone()), ResponderRing::new(ring));
        let (issued, cross_memory, batching) = Default::default();
        Self {
            ring,
            channel,
            batching,
            place,
            accesses: Accesses { issuer, issued },
            mappings,
            cross_memory,
        }
    }

    /// Wakes the requester, if it is asleep. It follows each acknowledgement.
    #[inline]
    pub fn notify_requester(&mut self, barrier: Barrier) {
        if self.ring.memory().requester().needs_waking(barrier) {
            self.channel.wake(Wake::RESPONSE);
        }
    }

    fn handle(&self, qp: u32, key: Key) -> Option<MappingHandle> {
        self.accesses
            .issued
            .iter()
            .find(|it| it.qp == qp && it.handle.key == key)
            .map(|it| it.handle)
    }

    fn record(&mut self, qp: u32, handle: MappingHandle, mapping: Option<Arc<PeerMapping>>) {
        let packets_seen = self.accesses.issuer.packets(handle);
        self.accesses.issued.push(Issued { handle, qp, packets_seen, mapping });
    }

    /// Issues a direct mapping of a shared region, unless the QP has one, and gives its memfd.
    pub fn issue_mapping(
        &mut self,
        qp: u32,
        region: &Region,
    ) -> Option<(MappingHandle, Arc<File>)> {
        if !self.accesses.issuer.has_room() || self.handle(qp, region.key).is_some() {
            return None;
        }
        let mut file = None;
        let mapping = self.mappings.add(|| {
            file = Some(region.memory.shared()?.file()?);
            let (link, process) = (self.ring.memory().clone(), self.channel.connection.process());
            let handle = self.accesses.issuer.issue(region.key)?;
            Some(PeerMapping { link, handle, region: region.memory.clone(), process })
        })?;
        let handle = mapping.handle;
        self.record(qp, handle, Some(mapping));
        Some((handle, file?))
    }

    /// Issues cross-memory access to a region, if the peer may trace this process and the reverse.
    /// A requester forgets its accesses after a timeout and asks again, so this may repeat one.
    pub fn issue_cross_memory(
        &mut self,
        qp: u32,
        request: CrossMemoryRequest,
    ) -> Option<(MappingHandle, &CrossMemoryTarget)> {
        let known = self.handle(qp, request.key);
        if known.is_none() && self.accesses.issued.len() >= MAX_CROSS_MEMORY {
            return None;
        }
        if self.cross_memory.is_none() {
            self.cross_memory =
                Some(CrossMemoryTarget::open(&self.channel.connection, request.challenge)?);
        }
        let issue =
            || self.accesses.issuer.issue(request.key).inspect(|&it| self.record(qp, it, None));
        Some((known.or_else(issue)?, self.cross_memory.as_ref()?))
    }

    /// Counts the cross-memory writes that have landed since the last call.
    pub fn count_cross_memory_writes(&mut self, served: &mut Traffic) {
        if let Some(target) = &mut self.cross_memory {
            let (writes, bytes) = target.take_counts(self.ring.memory());
            served.writes += u64::from(writes);
            served.bytes += u64::from(bytes);
        }
    }

    /// Revokes the accesses that `ended` picks. On return, nothing touches memory through them.
    pub fn revoke(&mut self, ended: impl Fn(&Issued) -> bool) {
        let (before, mut mappings) = (self.accesses.issued.len(), Vec::new());
        for issued in self.accesses.issued.extract_if(.., |issued| ended(issued)) {
            self.accesses.issuer.revoke(issued.handle);
            match (issued.mapping, &self.cross_memory) {
                (Some(mapping), _) => mappings.push(mapping),
                (None, Some(target)) => {
                    target.drain(self.ring.memory(), &self.channel.connection, issued.handle)
                }
                (None, None) => {}
            }
        }
        if !mappings.is_empty() {
            self.mappings.remove(&mappings, &self.channel.connection);
        }
        if self.accesses.issued.len() != before {
            // If this is lost, the requester only keeps a dead mapping for longer.
            let _ = self.channel.send(&Message::Revoked, &[]);
        }
    }
}

impl Drop for Inbound {
    fn drop(&mut self) {
        self.revoke(|_| true);
    }
}
