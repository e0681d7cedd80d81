//! The lower bound on any latency: a bare ping-pong on two cache lines of a shared mapping.
#![allow(unsafe_code)]

use anyhow::{Context, Result};
use memmap2::MmapRaw;
use std::fs::File;
use std::ops::Range;
use std::path::Path;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Release};

/// The time to move a line between cores depends on its address, so slices rotate among this many
/// pairs.
const PAIRS: usize = 16;
/// Processors prefetch the adjacent cache line, so the words are two lines apart.
const SPACING: usize = 128;
/// After this many spins the other process is presumed descheduled, so this one yields.
const SPINS_BEFORE_YIELD: u32 = 1 << 14;

pub struct CacheLines {
    mapping: MmapRaw,
    pair: usize,
}

impl CacheLines {
    /// Maps the lines that both processes find in this directory.
    pub fn open(directory: &Path) -> Result<Self> {
        let map = || {
            let path = directory.join("cache-lines");
            let file =
                File::options().read(true).write(true).create(true).truncate(false).open(path)?;
            file.set_len((2 * PAIRS * SPACING) as u64)?;
            MmapRaw::map_raw(&file)
        };
        Ok(Self { mapping: map().context("cannot map the shared cache lines")?, pair: 0 })
    }

    pub fn next_pair(&mut self) {
        self.pair = (self.pair + 1) % PAIRS;
    }

    fn word(&self, side: usize) -> &AtomicU64 {
        let offset = (2 * self.pair + side) * SPACING;
        assert!(offset + 8 <= self.mapping.len());
        // SAFETY: the word is aligned, inside a mapping that outlives the borrow, and reached
        // only by atomics in both processes.
        unsafe { AtomicU64::from_ptr(self.mapping.as_mut_ptr().add(offset).cast()) }
    }

    /// Makes one round trip for each number.
    pub fn ping_pong(&self, is_initiator: bool, numbers: Range<u64>) {
        let (ping, pong) = (self.word(0), self.word(1));
        for number in numbers {
            if is_initiator {
                ping.store(number, Release);
                await_value(pong, number);
            } else {
                await_value(ping, number);
                pong.store(number, Release);
            }
        }
    }
}

#[inline]
fn await_value(word: &AtomicU64, value: u64) {
    while !(0..SPINS_BEFORE_YIELD).any(|_| word.load(Acquire) == value) {
        std::thread::yield_now();
    }
}
