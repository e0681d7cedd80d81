//! The journal's storage. In a launcher's folder it is a mapped file, so it outlives SIGKILL.

use crate::outputs::files_in;
use bnxt_re_backend::{Identity, host_name, this_host};
use bnxt_re_os::MappedBox;
use serde::{Deserialize, Serialize};
use std::cmp::Reverse;
use std::fmt;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher, Hash, Hasher};
use std::io::{self, ErrorKind, Read};
use std::path::{Path, PathBuf};
use std::sync::atomic::{Ordering::Release, compiler_fence};
use std::time::{Duration, SystemTime};
use zerocopy::{FromBytes, FromZeros, IntoBytes};

const KEPT: usize = 64;
/// Beyond this many, incidental entries are the first to be evicted.
const INCIDENTAL_KEPT: usize = 8;
const SENTENCE_BYTES: usize = 720;
const FOLDER: &str = "explanations";
const NO_RANK: u32 = u32::MAX;
const NO_HOST: u32 = u32::MAX;

/// Why a call was refused, a request failed, a QP stopped or a datagram was dropped.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Explanation {
    /// The device that it happened on.
    pub by: Identity,
    /// In a cluster, the `N` of that device's `hostN`.
    pub host: Option<usize>,
    /// The cause, the numbers and the likely fix, as they were the first time.
    pub sentence: String,
    /// Whether it describes a flush, which follows from an earlier failure.
    pub is_flush: bool,
    /// Whether it is unlikely to be why a program fails: a flush, a full queue, a routinely dropped
    /// datagram, a probe for a feature or a limit, or a refused call that later succeeded.
    pub is_incidental: bool,
    /// Whether it describes a long wait, which may have succeeded since.
    pub(super) is_wait: bool,
    /// How often it has happened.
    pub count: u64,
    /// When it first happened.
    pub first: SystemTime,
    /// When it last happened.
    pub last: SystemTime,
}

impl fmt::Display for Explanation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let host = self.host.map(|host| format!(" on {}", host_name(host))).unwrap_or_default();
        write!(f, "{}{host}: {}", self.by, self.sentence)?;
        if self.count > 1 { write!(f, " [{} times]", self.count) } else { Ok(()) }
    }
}

/// How likely an explanation is to be why a program fails.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Relevance {
    Failure,
    /// A long wait. It is reported as the cause only if nothing else failed.
    Wait,
    /// A refused call. It becomes incidental once the call with this hash succeeds.
    Refusal(u64),
    /// A refused call that may only probe for a feature. It becomes incidental once any call
    /// succeeds.
    Probe,
    /// Happens in correct programs too.
    Routine,
    Flush,
}

impl Relevance {
    pub fn is_incidental(self) -> bool {
        matches!(self, Self::Routine | Self::Flush)
    }
}

/// The values of [`Entry::cleared_by`] that are not a call's hash.
const NO_CALL: u64 = 0;
const ANY_CALL: u64 = 1;

pub fn hash(value: impl Hash) -> u64 {
    BuildHasherDefault::<DefaultHasher>::default().hash_one(value)
}

/// A hash that is equal for sentences that differ only in their numbers.
pub fn template_hash(sentence: &str) -> u64 {
    let mut hasher = DefaultHasher::new();
    let words = sentence.split(' ').filter(|word| !word.contains(|c: char| c.is_ascii_digit()));
    words.for_each(|word| word.hash(&mut hasher));
    hasher.finish()
}

/// Times are nanoseconds since 1970, by which the journals of several processes can be merged.
#[derive(Clone, Copy, FromBytes, IntoBytes)]
#[repr(C)]
struct Entry {
    /// Zero while the entry is unused or half written.
    count: u64,
    repeat_key: u64,
    first: u64,
    last: u64,
    length: u32,
    is_flush: u8,
    is_wait: u8,
    is_incidental: u16,
    template: u64,
    /// The call whose success would make it incidental.
    cleared_by: u64,
}

impl Entry {
    fn set_relevance(&mut self, relevance: Relevance) {
        self.is_flush = (relevance == Relevance::Flush).into();
        self.is_wait = (relevance == Relevance::Wait).into();
        self.is_incidental = relevance.is_incidental().into();
        self.cleared_by = match relevance {
            Relevance::Refusal(call) => call,
            Relevance::Probe => ANY_CALL,
            _ => NO_CALL,
        };
    }
}

#[derive(FromBytes, IntoBytes)]
#[repr(C)]
pub struct JournalFile {
    process: u32,
    rank: u32,
    device: u32,
    host: u32,
    entries: [Entry; KEPT],
    sentences: [[u8; SENTENCE_BYTES]; KEPT],
}

