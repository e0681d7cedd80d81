//! A mapped file in which workers report their progress to the supervisor.
#![allow(unsafe_code)]

use memmap2::MmapRaw;
use std::fs::File;
use std::path::{Path, PathBuf};
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;

/// Slots for workers. When a worker dies, another takes its slot.
pub const SLOTS: usize = 4;
/// A worker's threads: responders, requesters, and a `fork` child.
pub const RESPONDERS: usize = 3;
pub const REQUESTERS: usize = 2;
pub const CHILD: usize = RESPONDERS + REQUESTERS;
const THREADS: usize = CHILD + 1;

/// Events that must each occur in a run, or the run has tested too little.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Tally {
    Requests,
    Messages,
    SharedReceives,
    Datagrams,
    DirectToShared,
    /// Only where the kernel lets one process write to another's memory.
    CrossMemoryWrites,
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
        Self::CrossMemoryWrites,
        Self::Sleeps,
        Self::Revocations,
        Self::DeathsNoticed,
        Self::Forks,
    ];
}

const TALLIES: usize = 2;
const FORK_ORDERS: usize = TALLIES + Tally::ALL.len();
const HEARTBEATS: usize = FORK_ORDERS + SLOTS;
const WORDS: usize = HEARTBEATS + SLOTS * THREADS;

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

    /// The socket on which a slot's worker accepts sessions.
    pub fn socket(&self, slot: usize) -> PathBuf {
        self.folder.join(slot.to_string())
    }

    /// Each worker that can be killed holds a shared lock on this file, which its children inherit.
    pub fn register(&self) -> File {
        File::open(self.folder.join("board")).unwrap()
    }

    /// Counts the supervisor's rounds, from 1.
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

    /// Non-zero if the slot's worker is to fork.
    pub fn fork_order(&self, slot: usize) -> &AtomicU64 {
        &self.words[FORK_ORDERS + slot]
    }

    /// The round in which a thread last made progress, or zero if it is idle.
    pub fn heartbeat(&self, slot: usize, thread: usize) -> &AtomicU64 {
        &self.words[HEARTBEATS + slot * THREADS + thread]
    }

    /// The slots and threads that have made no progress in this round.
    pub fn stuck_threads(&self) -> Vec<(usize, usize)> {
        let round = self.round().load(SeqCst);
        let all = (0..SLOTS).flat_map(|slot| (0..THREADS).map(move |thread| (slot, thread)));
        all.filter(|&(slot, thread)| {
            (1..round).contains(&self.heartbeat(slot, thread).load(SeqCst))
        })
        .collect()
    }
}
