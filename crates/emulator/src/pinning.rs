//! The engines' part in [pinning](bnxt_re_os::pinning): letting go of addresses.

use crate::engine::Engine;
use crate::keys::Region;
use crate::nic::Cell;
use bnxt_re_os::Invalidator;
use bnxt_re_os::pinning::{DirectAccess, Subscription};
use std::sync::Arc;
use std::time::Duration;

/// An engine's holder may be waiting for the allocator whose call we are in. One that has held on
/// for this long is taken to be, so it is in no copy, and it will find its cache empty.
const PATIENCE: Duration = Duration::from_secs(1);

struct EngineAccess {
    cell: Arc<Cell>,
    cache: Invalidator<Region>,
}

impl DirectAccess for EngineAccess {
    fn stop_direct_access(&self) {
        let engine = self.cell.engine.lock_within(PATIENCE);
        self.cache.invalidate();
        if let Some(mut engine) = engine {
            engine.end_cross_memory();
        }
    }
}

impl Engine {
    /// A peer asks again for those that it still needs. Only the key table could tell which those
    /// are, and its holder too may be waiting for the allocator.
    fn end_cross_memory(&mut self) {
        let cross_memory_key = |engine: &Self| {
            let mut issued = engine.links.inbound.iter().flat_map(|(_, link)| &link.issued);
            issued.find(|issued| issued.is_cross_memory()).map(|issued| issued.ticket.key)
        };
        while let Some(key) = cross_memory_key(self) {
            self.forget_region(key);
        }
    }
}

/// Has each engine stopped before any registered page moves, for as long as the result lives.
pub(super) fn subscribe(cells: &[Arc<Cell>]) -> Vec<Subscription> {
    let access = |cell: &Arc<Cell>| EngineAccess {
        cache: cell.engine.lock().cx.keys.invalidator(),
        cell: cell.clone(),
    };
    cells.iter().filter_map(|cell| Subscription::new(|| access(cell))).collect()
}
