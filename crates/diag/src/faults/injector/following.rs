//! A context's copy of its fabric's shared rules, and the runs that they belong to.

use crate::faults::shared::{RunFifo, SharedRule};
use bnxt_re_emulator::Nic;
use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

#[derive(Default)]
pub struct Following {
    /// The rules as they were last read.
    pub rules: Vec<SharedRule>,
    /// The FIFOs of their runs, which the progress thread watches.
    fifos: BTreeMap<PathBuf, RunFifo>,
}

impl Following {
    pub fn has_run_ended(&self) -> bool {
        self.fifos.values().any(RunFifo::has_hung_up)
    }

    /// Whether a run goes on. If so, its end will wake the progress thread.
    fn watch(&mut self, path: &Path, nic: &Nic) -> bool {
        if let Some(fifo) = self.fifos.get(path) {
            return !fifo.has_hung_up();
        }
        match RunFifo::follow(path) {
            Ok(None) => return false,
            Ok(Some(fifo)) if nic.watch(&fifo).is_ok() => {
                self.fifos.insert(path.into(), fifo);
            }
            // The launcher still announces its end, unless it is killed.
            _ => {}
        }
        true
    }

    /// Drops the rules of runs that have ended, and watches the other runs.
    pub fn retain_live(&mut self, rules: &mut Vec<SharedRule>, nic: &Nic) {
        rules.retain(|it| it.record.run.as_ref().is_none_or(|run| self.watch(run, nic)));
        let is_needed =
            |path: &PathBuf| rules.iter().any(|it| it.record.run.as_ref() == Some(path));
        let unneeded = self.fifos.extract_if(.., |path, _| !is_needed(path));
        unneeded.for_each(|(_, fifo)| nic.unwatch(&fifo));
    }
}
