//! Choices drawn from the fuzzer's bytes. Zeroes and exhausted input select valid choices, so that
//! most sequences reach deep states.

use arbitrary::{Arbitrary, Unstructured};
use bnxt_re_emulator::transport::shm::FRAGMENT_BYTES;

const MAX_STEPS: u32 = 200;

pub struct Input<'a> {
    bytes: Unstructured<'a>,
    steps: u32,
}

impl<'a> Input<'a> {
    pub fn new(bytes: &'a [u8]) -> Self {
        Self { bytes: Unstructured::new(bytes), steps: 0 }
    }

    /// Whether to take another step.
    pub fn goes_on(&mut self) -> bool {
        self.steps += 1;
        !self.bytes.is_empty() && self.steps <= MAX_STEPS
    }

    pub fn any<T: Arbitrary<'a> + Default>(&mut self) -> T {
        self.bytes.arbitrary().unwrap_or_default()
    }

    /// A number below `limit`, which is at most 256.
    pub fn below(&mut self, limit: usize) -> usize {
        usize::from(self.any::<u8>()) % limit
    }

    pub fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[self.below(choices.len())]
    }

    /// True once in 32 times. The bytes are ones that mutations do not favour.
    pub fn rarely(&mut self) -> bool {
        (0xa0..0xa8).contains(&self.any::<u8>())
    }

    /// `valid`, or rarely anything.
    pub fn mostly<T: Arbitrary<'a> + Default>(&mut self, valid: T) -> T {
        if self.rarely() { self.any() } else { valid }
    }

    /// A message length, near one of the sizes at which the device changes path.
    pub fn length(&mut self) -> u32 {
        let small = u32::from(self.any::<u8>());
        let length = match self.below(8) {
            0 | 1 => 8,
            2 | 3 => small % 32,
            4 => small,
            5 => 4096 - 128 + small,
            6 => FRAGMENT_BYTES - 128 + small,
            _ => small << 8 | small,
        };
        self.mostly(length)
    }
}
