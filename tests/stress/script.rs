//! A batch of requests. Both ends derive it from a seed, with every byte that they must see.

use crate::support::pattern;
use fastrand::Rng;
use std::sync::LazyLock;

pub const REGION_BYTES: usize = 128 << 10;
/// Several fragments.
pub const LONGEST: usize = 100_000;
pub const MOST_STEPS: usize = 24;

pub type Bytes = &'static [u8];

/// A piece of a long random string, so that no two are alike.
pub fn noise(rng: &mut Rng, len: usize) -> Bytes {
    static NOISE: LazyLock<Vec<u8>> = LazyLock::new(|| pattern(0, 2 * REGION_BYTES));
    &NOISE[rng.usize(..REGION_BYTES)..][..len]
}

pub enum Step {
    Send { bytes: Bytes },
    Write { bytes: Bytes, at: usize, notifies: bool },
    Read { at: usize, finds: Vec<u8> },
    Add { at: usize, addend: u64, finds: u64 },
    Swap { at: usize, expected: u64, new: u64, finds: u64 },
}

pub struct Batch {
    pub steps: Vec<Step>,
    /// The region before them, and after.
    pub before: Bytes,
    pub after: Vec<u8>,
}

/// Which requests a batch has.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub enum Mix {
    Anything,
    Datagrams,
    /// Small WRITEs that each find the responder asleep, enough to start cross-memory writes.
    SlowWrites,
}

impl Batch {
    pub fn new(seed: u64, mix: Mix) -> Self {
        let rng = &mut Rng::with_seed(seed);
        let before = noise(rng, REGION_BYTES);
        let mut batch = Self { steps: Vec::new(), before, after: before.to_vec() };
        let (size, count) = (rng.usize(..12), rng.usize(1..=MOST_STEPS));
        let sizes = [16, 96, 4096, LONGEST];
        let (kinds, longest, count) = match mix {
            // Some batches have no message, and so give the responder no reason to poll.
            Mix::Anything => {
                (rng.choice([0..8, 0..8, 3..8, 3..5]).unwrap(), sizes[size % 4], count)
            }
            Mix::Datagrams => (0..1, sizes[size % 3], count),
            Mix::SlowWrites => (3..5, sizes[size % 2], 48),
        };
        for _ in 0..count {
            let (kind, len) = (rng.u8(kinds.clone()), rng.usize(..=longest));
            // Close together, so that a request which is repeated or out of order shows.
            let at = rng.usize(..=(2 * longest).min(REGION_BYTES - LONGEST));
            let step = batch.step(kind, at, noise(rng, len), rng);
            batch.steps.push(step);
        }
        batch
    }

    fn step(&mut self, kind: u8, at: usize, bytes: Bytes, rng: &mut Rng) -> Step {
        let range = at..at + bytes.len();
        match kind {
            0 | 1 => Step::Send { bytes },
            2..=4 => {
                self.after[range].copy_from_slice(bytes);
                Step::Write { bytes, at, notifies: kind == 2 }
            }
            5 => Step::Read { at, finds: self.after[range].to_vec() },
            _ => {
                let (at, operand) = (at & !7, rng.u64(..));
                let word = self.after[at..].first_chunk_mut().unwrap();
                let finds = u64::from_ne_bytes(*word);
                if kind == 6 {
                    *word = finds.wrapping_add(operand).to_ne_bytes();
                    return Step::Add { at, addend: operand, finds };
                }
                let expected = finds ^ rng.u64(..2);
                *word = if expected == finds { operand } else { finds }.to_ne_bytes();
                Step::Swap { at, expected, new: operand, finds }
            }
        }
    }

    /// Each receive that it completes: the step, which is the immediate, the length and the data.
    pub fn messages(&self) -> Vec<(u32, usize, Bytes)> {
        let message = |(index, step): (u32, &Step)| match *step {
            Step::Send { bytes } => Some((index, bytes.len(), bytes)),
            Step::Write { bytes, notifies: true, .. } => Some((index, bytes.len(), &[][..])),
            _ => None,
        };
        (0..).zip(&self.steps).filter_map(message).collect()
    }
}
