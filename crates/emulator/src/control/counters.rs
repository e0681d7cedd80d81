//! Counters in files, which a launcher sums over a process tree.

use super::Nic;
use crate::outputs::files_in;
use bnxt_re_backend::{Counters, OsContext, Result};
use bnxt_re_os::{AtExit, MappedBox, after_destructors, retry_at_exit};
use std::io;
use std::path::Path;
use std::sync::Arc;
use zerocopy::FromBytes;

impl Nic {
    /// Moves the counters into a new file that outlives the NIC, if the outputs name a folder.
    pub(super) fn move_counters_to_file(self: &Arc<Self>) -> Result<()> {
        let Some(root) = &self.common.outputs.counters else { return Ok(()) };
        after_destructors(Arc::<Self>::downgrade(self));
        let folder = &root.join(self.name());
        let cells = &self.engines.cells;
        let (in_file, _) = MappedBox::in_new_file(folder, cells.len())
            .in_order_to(format_args!("keep counters in {}", folder.display()))?;
        for (cell, mut moved) in cells.iter().zip(in_file) {
            let counters = &mut cell.engine.lock().cx.counters;
            *moved = **counters;
            *counters = moved;
        }
        Ok(())
    }
}

/// A sleeping device has not yet counted the cross-memory writes that it received.
impl AtExit for Nic {
    fn at_exit(&self) {
        for cell in self.engines.cells.iter().filter(|_| !self.fork_generation.is_inherited()) {
            if let Some(mut engine) = retry_at_exit(|| cell.engine.try_lock()) {
                engine.count_cross_memory_writes();
            }
        }
    }
}

/// The sum of the counters that NICs, open or closed, have written in `folder`.
pub fn sum_counters(folder: &Path) -> io::Result<Counters> {
    let mut total = Counters::default();
    for file in files_in(folder)? {
        let bytes = std::fs::read(file)?;
        bytes
            .chunks(size_of::<Counters>())
            .flat_map(Counters::read_from_bytes)
            .for_each(|counters| total += counters);
    }
    Ok(total)
}
