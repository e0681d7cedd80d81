//! The engines' part in [pinning](bnxt_re_os::pinning): they stop using a region's address before
//! its pages move.

use super::EngineCell;
use crate::memory::Region;
use bnxt_re_os::Invalidator;
use bnxt_re_os::pinning::{DirectAccess, Subscription};
use std::sync::Arc;
use std::time::Duration;

/// The holder of an engine's lock may be waiting for the allocator whose call we are in. One that
/// has held the lock for this long is assumed to be. It is then in no copy, and will find its key
/// cache empty.
const LOCK_TIMEOUT: Duration = Duration::from_secs(1);

struct EngineAccess {
    cell: Arc<EngineCell>,
    cache: Invalidator<Region>,
}

impl DirectAccess for EngineAccess {
    fn stop_direct_access(&self) {
        let engine = self.cell.engine.lock_within(LOCK_TIMEOUT);
        self.cache.invalidate();
        if let Some(mut engine) = engine {
            // All cross-memory access ends, and peers ask again. Only the key table could tell which
            // is affected, and its holder too may be waiting for the allocator.
            engine.revoke(|issued| issued.mapping.is_none());
        }
    }
}

/// Has each engine stop before any registered page moves, for as long as the result lives.
pub(super) fn subscribe(cells: &[Arc<EngineCell>]) -> Vec<Subscription> {
    let access = |cell: &Arc<EngineCell>| EngineAccess {
        cache: cell.engine.lock().cx.keys.invalidator(),
        cell: cell.clone(),
    };
    cells.iter().filter_map(|cell| Subscription::new(|| access(cell))).collect()
}
