//! The journal's storage. In a launcher's folder it is a mapped file, so it outlives SIGKILL.

use crate::control::Identity;
use crate::device::aids::files_in;
use crate::memory::Mirrored;
use serde::{Deserialize, Serialize};
use std::fmt;
use std::io::{self, ErrorKind, Read};
use std::path::{Path, PathBuf};
use std::sync::atomic::{Ordering::Release, compiler_fence};
use std::time::{Duration, SystemTime};
use zerocopy::{FromBytes, FromZeros, IntoBytes};

const KEPT: usize = 64;
/// Flushes follow from other failures, so more than this many give way to those.
const FLUSHES_KEPT: usize = 4;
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
    is_flush: u32,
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
        let in_file = |reports: &Path| -> io::Result<_> {
            std::fs::create_dir_all(reports.join(FOLDER))?;
            let mut file = tempfile::NamedTempFile::new_in(reports.join(FOLDER))?;
            // Real blocks, since a store to a hole faults when the disk is full.
            io::Write::write_all(&mut file, &vec![0; size_of::<Self>()])?;
            Ok((Mirrored::in_file(file.as_file(), 0)?, Some(file.keep()?.1)))
        };
        // A program must not fail for want of a place to say why it might.
        let (mut pages, file): (Mirrored<Self>, _) = match reports.map(in_file) {
            Some(Ok(kept)) => kept,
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
    pub fn repeat(&mut self, topic: u64, now: u64) -> Option<(usize, u64)> {
        let mut used = self.entries.iter_mut().take_while(|entry| entry.count != 0).enumerate();
        let (place, entry) = used.find(|(_, entry)| entry.topic == topic)?;
        (entry.count, entry.last) = (entry.count + 1, now);
        Some((place, entry.count))
    }

    /// Takes a free place, or else the one that has been quiet longest, and says which.
    pub fn add(&mut self, topic: u64, now: u64, is_flush: bool, sentence: &str) -> usize {
        let flushes = self.entries.iter().filter(|entry| entry.is_flush != 0).count();
        let claim = |&place: &usize| {
            let Entry { count, is_flush, last, .. } = self.entries[place];
            (count != 0, is_flush == 0 && flushes > FLUSHES_KEPT, last)
        };
        let place = (0..KEPT).min_by_key(claim).unwrap_or(0);
        let text = &sentence.as_bytes()[..sentence.floor_char_boundary(SENTENCE_BYTES)];
        let entry = &mut self.entries[place];
        *entry = Entry {
            count: 0,
            topic,
            first: now,
            last: now,
            length: text.len() as u32,
            is_flush: is_flush.into(),
        };
        compiler_fence(Release);
        self.sentences[place][..text.len()].copy_from_slice(text);
        compiler_fence(Release);
        entry.count = 1;
        place
    }

    pub fn get(&self, place: usize) -> Option<Explanation> {
        let Entry { count, first, last, length, is_flush, .. } = self.entries[place];
        let text = self.sentences[place].get(..length as usize).filter(|_| count != 0)?;
        let time = |nanos| SystemTime::UNIX_EPOCH + Duration::from_nanos(nanos);
        let rank = Some(self.rank).filter(|&rank| rank != NO_RANK);
        Some(Explanation {
            by: Identity { process: self.process, rank, device: self.device as u8 },
            sentence: String::from_utf8_lossy(text).into(),
            is_flush: is_flush != 0,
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

/// The `most` latest explanations that NICs, live or gone, have kept in `reports`, oldest first,
/// and how many others there are.
pub fn read_explanations(reports: &Path, most: usize) -> io::Result<(Vec<Explanation>, usize)> {
    let (mut latest, mut seen) = (Vec::new(), 0);
    let mut pages = Pages::new_box_zeroed().map_err(|_| ErrorKind::OutOfMemory)?;
    for file in files_in(&reports.join(FOLDER))? {
        // A process may have been killed while it made its file, or be removing it now.
        let read = |mut file: std::fs::File| file.read_exact(pages.as_mut_bytes());
        if std::fs::File::open(file).and_then(read).is_ok() {
            latest.extend(pages.all().into_iter().inspect(|_| seen += 1));
            latest.sort_by_key(|explanation| std::cmp::Reverse(explanation.last));
            let mut flushes = 0;
            latest.retain(|explanation| {
                flushes += usize::from(explanation.is_flush);
                !explanation.is_flush || flushes <= FLUSHES_KEPT
            });
            latest.truncate(most);
        }
    }
    latest.sort_by_key(|explanation| explanation.first);
    let others = seen - latest.len();
    Ok((latest, others))
}
