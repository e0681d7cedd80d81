//! The journal of explanations: one sentence for each thing that has gone wrong on a NIC.
//!
//! It is bounded. A repeat only adds to a count, and no sentence is formatted for it.

mod calls;
mod storage;
mod summary;

pub use calls::{CallInProgress, explain_inherited};
pub use storage::{Explanation, Relevance};
pub use summary::Summary;

use crate::outputs::Outputs;
use bnxt_re_backend::{Attempt, Identity, OsContext, Result};
use bnxt_re_os::{ForkGeneration, MappedBox, as_system_call, uncancelled};
use std::hash::Hash;
use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::SystemTime;
use storage::{JournalFile, hash};

const SECOND: u64 = 1_000_000_000;
/// Explanations that all differ cannot be counted as repeats, and must not flood a terminal either.
const LINES_PER_SECOND: u32 = 100;

struct Contents {
    stored: MappedBox<JournalFile>,
    /// The second in which the last line was printed, and how many lines it has had. Incidental
    /// lines have a share of their own, so that they never silence a failure.
    printed: [(u64, u32); 2],
}

/// One NIC's explanations. Its lock is taken after every other.
pub struct Journal {
    contents: Mutex<Contents>,
    is_live: bool,
    /// Whether it may hold a refusal that a successful call would make incidental.
    has_refusals: AtomicBool,
    file: Option<PathBuf>,
    fork_generation: ForkGeneration,
}

impl Journal {
    /// An empty journal, which prints and keeps a file as `outputs` ask.
    pub fn new(by: Identity, outputs: &Outputs) -> Result<Self> {
        let (stored, file) =
            JournalFile::new(by, outputs.reports.as_deref()).in_order_to("map a journal")?;
        let contents = Mutex::new(Contents { stored, printed: Default::default() });
        let has_refusals = AtomicBool::new(false);
        Ok(Self {
            contents,
            is_live: outputs.explain,
            has_refusals,
            file,
            fork_generation: ForkGeneration::current(),
        })
    }

    fn lock(&self) -> MutexGuard<'_, Contents> {
        self.contents.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Adds a sentence, which needs no final stop, or counts a repeat of one with the same key.
    pub fn record(&self, repeat_key: impl Hash, sentence: impl FnOnce() -> String) {
        self.record_as(Relevance::Failure, repeat_key, sentence);
    }

    /// As [`Self::record`], for what may not be a failure in its own right.
    #[cold]
    pub(crate) fn record_as(
        &self,
        relevance: Relevance,
        repeat_key: impl Hash,
        sentence: impl FnOnce() -> String,
    ) {
        // A child shares its parent's file, and may find the lock held.
        if self.fork_generation.is_inherited() {
            return;
        }
        let repeat_key = hash(repeat_key);
        let now = SystemTime::UNIX_EPOCH.elapsed().map_or(1, |since| since.as_nanos() as u64);
        let mut contents = self.lock();
        let (index, count) =
            (contents.stored.repeat(repeat_key, now, relevance)).unwrap_or_else(|| {
                (
                    contents.stored.add(
                        repeat_key,
                        now,
                        relevance,
                        &(as_system_call(sentence) + "."),
                    ),
                    1,
                )
            });
        if matches!(relevance, Relevance::Refusal(_) | Relevance::Probe) {
            self.has_refusals.store(true, Relaxed);
        }
        if self.is_live
            && count == 10_u64.pow(count.ilog10())
            && let Some(line) = contents.line(index, now / SECOND)
        {
            drop(contents);
            // One write, and no lock of the standard library's, which the program may hold.
            _ = uncancelled(|| nix::unistd::write(std::io::stderr(), line.as_bytes()));
        }
    }

    /// Records that the program has created or set up something, which makes its earlier probes,
    /// and refusals of the same call, incidental. Teardown does not count, since it follows
    /// failures too.
    pub fn note_success(&self, call: Attempt) {
        if self.has_refusals.load(Relaxed) && !self.fork_generation.is_inherited() {
            let mut contents = self.lock();
            self.has_refusals.store(contents.stored.clear(call_hash(call)), Relaxed);
        }
    }

    /// What it holds, oldest first.
    pub fn explanations(&self) -> Vec<Explanation> {
        self.lock().stored.all()
    }
}

/// A hash that is the same for all forms of a call on one queue, such as `reg_mr` and
/// `reg_mr_iova2`.
fn call_hash(call: Attempt) -> u64 {
    let mut words = call.name.split('_');
    hash((words.next(), words.next(), call.subject))
}

