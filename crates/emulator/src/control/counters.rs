//! Counters on disk, from which a launcher adds up a whole tree of processes.

use super::Nic;
use crate::outputs::files_in;
use bnxt_re_backend::{Counters, OsContext, Result};
use bnxt_re_os::{AtExit, after_destructors, retry_at_exit};
use std::io::{self, Write};
use std::path::Path;
use std::sync::Arc;
use zerocopy::FromBytes;

impl Nic {
    /// From now on keeps its counters in a new file, which outlives it, if a launcher has asked.
    pub(crate) fn keep_counters(self: &Arc<Self>) -> Result<()> {
        let Some(root) = &self.common.outputs.counters else { return Ok(()) };
        after_destructors(Arc::<Self>::downgrade(self));
        let folder = &root.join(self.name());
        let keep = || {
            std::fs::create_dir_all(folder)?;
            let mut file = tempfile::NamedTempFile::new_in(folder)?.keep()?.0;
            // Real blocks, since a store to a hole faults when the disk is full.
            file.write_all(&vec![0; self.engines.cells.len() * size_of::<Counters>()])?;
            let mut cells = self.engines.cells.iter().enumerate();
            cells.try_for_each(|(index, cell)| cell.engine.lock().cx.counters.move_to(&file, index))
        };
        keep().in_order_to(format_args!("keep counters in {}", folder.display()))
    }
}

/// A device that sleeps has yet to count what came through its inlets.
impl AtExit for Nic {
    fn at_exit(&self) {
        for cell in self.engines.cells.iter().filter(|_| !self.fork_generation.is_inherited()) {
            if let Some(mut engine) = retry_at_exit(|| cell.engine.try_lock()) {
                engine.count_cross_memory_writes();
            }
        }
    }
}

/// The sum of the counters that NICs, live or gone, have kept in `folder`.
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
