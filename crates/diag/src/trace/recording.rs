//! The recording: the file to which devices append records. Writers map the file, so a killed
//! process loses no record.
//!
//! A one-page header is followed by chunks, each reserved by one writer. A chunk holds its length,
//! its writer's id, and then records up to the first zero word. All lengths are in 64-bit words.

use bitfield_struct::bitfield;
use bnxt_re_os::{Words, uncancelled};
use nix::time::{ClockId, clock_gettime};
use std::fs::File;
use std::io::{self, Write};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::atomic::Ordering::{Relaxed, Release};
use std::time::Duration;
use zerocopy::IntoBytes;

const FORMAT: u64 = u64::from_le_bytes(*b"bnxt-tr1");
// Indices of the header's words.
const MAGIC: usize = 0;
const CAPACITY: usize = 1;
const PAYLOADS: usize = 2;
const START: usize = 3;
const NEXT_CHUNK: usize = 4;
/// The time of the first lost record, or zero.
const STOPPED: usize = 5;
/// The errno that lost that record, or zero if the recording was full.
const ERRNO: usize = 6;

/// The words in the header and in a writer's first chunk. Later chunks double up to [`MAX_CHUNK`].
const PAGE: usize = 512;
const MAX_CHUNK: usize = 64 * PAGE;
const CHUNK_HEADER: usize = 2;

/// A record's first word, which is written last.
#[bitfield(u64)]
struct Head {
    #[bits(3)]
    kind: u8,
    /// Words in the body.
    #[bits(6)]
    words: usize,
    #[bits(55)]
    time: u64,
}

fn nanoseconds() -> u64 {
    let now = clock_gettime(ClockId::CLOCK_MONOTONIC).map(Duration::from).unwrap_or_default();
    now.as_secs() * 1_000_000_000 + u64::from(now.subsec_nanos())
}

/// Writes the header of a recording with a capacity of `bytes` to an empty file.
pub fn create(mut file: &File, bytes: u64, payloads: bool) -> io::Result<()> {
    let mut header = [0; PAGE];
    (header[MAGIC], header[CAPACITY], header[PAYLOADS]) = (FORMAT, bytes / 8, payloads.into());
    (header[START], header[NEXT_CHUNK]) = (nanoseconds(), PAGE as u64);
    file.write_all(header.as_bytes())
}

/// Appends one device's records.
pub struct Writer {
    /// Reopened for each chunk, since the program may close a kept descriptor and reuse its number.
    path: PathBuf,
    header: Words,
    start: u64,
    pub wants_payloads: bool,
    /// The offset of the writer's first chunk.
    id: Option<u64>,
    chunk: Words,
    used: usize,
    time: u64,
    is_stopped: bool,
}

impl Writer {
    pub fn open(path: &Path) -> io::Result<Self> {
        let file = File::options().read(true).write(true).open(path)?;
        let mut header = [0_u64; PAGE];
        if file.read_exact_at(header.as_mut_bytes(), 0).is_err() || header[MAGIC] != FORMAT {
            return Err(io::Error::other("it is not a recording that this version began"));
        }
        let mapped = Words::in_file(&file, 0, PAGE)?;
        Ok(Self {
            path: std::path::absolute(path)?,
            chunk: mapped.part(0, 0),
            header: mapped,
            start: header[START],
            wants_payloads: header[PAYLOADS] != 0,
            id: None,
            used: 0,
            time: 0,
            is_stopped: false,
        })
    }

    /// Reads the clock for the next record, which is otherwise stamped 1 ns after the previous one.
    #[inline]
    pub fn now(&mut self) -> &mut Self {
        if !self.is_stopped {
            self.time = self.time.max(nanoseconds().saturating_sub(self.start));
        }
        self
    }

    #[inline]
    pub fn append(&mut self, kind: u8, fixed: &[u64], rest: &[u64]) {
        let words = fixed.len() + rest.len();
        self.time += 1;
        if self.used + words >= self.chunk.all().len() && !self.next_chunk() {
            return;
        }
        let (head, body) = self.chunk.all()[self.used..=self.used + words].split_at(1);
        let (front, back) = body.split_at(fixed.len());
        front.iter().zip(fixed).for_each(|(word, &value)| word.store(value, Relaxed));
        back.iter().zip(rest).for_each(|(word, &value)| word.store(value, Relaxed));
        head[0]
            .store(Head::new().with_kind(kind).with_words(words).with_time(self.time).0, Release);
        self.used += 1 + words;
    }

