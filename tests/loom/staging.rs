//! A window's fragment leaves only when no writer is pending: each operation leaves once, whole.

use crate::explore;
use bnxt_re::comm::Op;
use bnxt_re::comm::test_support::{Operation, RmaOpcode, SpareFragments, Staging};
use loom::sync::Mutex;
use loom::thread;
use std::sync::Arc;

/// A put of one word, after its header.
const PUT_WORDS: usize = 2;

/// A window's origin. The mutex stands for the engine's, and has what has left for each target.
struct Origin {
    staging: Staging,
    engine: Mutex<(SpareFragments, [Vec<u64>; 2])>,
}

fn header(value: u64) -> Operation {
    Operation::of(RmaOpcode::Update, Op::Replace, 8 * value as usize, 8)
}

impl Origin {
    /// Target 0 starts with a fragment.
    fn new(words: usize) -> Arc<Self> {
        let (staging, mut free) = (Staging::new(2, words), SpareFragments::new());
        staging.open(0, PUT_WORDS, &mut free);
        Arc::new(Self { staging, engine: Mutex::new((free, Default::default())) })
    }

    /// Sends a target's fragment, and perhaps opens another.
    fn seal(&self, target: usize, reopen: bool) {
        let (free, sent) = &mut *self.engine.lock().unwrap();
        let (words, writes) = self.staging.close(target, free).unwrap_or_default();
        assert_eq!(words.len(), PUT_WORDS * writes as usize);
        for &[first, value] in words.as_chunks().0 {
            assert_eq!(first, header(value).into_bits(), "it left before its operand came");
            sent[target].push(value);
        }
        if reopen {
            self.staging.open(target, PUT_WORDS, free);
        }
    }

    fn put(&self, target: usize, value: u64) {
        while !self.staging.write(target, header(value), None, &value.to_ne_bytes()) {
            self.seal(target, true);
        }
    }

    fn writer(self: &Arc<Self>, target: usize, values: &'static [u64]) -> thread::JoinHandle<()> {
        let origin = self.clone();
        thread::spawn(move || values.iter().for_each(|&value| origin.put(target, value)))
    }

    fn flush(&self, target: usize) -> Vec<u64> {
        self.seal(target, false);
        self.engine.lock().unwrap().1[target].clone()
    }
}

#[test]
fn a_fragment_waits_for_each_of_its_writers() {
    explore(2, || {
        let origin = Origin::new(2 * PUT_WORDS);
        let writers = [origin.writer(0, &[1]), origin.writer(0, &[2])];
        origin.seal(0, false);
        writers.into_iter().for_each(|writer| writer.join().unwrap());
        let sent = origin.flush(0);
        assert!(sent == [1, 2] || sent == [2, 1], "{sent:?}");
    });
}

#[test]
fn writers_that_overflow_a_fragment_lose_nothing_and_keep_their_order() {
    // The second put finds the fragment full, or has room for its header alone.
    for words in [PUT_WORDS, PUT_WORDS + 1] {
        explore(2, move || {
            let origin = Origin::new(words);
            let other = origin.writer(0, &[1, 2]);
            origin.put(0, 3);
            other.join().unwrap();
            let sent = origin.flush(0);
            assert!(
                [[1, 2, 3], [1, 3, 2], [3, 1, 2]].iter().any(|order| sent == order),
                "{sent:?}"
            );
        });
    }
}

#[test]
fn a_fragment_goes_to_its_next_target_empty() {
    explore(3, || {
        let origin = Origin::new(2 * PUT_WORDS);
        let writer = origin.writer(0, &[1]);
        origin.seal(0, false);
        origin.put(1, 2);
        writer.join().unwrap();
        assert_eq!([origin.flush(0), origin.flush(1)], [[1], [2]]);
    });
}
