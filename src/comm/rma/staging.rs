//! The active fragments, which collect small operations from any number of threads.
//!
//! Each target's fragment has its own lock, so it is sent only when no thread is writing to it. The
//! lock is biased: a single busy thread takes it with no atomic instruction.

use super::{Operation, RmaOpcode};
use bnxt_re_os::{Barrier, BiasedLock};
use zerocopy::IntoBytes;

/// A fragment holds about this many operations, so that the target applies one while the next
/// fills.
const OPERATIONS: usize = 256;

/// A fragment, the words used in it, and how many puts and accumulates it completes.
#[derive(Default)]
struct Active {
    words: Vec<u64>,
    used: usize,
    writes: u32,
}

/// One window's fragments.
pub struct Staging {
    targets: Box<[BiasedLock<Active>]>,
    words: usize,
    operations: usize,
}

/// Fragments that are not in use.
pub type SpareFragments = Vec<Vec<u64>>;

impl Staging {
    /// Makes the staging for fragments of up to `words`, with no fragment open yet.
    pub fn new(targets: usize, words: usize) -> Self {
        let barrier = Barrier::new();
        let targets = (0..targets).map(|_| BiasedLock::new(Active::default(), barrier)).collect();
        Self { targets, words, operations: OPERATIONS }
    }

    /// Makes it fill each fragment, for a device on which a post costs more than the overlap gains.
    pub fn filling(self) -> Self {
        Self { operations: self.words, ..self }
    }

    /// Adds an operation to a target's fragment. Returns `false` if there is none or it is full:
    /// the caller must then [close](Self::close) it and [open](Self::open) another.
    #[inline(always)]
    pub fn write(
        &self,
        target: usize,
        header: Operation,
        tag: Option<u64>,
        operands: &[u8],
    ) -> bool {
        let leading = 1 + usize::from(tag.is_some());
        let words = leading + operands.len().div_ceil(8);
        let active = &mut *self.targets[target].lock();
        let Some(room) = active.words.get_mut(active.used..active.used + words) else {
            return false;
        };
        // Padding must not show what the fragment held before.
        room[words - 1] = 0;
        room[0] = header.into_bits();
        if let Some(tag) = tag {
            room[1] = tag;
        }
        room[leading..].as_mut_bytes()[..operands.len()].copy_from_slice(operands);
        active.used += words;
        active.writes += u32::from(header.opcode() == RmaOpcode::Update && !header.is_part());
        true
    }

    /// Gives a fragment to a target that has none, for operations of `each` words.
    pub fn open(&self, target: usize, each: usize, free: &mut SpareFragments) {
        let mut words = free.pop().unwrap_or_default();
        words.resize(self.words.min(self.operations * each), 0);
        self.targets[target].lock().words = words;
    }

    /// Closes a target's fragment. Returns its operations, if it has any, and the number of puts
    /// and accumulates that they complete.
    pub fn close(&self, target: usize, free: &mut SpareFragments) -> Option<(Vec<u64>, u32)> {
        let Active { mut words, used, writes } = std::mem::take(&mut *self.targets[target].lock());
        if used == 0 {
            free.extend(Some(words).filter(|words| !words.is_empty()));
            return None;
        }
        words.truncate(used);
        Some((words, writes))
    }
}
