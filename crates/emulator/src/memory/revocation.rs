//! Revoking direct mappings, so that no peer touches the memory afterwards.
//!
//! A direct request takes effect with one last store or atomic, which is
//! [conditional](bnxt_re_os::Rseq) on its mapping being live. So it acts once or not at all,
//! wherever its thread is stopped. Only the copy before that store can go on. If the requester does
//! not finish that copy, the owner moves its memory to private pages.

use crate::transport::shm::{Connection, MappingHandle, ShmRing};
use bnxt_re_os::sync::{Mutex, lock};
use bnxt_re_os::{Barrier, Registered, Span, uncancelled};
use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

/// How long a requester gets to finish its copy before we check whether it is stopped.
const GRACE: Duration = Duration::from_millis(2);
/// How long to wait for a requester that may be running. The engine's other QPs wait meanwhile.
const MAX_WAIT: Duration = Duration::from_millis(100);

/// A shared region of which a peer has a direct mapping.
pub struct PeerMapping {
    pub link: ShmRing,
    pub handle: MappingHandle,
    pub region: Registered,
    pub process: Option<u32>,
}

/// All of a NIC's mappings, by the address of their memory. Moving memory revokes each mapping of
/// it, whichever engine issued that, so they are kept apart from the engines and their locks.
pub struct PeerMappings {
    by_memory: Mutex<BTreeMap<usize, Vec<Arc<PeerMapping>>>>,
    barrier: Barrier,
}

impl PeerMapping {
    fn memory_address(&self) -> usize {
        self.region.shared().map_or(0, |memory| memory.address())
    }

    /// After the revocation: waits for the peer's access to end, or gives the bytes still being
    /// copied.
    fn stalled_copy(&self) -> Option<Span<'_>> {
        let start = Instant::now();
        loop {
            let ([at, len], waited) = (self.handle.part_in_use(&self.link)?, start.elapsed());
            if waited > MAX_WAIT || waited > GRACE && self.process.is_some_and(is_off_cpu) {
                return self.region.span().get(at as usize, len as usize).filter(|_| len != 0);
            }
            uncancelled(|| std::thread::sleep(Duration::from_micros(20)));
        }
    }
}

fn is_off_cpu(process: u32) -> bool {
    uncancelled(|| crate::transport::shm::has_no_runnable_thread(process))
}

impl PeerMappings {
    pub fn new(barrier: Barrier) -> Self {
        Self { by_memory: Mutex::default(), barrier }
    }

    /// Adds what `direct_mapping` makes, unless a revocation is in progress. No memory moves
    /// meanwhile.
    pub fn add(
        &self,
        direct_mapping: impl FnOnce() -> Option<PeerMapping>,
    ) -> Option<Arc<PeerMapping>> {
        let mut by_memory = self.by_memory.try_lock().ok()?;
        let mapping = Arc::new(direct_mapping()?);
        by_memory.entry(mapping.memory_address()).or_default().push(mapping.clone());
        Some(mapping)
    }

    /// Takes revoked mappings, all of the requester on `connection`, and returns once that can no
    /// longer touch the owner's memory through them.
    pub fn remove(&self, ended: &[Arc<PeerMapping>], connection: &Connection) {
        let mut by_memory = lock(&self.by_memory);
        self.barrier.heavy_global();
        for mapping in ended {
            let address = mapping.memory_address();
            let all = by_memory.entry(address).or_default();
            // A killed requester leaves its in-use flag set. If the move fails, only waiting is
            // safe.
            while mapping.handle.is_in_use(&mapping.link)
                && !connection.has_hung_up()
                && mapping.stalled_copy().is_some()
                && self.move_memory(&mapping.region, all).is_err()
            {}
            all.retain(|other| !Arc::ptr_eq(other, mapping));
            if all.is_empty() {
                by_memory.remove(&address);
            }
        }
    }

    /// Revokes every mapping of a region's memory, and leaves the old pages to the stalled copies.
    fn move_memory(&self, region: &Registered, all: &[Arc<PeerMapping>]) -> std::io::Result<()> {
        all.iter().for_each(|mapping| mapping.handle.end(&mapping.link));
        self.barrier.heavy_global();
        let stalled: Vec<_> = all.iter().filter_map(|mapping| mapping.stalled_copy()).collect();
        region.shared().map_or(Ok(()), |memory| memory.make_private(&stalled))
    }
}