impl JournalFile {
    /// An empty journal, and its path if a file could be made in `reports`.
    pub fn new(
        by: Identity,
        reports: Option<&Path>,
    ) -> io::Result<(MappedBox<Self>, Option<PathBuf>)> {
        let in_file = |reports: &Path| MappedBox::in_new_file(&reports.join(FOLDER), 1);
        // Fall back to anonymous memory: a missing report must not make the program fail.
        let (mut stored, file): (MappedBox<Self>, _) = match reports.map(in_file) {
            Some(Ok((mut stored, file))) => (stored.remove(0), Some(file)),
            _ => (MappedBox::zeroed()?, None),
        };
        (stored.process, stored.rank, stored.device) =
            (by.process, by.rank.unwrap_or(NO_RANK), by.device.into());
        stored.host = this_host().map_or(NO_HOST, |host| host as u32);
        Ok((stored, file))
    }

    pub fn is_empty(&self) -> bool {
        self.entries[0].count == 0
    }

    /// Counts a repeat of the entry with this key, if any, and returns its index and count.
    pub fn repeat(
        &mut self,
        repeat_key: u64,
        now: u64,
        relevance: Relevance,
    ) -> Option<(usize, u64)> {
        let mut used = self.entries.iter_mut().take_while(|entry| entry.count != 0).enumerate();
        let (index, entry) = used.find(|(_, entry)| entry.repeat_key == repeat_key)?;
        (entry.count, entry.last) = (entry.count + 1, now);
        entry.set_relevance(relevance);
        Some((index, entry.count))
    }

    /// Marks the refusals that a successful call has made incidental, and says whether any are left.
    pub fn clear(&mut self, call: u64) -> bool {
        for entry in self.entries.iter_mut().filter(|it| [ANY_CALL, call].contains(&it.cleared_by))
        {
            entry.set_relevance(Relevance::Routine);
        }
        self.entries.iter().any(|entry| entry.cleared_by != NO_CALL)
    }

    /// A free index, or else the entry to evict: an incidental one if there are many, then a later
    /// one of the commonest template, then the least recently repeated.
    fn index_to_reuse(&self) -> usize {
        if let Some(free) = self.entries.iter().position(|entry| entry.count == 0) {
            return free;
        }
        let incidental = self.entries.iter().filter(|entry| entry.is_incidental != 0).count();
        let keep_priority = |&index: &usize| {
            let entry = &self.entries[index];
            let alike = || self.entries.iter().filter(|other| other.template == entry.template);
            let is_spared = entry.is_incidental == 0 && incidental > INCIDENTAL_KEPT;
            let is_first = alike().all(|other| other.first >= entry.first);
            (is_spared, Reverse(alike().count()), is_first, entry.last)
        };
        (0..KEPT).min_by_key(keep_priority).unwrap_or(0)
    }

    /// Adds a sentence, and returns its index.
    pub fn add(
        &mut self,
        repeat_key: u64,
        now: u64,
        relevance: Relevance,
        sentence: &str,
    ) -> usize {
        let index = self.index_to_reuse();
        let text = &sentence.as_bytes()[..sentence.floor_char_boundary(SENTENCE_BYTES)];
        let (length, template) = (text.len() as u32, template_hash(sentence));
        let entry = &mut self.entries[index];
        *entry =
            Entry { repeat_key, first: now, last: now, length, template, ..Entry::new_zeroed() };
        entry.set_relevance(relevance);
        compiler_fence(Release);
        self.sentences[index][..text.len()].copy_from_slice(text);
        compiler_fence(Release);
        entry.count = 1;
        index
    }

    pub fn get(&self, index: usize) -> Option<Explanation> {
        let Entry { count, first, last, length, is_flush, is_wait, is_incidental, .. } =
            self.entries[index];
        let text = self.sentences[index].get(..length as usize).filter(|_| count != 0)?;
        let time = |nanos| SystemTime::UNIX_EPOCH + Duration::from_nanos(nanos);
        let rank = Some(self.rank).filter(|&rank| rank != NO_RANK);
        Some(Explanation {
            by: Identity { process: self.process, rank, device: self.device as u8 },
            host: (self.host != NO_HOST).then_some(self.host as usize),
            sentence: String::from_utf8_lossy(text).into(),
            is_flush: is_flush != 0,
            is_wait: is_wait != 0,
            is_incidental: is_incidental != 0,
            count,
            first: time(first),
            last: time(last),
        })
    }

    /// Every explanation, oldest first.
    pub fn all(&self) -> Vec<Explanation> {
        let mut all: Vec<_> = (0..KEPT).filter_map(|index| self.get(index)).collect();
        all.sort_by_key(|explanation| explanation.first);
        all
    }
}

/// Every explanation that NICs, open or closed, have kept in `reports`.
pub fn read_journals(reports: &Path) -> io::Result<Vec<Explanation>> {
    let mut all = Vec::new();
    let mut stored = JournalFile::new_box_zeroed().map_err(|_| ErrorKind::OutOfMemory)?;
    for file in files_in(&reports.join(FOLDER))? {
        // A process may have been killed while it made its file, or be removing it now.
        let read = |mut file: std::fs::File| file.read_exact(stored.as_mut_bytes());
        if std::fs::File::open(file).and_then(read).is_ok() {
            all.extend(stored.all());
        }
    }
    Ok(all)
}
