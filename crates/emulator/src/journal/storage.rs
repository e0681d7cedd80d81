//! The journal's storage. In a launcher's folder it is a mapped file, so it outlives SIGKILL.

use crate::outputs::files_in;
use bnxt_re_backend::Identity;
use bnxt_re_os::Mirrored;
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
/// More incidental entries than this give way to the others.
const INCIDENTAL_KEPT: usize = 8;
const SENTENCE_BYTES: usize = 720;
const FOLDER: &str = "explanations";
const NO_RANK: u32 = u32::MAX;

/// Why a call was refused, a request failed, a QP stopped or a datagram was dropped.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Explanation {
    /// The device that it happened on.
    pub by: Identity,
    /// The cause, the numbers and the likely fix, as they were the first time.
    pub sentence: String,
    /// Whether it tells of a flush, which follows from an earlier failure.
    pub is_flush: bool,
    /// Whether it is unlikely to be why a program fails. It is a flush, a full queue, a datagram
    /// lost in passing, a probe for a feature or a limit, or a refusal that a later call made good.
    pub is_incidental: bool,
    /// Whether it tells of a long wait, which may have ended well since.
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
        write!(f, "{}: {}", self.by, self.sentence)?;
        if self.count > 1 { write!(f, " [{} times]", self.count) } else { Ok(()) }
    }
}

/// How likely an explanation is to be why a program fails.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Relevance {
    Failure,
    /// It is the failure only of a run that has no other.
    Wait,
    /// A refused call. It becomes incidental once the call with this hash succeeds.
    Refusal(u64),
    /// A refusal that may only answer a question. It becomes incidental once any call succeeds.
    Probe,
    /// Correct programs meet it in their ordinary course.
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

/// The same for sentences that differ only in their numbers.
pub fn form_of(sentence: &str) -> u64 {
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
    topic: u64,
    first: u64,
    last: u64,
    length: u32,
    is_flush: u8,
    is_wait: u8,
    is_incidental: u16,
    form: u64,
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
pub struct Pages {
    process: u32,
    rank: u32,
    device: u64,
    entries: [Entry; KEPT],
    sentences: [[u8; SENTENCE_BYTES]; KEPT],
}

impl Pages {
    /// Empty pages, and their file if one could be made in `reports`.
    pub fn new(
        by: Identity,
        reports: Option<&Path>,
    ) -> io::Result<(Mirrored<Self>, Option<PathBuf>)> {
        let in_file = |reports: &Path| Mirrored::in_new_file(&reports.join(FOLDER), 1);
        // A program must not fail for want of a place to say why it might.
        let (mut pages, file): (Mirrored<Self>, _) = match reports.map(in_file) {
            Some(Ok((mut pages, file))) => (pages.remove(0), Some(file)),
            _ => (Mirrored::zeroed()?, None),
        };
        (pages.process, pages.rank, pages.device) =
            (by.process, by.rank.unwrap_or(NO_RANK), by.device.into());
        Ok((pages, file))
    }

    pub fn is_empty(&self) -> bool {
        self.entries[0].count == 0
    }

    /// Counts a repeat, if the topic is here, and gives its place and its count.
    pub fn repeat(&mut self, topic: u64, now: u64, relevance: Relevance) -> Option<(usize, u64)> {
        let mut used = self.entries.iter_mut().take_while(|entry| entry.count != 0).enumerate();
        let (place, entry) = used.find(|(_, entry)| entry.topic == topic)?;
        (entry.count, entry.last) = (entry.count + 1, now);
        entry.set_relevance(relevance);
        Some((place, entry.count))
    }

    /// Marks the refusals that a successful call has made incidental, and says whether any are left.
    pub fn clear(&mut self, call: u64) -> bool {
        for entry in self.entries.iter_mut().filter(|it| [ANY_CALL, call].contains(&it.cleared_by))
        {
            entry.set_relevance(Relevance::Routine);
        }
        self.entries.iter().any(|entry| entry.cleared_by != NO_CALL)
    }

    /// A free place, or else the least loss: an incidental entry if there are many, then one of the
    /// commonest form but not its first, then the one that has been quiet longest.
    fn place_to_take(&self) -> usize {
        if let Some(free) = self.entries.iter().position(|entry| entry.count == 0) {
            return free;
        }
        let incidental = self.entries.iter().filter(|entry| entry.is_incidental != 0).count();
        let worth = |&place: &usize| {
            let entry = &self.entries[place];
            let alike = || self.entries.iter().filter(|other| other.form == entry.form);
            let is_spared = entry.is_incidental == 0 && incidental > INCIDENTAL_KEPT;
            let is_first = alike().all(|other| other.first >= entry.first);
            (is_spared, Reverse(alike().count()), is_first, entry.last)
        };
        (0..KEPT).min_by_key(worth).unwrap_or(0)
    }

    /// Adds a sentence, and gives its place.
    pub fn add(&mut self, topic: u64, now: u64, relevance: Relevance, sentence: &str) -> usize {
        let place = self.place_to_take();
        let text = &sentence.as_bytes()[..sentence.floor_char_boundary(SENTENCE_BYTES)];
        let (length, form) = (text.len() as u32, form_of(sentence));
        let entry = &mut self.entries[place];
        *entry = Entry { topic, first: now, last: now, length, form, ..Entry::new_zeroed() };
        entry.set_relevance(relevance);
        compiler_fence(Release);
        self.sentences[place][..text.len()].copy_from_slice(text);
        compiler_fence(Release);
        entry.count = 1;
        place
    }

    pub fn get(&self, place: usize) -> Option<Explanation> {
        let Entry { count, first, last, length, is_flush, is_wait, is_incidental, .. } =
            self.entries[place];
        let text = self.sentences[place].get(..length as usize).filter(|_| count != 0)?;
        let time = |nanos| SystemTime::UNIX_EPOCH + Duration::from_nanos(nanos);
        let rank = Some(self.rank).filter(|&rank| rank != NO_RANK);
        Some(Explanation {
            by: Identity { process: self.process, rank, device: self.device as u8 },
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
        let mut all: Vec<_> = (0..KEPT).filter_map(|place| self.get(place)).collect();
        all.sort_by_key(|explanation| explanation.first);
        all
    }
}

/// Every explanation that NICs, live or gone, have kept in `reports`.
pub fn read_journals(reports: &Path) -> io::Result<Vec<Explanation>> {
    let mut all = Vec::new();
    let mut pages = Pages::new_box_zeroed().map_err(|_| ErrorKind::OutOfMemory)?;
    for file in files_in(&reports.join(FOLDER))? {
        // A process may have been killed while it made its file, or be removing it now.
        let read = |mut file: std::fs::File| file.read_exact(pages.as_mut_bytes());
        if std::fs::File::open(file).and_then(read).is_ok() {
            all.extend(pages.all());
        }
    }
    Ok(all)
}