impl Contents {
    fn line(&mut self, index: usize, second: u64) -> Option<String> {
        let explanation = self.stored.get(index)?;
        let printed = &mut self.printed[usize::from(explanation.is_incidental)];
        let before = if printed.0 == second { printed.1 } else { 0 };
        *printed = (second, before.saturating_add(1));
        if before > LINES_PER_SECOND {
            return None;
        }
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
            && !self.fork_generation.is_inherited()
            && self.lock().stored.is_empty()
        {
            _ = std::fs::remove_file(file);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use bnxt_re_backend::{Error, QpNum};

    const BY: Identity = Identity { process: 311, rank: Some(2), device: 1 };

    fn in_folder() -> (tempfile::TempDir, Outputs) {
        let folder = tempfile::tempdir().unwrap();
        let outputs = Outputs { reports: Some(folder.path().into()), ..Outputs::default() };
        (folder, outputs)
    }

    fn sentences(explanations: &[Explanation]) -> Vec<&str> {
        explanations.iter().map(|explanation| &*explanation.sentence).collect()
    }

    #[test]
    fn repeats_are_counted_and_the_commonest_form_makes_way() {
        let journal = Journal::new(BY, &Outputs::default()).unwrap();
        journal.record("rare", || "Rare".into());
        journal.record("rare", || unreachable!("a repeat needs no sentence"));
        (0..100).for_each(|number| journal.record(number, || format!("Number {number}")));
        let kept = journal.explanations();
        assert_eq!((kept.len(), kept[0].count, &*kept[63].sentence), (64, 2, "Number 99."));
        assert_eq!(sentences(&kept[..3]), ["Rare.", "Number 0.", "Number 38."]);
    }

    #[test]
    fn a_cause_leads_whatever_comes_before_and_after() {
        let (folder, outputs) = in_folder();
        let journal = Journal::new(BY, &outputs).unwrap();
        let flush = |qp| journal.record_as(Relevance::Flush, qp, || format!("Flush {qp}"));
        (0..200).for_each(flush);
        journal.record("cause", || "Cause".into());
        (200..400).for_each(|qp| journal.record(qp, || format!("Result {qp}")));
        (400..600).for_each(flush);
        let Summary { failures, incidental, left_out } = Summary::read(folder.path(), 16).unwrap();
        assert_eq!(sentences(&failures), ["Cause.", "Result 200.", "Result 399."]);
        assert_eq!((sentences(&incidental), left_out), (vec!["Flush 599."], 60));
    }

    #[test]
    fn a_wait_leads_only_if_nothing_has_failed() {
        let (folder, outputs) = in_folder();
        let journal = Journal::new(BY, &outputs).unwrap();
        let summary = || Summary::read(folder.path(), 16).unwrap();
        journal.record_as(Relevance::Wait, "wait", || "Wait".into());
        assert_eq!(sentences(&summary().failures), ["Wait."]);
        journal.record("cause", || "Cause".into());
        assert_eq!(sentences(&summary().failures), ["Cause."]);
        assert_eq!(sentences(&summary().incidental), ["Wait."]);
    }

    #[test]
    fn a_refusal_is_incidental_from_a_success_until_its_repeat() {
        let journal = Journal::new(BY, &Outputs::default()).unwrap();
        let incidental = || -> Vec<_> {
            journal.explanations().iter().map(|explanation| explanation.is_incidental).collect()
        };
        let modify = |qp| Attempt::of("modify_qp").on(QpNum(qp));
        let refuse_both = || {
            journal.refusal(Attempt::of("attach_mcast"), &Error::Unsupported("this call"));
            journal.refusal(modify(1), &Error::Invalid("it is wrong".into()));
        };
        refuse_both();
        assert_eq!(incidental(), [false, false]);
        journal.note_success(modify(2));
        assert_eq!(incidental(), [true, false]);
        journal.note_success(modify(1));
        assert_eq!(incidental(), [true, true]);
        refuse_both();
        assert_eq!(incidental(), [false, false]);
    }

    #[test]
    fn files_are_merged_and_outlive_their_journals_unless_empty() {
        let (folder, outputs) = in_folder();
        let journals = [(); 3].map(|()| Journal::new(BY, &outputs).unwrap());
        for (number, text) in ["a".into(), "b".into(), "é".repeat(500)].into_iter().enumerate() {
            journals[number % 2].record(number, || text);
        }
        drop(journals);
        assert_eq!(folder.path().join("explanations").read_dir().unwrap().count(), 2);
        std::fs::write(folder.path().join("explanations/cut short"), [1; 100]).unwrap();
        let Summary { failures, left_out, .. } = Summary::read(folder.path(), 2).unwrap();
        assert_eq!((failures[0].by, left_out), (BY, 1));
        assert_eq!(sentences(&failures), ["a.", &"é".repeat(360)]);
    }
}
