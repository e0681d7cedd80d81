//! A set of descriptor numbers that a hook can test with one load, even in a signal handler.

use std::os::fd::RawFd;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed};

/// Linux's default for `fs.nr_open`.
const CAPACITY: usize = 1 << 20;

/// A bitmap of descriptors. It ignores numbers that are negative or [too high](Self::is_beyond).
pub struct DescriptorSet {
    words: [AtomicU64; CAPACITY / 64],
    /// One more than the highest number ever inserted.
    end: AtomicUsize,
}

impl DescriptorSet {
    pub const fn new() -> Self {
        Self { words: [const { AtomicU64::new(0) }; _], end: AtomicUsize::new(0) }
    }

    #[inline]
    pub fn is_beyond(descriptor: RawFd) -> bool {
        descriptor >= CAPACITY as RawFd
    }

    #[inline]
    fn place(&self, descriptor: RawFd) -> Option<(&AtomicU64, u64)> {
        Some((self.words.get(descriptor as usize / 64)?, 1 << (descriptor as usize % 64)))
    }

    #[inline]
    pub fn contains(&self, descriptor: RawFd) -> bool {
        self.place(descriptor).is_some_and(|(word, bit)| word.load(Relaxed) & bit != 0)
    }

    pub fn insert(&self, descriptor: RawFd) {
        if let Some((word, bit)) = self.place(descriptor) {
            self.end.fetch_max(descriptor as usize + 1, Relaxed);
            word.fetch_or(bit, Relaxed);
        }
    }

    pub fn remove(&self, descriptor: RawFd) {
        if let Some((word, bit)) = self.place(descriptor) {
            word.fetch_and(!bit, Relaxed);
        }
    }

    /// The members from `first` to `last`, in order.
    pub fn within(&self, first: u32, last: u32) -> impl Iterator<Item = RawFd> {
        let end = self.end.load(Relaxed).min(last as usize + 1);
        (first as usize..end).map(|number| number as RawFd).filter(|&it| self.contains(it))
    }
}
