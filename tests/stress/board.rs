//! A mapped file on which workers show the director that they are getting on.
#![allow(unsafe_code)]

use memmap2::MmapRaw;
use std::fs::File;
use std::path::{Path, PathBuf};
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;

/// Places for a worker. When one dies, another takes its seat.
pub const SEATS: usize = 4;
/// A seat's threads: those that answer calls, those that make them, and a `fork` child.
pub const HOSTS: usize = 3;
pub const CALLERS: usize = 2;
pub const CHILD: usize = HOSTS + CALLERS;
const THREADS: usize = CHILD + 1;

/// What a run must have done, or it has shown nothing.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Tally {
    Requests,
    Messages,
    SharedReceives,
    Datagrams,
    DirectToShared,
    /// Only where the kernel lets one process write to another's memory.
    InletWrites,
    Sleeps,
    Revocations,
    DeathsNoticed,
    Forks,
}

impl Tally {
    pub const ALL: [Self; 10] = [
        Self::Requests,
        Self::Messages,
        Self::SharedReceives,
        Self::Datagrams,
        Self::DirectToShared,
        Self::InletWrites,
        Self::Sleeps,
        Self::Revocations,
        Self::DeathsNoticed,
        Self::Forks,
    ];
}

const TALLIES: usize = 2;
const FORK_ORDERS: usize = TALLIES + Tally::ALL.len();
const PULSES: usize = FORK_ORDERS + SEATS;
const WORDS: usize = PULSES + SEATS * THREADS;

#[derive(Clone)]
pub struct Board {
    words: &'static [AtomicU64; WORDS],
    folder: PathBuf,
}

impl Board {
    pub fn in_folder(folder: &Path) -> Self {
        let path = folder.join("board");
        let file = File::options().read(true).append(true).create(true).open(path).unwrap();
        file.set_len(8 * WORDS as u64).unwrap();
        let mapping = std::mem::ManuallyDrop::new(MmapRaw::map_raw(&file).unwrap());
        // SAFETY: it is that long, is never unmapped, and every process uses it as atomics.
        Self { words: unsafe { &*mapping.as_ptr().cast() }, folder: folder.into() }
    }

    /// Where a seat's worker takes calls.
    pub fn socket(&self, seat: usize) -> PathBuf {
        self.folder.join(seat.to_string())
    }

    /// Each mortal worker shares a lock on this, and its children inherit that.
    pub fn register(&self) -> File {
        File::open(self.folder.join("board")).unwrap()
    }

    /// Counts the director's rounds, from 1.
    pub fn round(&self) -> &AtomicU64 {
        &self.words[0]
    }

    /// Counts panics, on any thread of any worker.
    pub fn panics(&self) -> &AtomicU64 {
        &self.words[1]
    }

    pub fn tally(&self, tally: Tally) -> &AtomicU64 {
        &self.words[TALLIES + tally as usize]
    }

    pub fn count(&self, tally: Tally, amount: u64) {
        self.tally(tally).fetch_add(amount, SeqCst);
    }

    /// Not zero if the seat's worker is to fork.
    pub fn fork_order(&self, seat: usize) -> &AtomicU64 {
        &self.words[FORK_ORDERS + seat]
    }

    /// The round in which a thread last got something done, or zero if it has nothing to do.
    pub fn pulse(&self, seat: usize, thread: usize) -> &AtomicU64 {
        &self.words[PULSES + seat * THREADS + thread]
    }

    /// The seats and threads that have got nothing done in this round.
    pub fn laggards(&self) -> Vec<(usize, usize)> {
        let round = self.round().load(SeqCst);
        let all = (0..SEATS).flat_map(|seat| (0..THREADS).map(move |thread| (seat, thread)));
        all.filter(|&(seat, thread)| (1..round).contains(&self.pulse(seat, thread).load(SeqCst)))
            .collect()
    }
}
