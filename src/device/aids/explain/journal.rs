//! A device's recent explanations. A repeat costs a count, and no sentence is made for it.

use super::pages::{Explanation, Pages};
use crate::control::{Identity, OsContext, Result};
use crate::device::Aids;
use crate::memory::{Lineage, Mirrored, as_system_call, uncancelled};
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher, Hash};
use std::path::PathBuf;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::SystemTime;

const SECOND: u64 = 1_000_000_000;
/// Mistakes that all differ cannot be folded, and must not flood a terminal either.
const LINES_PER_SECOND: u32 = 100;

struct Open {
    pages: Mirrored<Pages>,
    /// The second in which the last line was printed, and how many lines it has had.
    printed: (u64, u32),
}

/// Its lock comes after every other.
pub struct Journal {
    open: Mutex<Open>,
    is_live: bool,
    file: Option<PathBuf>,
    lineage: Lineage,
}

impl Journal {
    /// An empty journal, which prints and keeps a file as `aids` ask.
    pub fn new(by: Identity, aids: &Aids) -> Result<Self> {
        let (pages, file) = Pages::new(by, aids.reports.as_deref()).in_order_to("map a journal")?;
        let open = Mutex::new(Open { pages, printed: (0, 0) });
        Ok(Self { open, is_live: aids.explain, file, lineage: Lineage::current() })
    }

    fn lock(&self) -> MutexGuard<'_, Open> {
        self.open.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Adds a sentence, which needs no final stop, or counts a repeat of one on the same topic.
    pub fn record(&self, topic: impl Hash, sentence: impl FnOnce() -> String) {
        self.record_as(false, topic, sentence);
    }

    /// As [`Self::record`], for what may be a flush. Those never crowd out their causes.
    #[cold]
    pub fn record_as(&self, is_flush: bool, topic: impl Hash, sentence: impl FnOnce() -> String) {
        // A child shares its parent's file, and may find the lock held.
        if self.lineage.is_inherited() {
            return;
        }
        let topic = BuildHasherDefault::<DefaultHasher>::default().hash_one(topic);
        let now = SystemTime::UNIX_EPOCH.elapsed().map_or(1, |since| since.as_nanos() as u64);
        let mut open = self.lock();
        let (place, count) = (open.pages.repeat(topic, now)).unwrap_or_else(|| {
            (open.pages.add(topic, now, is_flush, &(as_system_call(sentence) + ".")), 1)
        });
        if self.is_live
            && count == 10_u64.pow(count.ilog10())
            && let Some(line) = open.line(place, now / SECOND)
        {
            drop(open);
            // One write, and no lock of the standard library's, which the program may hold.
            _ = uncancelled(|| nix::unistd::write(std::io::stderr(), line.as_bytes()));
        }
    }

    /// What it holds, oldest first.
    pub fn explanations(&self) -> Vec<Explanation> {
        self.lock().pages.all()
    }
}

impl Open {
    fn line(&mut self, place: usize, second: u64) -> Option<String> {
        let before = if self.printed.0 == second { self.printed.1 } else { 0 };
        self.printed = (second, before.saturating_add(1));
        let explanation = self.pages.get(place).filter(|_| before <= LINES_PER_SECOND)?;
        Some(match before {
            LINES_PER_SECOND => {
                format!("bnxt-re: {}: the rest of this second's are left out.\n", explanation.by)
            }
            _ => format!("bnxt-re: {explanation}\n"),
        })
    }
}

impl Drop for Journal {
    fn drop(&mut self) {
        if let Some(file) = &self.file
            && !self.lineage.is_inherited()
            && self.lock().pages.is_empty()
        {
            _ = std::fs::remove_file(file);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::device::read_explanations;

    const BY: Identity = Identity { process: 311, rank: Some(2), device: 1 };

    #[test]
    fn repeats_are_counted_and_the_quietest_makes_way() {
        let journal = Journal::new(BY, &Aids::default()).unwrap();
        journal.record("busy", || "Busy".into());
        for number in 0..100 {
            journal.record(number, || format!("Number {number}"));
            journal.record("busy", || unreachable!("a repeat needs no sentence"));
        }
        let kept = journal.explanations();
        assert_eq!((kept.len(), &*kept[0].sentence, kept[0].count), (64, "Busy.", 101));
        assert_eq!((&*kept[1].sentence, &*kept[63].sentence), ("Number 37.", "Number 99."));
    }

    #[test]
    fn the_flushes_of_many_qps_leave_their_cause_in_sight() {
        let folder = tempfile::tempdir().unwrap();
        let aids = Aids { reports: Some(folder.path().into()), ..Aids::default() };
        let journal = Journal::new(BY, &aids).unwrap();
        journal.record("cause", || "Cause".into());
        (0..200).for_each(|qp| journal.record_as(true, qp, || format!("Flush {qp}")));
        let (latest, others) = read_explanations(folder.path(), 16).unwrap();
        assert_eq!((&*latest[0].sentence, &*latest[4].sentence), ("Cause.", "Flush 199."));
        assert_eq!((latest.len(), others), (5, 59));
    }

    #[test]
    fn files_are_merged_and_outlive_their_journals_unless_empty() {
        let folder = tempfile::tempdir().unwrap();
        let aids = Aids { reports: Some(folder.path().into()), ..Aids::default() };
        let journals = [(); 3].map(|()| Journal::new(BY, &aids).unwrap());
        for (number, text) in ["a".into(), "b".into(), "é".repeat(500)].into_iter().enumerate() {
            journals[number % 2].record(number, || text);
        }
        drop(journals);
        assert_eq!(folder.path().join("explanations").read_dir().unwrap().count(), 2);
        std::fs::write(folder.path().join("explanations/cut short"), [1; 100]).unwrap();
        let (latest, others) = read_explanations(folder.path(), 2).unwrap();
        assert_eq!((latest[0].by, &*latest[0].sentence, others), (BY, "b.", 1));
        assert_eq!(latest[1].sentence, "é".repeat(360));
    }
}