    #[cold]
    fn next_chunk(&mut self) -> bool {
        if !self.is_stopped
            && let Err(errno) = uncancelled(|| self.reserve_chunk())
        {
            if self.header.all()[STOPPED].compare_exchange(0, self.time, Relaxed, Relaxed).is_ok() {
                self.header.store(ERRNO, [errno as u64]);
            }
            (self.is_stopped, self.used) = (true, self.chunk.all().len());
        }
        !self.is_stopped
    }

    /// Fails with an errno, or with zero if the recording is full or stopped.
    fn reserve_chunk(&mut self) -> Result<(), i32> {
        let words = (2 * self.chunk.all().len()).clamp(PAGE, MAX_CHUNK);
        let at = self.header.all()[NEXT_CHUNK].fetch_add(words as u64, Relaxed);
        if at + words as u64 > self.header.load::<1>(CAPACITY)[0]
            || self.header.load(STOPPED) != [0]
        {
            return Err(0);
        }
        let map = || {
            static ZEROS: [u8; 8 * PAGE] = [0; 8 * PAGE];
            let file = File::options().read(true).write(true).open(&self.path)?;
            // A store to a hole raises SIGBUS when the disk is full, so allocate the blocks. A write
            // extends the file first, since glibc's fallocate fallback races with other writers.
            file.write_all_at(&ZEROS, 8 * (at + (words - PAGE) as u64))?;
            nix::fcntl::posix_fallocate(&file, 8 * at as i64, 8 * words as i64)?;
            Words::in_file(&file, 8 * at, words)
        };
        let mapping = map().map_err(|error| error.raw_os_error().unwrap_or(nix::libc::EIO))?;
        (self.chunk, self.used) = (mapping, CHUNK_HEADER);
        self.chunk.store(0, [words as u64, *self.id.get_or_insert(at)]);
        Ok(())
    }
}

/// An undecoded record.
pub struct RawRecord<'a> {
    /// Nanoseconds since the recording was created.
    pub time: u64,
    pub writer: u64,
    pub kind: u8,
    pub body: &'a [u64],
}

/// A recording, read into memory.
pub struct Recording {
    words: Vec<u64>,
}

impl Recording {
    pub fn read(file: &File) -> io::Result<Self> {
        let mut words = vec![0; (file.metadata()?.len() as usize / 8).max(PAGE)];
        file.read_exact_at(words.as_mut_bytes(), 0)?;
        Ok(Self { words })
    }

    /// The time of the first lost record, and the error unless the recording was simply full.
    pub fn stopped(&self) -> Option<(u64, Option<io::Error>)> {
        let errno = Some(self.words[ERRNO] as i32).filter(|&errno| errno != 0);
        let error = errno.map(io::Error::from_raw_os_error);
        (self.words[STOPPED] != 0).then_some((self.words[STOPPED], error))
    }

    /// The records up to the first lost one, oldest first.
    pub fn records(&self) -> Vec<RawRecord<'_>> {
        let (mut records, mut rest) = (Vec::new(), &self.words[PAGE..]);
        // A chunk has no header if its writer died just after reserving it.
        while let [length, ..] = *rest
            && let Some((chunk, after)) = rest.split_at_checked((length as usize).max(PAGE))
        {
            let (writer, mut words) = (chunk[1], &chunk[CHUNK_HEADER..]);
            while let [head @ (1..), ref tail @ ..] = *words
                && let Some((body, next)) = tail.split_at_checked(Head(head).words())
            {
                let (time, kind) = (Head(head).time(), Head(head).kind());
                records.push(RawRecord { time, writer, kind, body });
                words = next;
            }
            rest = after;
        }
        let end = self.stopped().map_or(u64::MAX, |(time, _)| time);
        records.retain(|record| record.time < end);
        records.sort_by_key(|record| record.time);
        records
    }
}
