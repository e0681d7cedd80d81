//! The active fragments, which any number of threads fill with no lock.
//!
//! A writer reserves its words with one addition, and stores its header last. Whoever closes the
//! fragment waits for each header in turn, so it leaves only when no writer is pending.

use super::Operation;
use crate::memory::sync::{AtomicU64, yield_now};
use std::sync::OnceLock;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

/// The state of a target with no fragment: one that is more than full.
const NONE: u64 = 1 << 24;
/// The header of the first operation that did not fit.
const END: u64 = Operation::new().with_is_part(true).into_bits();

/// A target's fragment, above the words that have been reserved in it.
#[repr(align(64))]
struct Active(AtomicU64);

/// One window's fragments.
pub struct Staging {
    targets: Box<[Active]>,
    /// Made when first needed. One that is not active holds only zeros.
    fragments: Box<[OnceLock<Box<[AtomicU64]>>]>,
    words: usize,
}

/// The fragments that no target has. Holding it is what lets a thread open and close them.
pub struct FreeList(Vec<u32>);

impl Staging {
    /// Room for a fragment of `words` for each target.
    pub fn new(targets: usize, words: usize) -> (Self, FreeList) {
        let staging = Self {
            targets: (0..targets).map(|_| Active(AtomicU64::new(NONE))).collect(),
            fragments: (0..targets).map(|_| OnceLock::new()).collect(),
            words,
        };
        (staging, FreeList((0..targets as u32).rev().collect()))
    }

    #[inline(always)]
    fn split(&self, state: u64) -> (&[AtomicU64], usize) {
        let fragment = self.fragments.get((state >> 32) as usize).and_then(OnceLock::get);
        (fragment.map_or(&[], |words| words), state as u32 as usize)
    }

    /// Adds an operation to a target's fragment, unless there is none or it is full. The caller
    /// must then [close](Self::close) it and [open](Self::open) another.
    #[inline(always)]
    pub fn write(
        &self,
        target: usize,
        header: Operation,
        ticket: Option<u64>,
        operands: &[u8],
    ) -> bool {
        let words = 1 + usize::from(ticket.is_some()) + operands.len().div_ceil(8);
        let (fragment, at) = self.split(self.targets[target].0.fetch_add(words as u64, Acquire));
        let Some([first, rest @ ..]) = fragment.get(at..at + words) else {
            fragment.get(at).inspect(|word| word.store(END, Release));
            return false;
        };
        let (whole, tail) = operands.as_chunks();
        let (for_ticket, rest) = rest.split_at(usize::from(ticket.is_some()));
        for_ticket.iter().zip(ticket).for_each(|(word, ticket)| word.store(ticket, Relaxed));
        rest.iter()
            .zip(whole)
            .for_each(|(word, bytes)| word.store(u64::from_ne_bytes(*bytes), Relaxed));
        if !tail.is_empty() {
            let mut bytes = [0; 8];
            bytes[..tail.len()].copy_from_slice(tail);
            rest[whole.len()].store(u64::from_ne_bytes(bytes), Relaxed);
        }
        first.store(header.into_bits(), Release);
        true
    }

    /// Gives a fragment to a target that has none.
    pub fn open(&self, target: usize, free: &mut FreeList) {
        let index = free.0.pop().expect("there is one for each target");
        let zeros = || (0..self.words).map(|_| AtomicU64::new(0)).collect();
        self.fragments[index as usize].get_or_init(zeros);
        self.targets[target].0.store(u64::from(index) << 32, Release);
    }

    /// Takes away a target's fragment, waits for its writers and moves its operations to `into`.
    /// It gives the number of puts and accumulates that they complete.
    pub fn close(&self, target: usize, free: &mut FreeList, into: &mut Vec<u64>) -> u32 {
        let state = self.targets[target].0.swap(NONE, Acquire);
        let (fragment, reserved) = self.split(state);
        into.clear();
        if reserved as u64 >= NONE {
            return 0;
        }
        let (used, mut end, mut writes) = (&fragment[..reserved.min(fragment.len())], 0, 0);
        while let Some(word) = used.get(end) {
            match word.load(Acquire) {
                0 => yield_now(),
                END => break,
                header => {
                    let header = Operation::from_bits(header);
                    writes += u32::from(header.verb() == super::Verb::Update && !header.is_part());
                    end += header.words();
                }
            }
        }
        into.extend(used[..end].iter().map(|word| word.load(Relaxed)));
        used.iter().for_each(|word| word.store(0, Relaxed));
        free.0.push((state >> 32) as u32);
        writes
    }
}
