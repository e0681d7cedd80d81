//! What each message holds, so that its receiver can check it.
//!
//! Messages are numbered. A small message is derived wholly from its number. A large one has its
//! number stamped at both ends, around a body that changes with each batch.

use std::ops::Range;

/// The longest message that goes inline, and is checked whole in the timed loop.
pub const SMALL: usize = 64;
/// The most small one-sided messages in a batch. Each has its own slot in the target's region.
pub const SLOTS: usize = 1 << 17;
const STAMP: usize = 8;
/// An odd constant, which makes each word of a message differ from the next in every byte.
const STEP: u64 = 0x9e37_79b9_7f4a_7c15;

/// The payload of a small message, which the caller truncates to the message's size.
#[inline(always)]
pub fn small(number: u64) -> [[u8; 8]; SMALL / 8] {
    std::array::from_fn(|at| number.wrapping_add(STEP.wrapping_mul(at as u64)).to_le_bytes())
}

/// Marks a large message with its number.
#[inline(always)]
pub fn stamp(message: &mut [u8], number: u64) {
    let tail = message.len() - STAMP;
    message[..STAMP].copy_from_slice(&number.to_le_bytes());
    message[tail..].copy_from_slice(&number.to_le_bytes());
}

#[inline(always)]
pub fn has_stamps(message: &[u8], number: u64) -> bool {
    let stamp = number.to_le_bytes();
    message.first_chunk() == Some(&stamp) && message.last_chunk() == Some(&stamp)
}

/// Writes the last large message of a batch. The others differ only in their stamps.
pub fn fill_large(message: &mut [u8], batch: &Range<u64>) {
    let mut word = batch.start.wrapping_mul(STEP).rotate_left(32);
    let (words, _under_the_stamp) = message.as_chunks_mut();
    for place in words {
        word = word.wrapping_add(STEP);
        *place = word.to_le_bytes();
    }
    stamp(message, batch.end - 1);
}

/// The bytes that a batch leaves in the target: each small message in turn, or the last large one.
pub fn image(size: usize, batch: &Range<u64>) -> Vec<u8> {
    let mut bytes = Vec::new();
    if size <= SMALL {
        batch.clone().for_each(|number| bytes.extend(&small(number).as_flattened()[..size]));
    } else {
        bytes.resize(size, 0);
        fill_large(&mut bytes, batch);
    }
    bytes
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_stale_small_message_differs_at_every_size() {
        for size in 1..=SMALL {
            assert_ne!(image(size, &(255..256)), image(size, &(256..257)), "{size} bytes");
        }
    }

    #[test]
    fn a_stale_large_body_differs_in_every_word() {
        let (old, new) = (image(4099, &(1..9)), image(4099, &(9..17)));
        assert!(old.chunks_exact(8).zip(new.chunks_exact(8)).all(|(old, new)| old != new));
    }

    #[test]
    fn both_stamps_are_checked() {
        for damaged in [0, 99] {
            let mut message = image(100, &(1..8));
            assert!(has_stamps(&message, 7));
            message[damaged] ^= 1;
            assert!(!has_stamps(&message, 7));
        }
    }
}
