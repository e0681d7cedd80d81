//! Fragments, responses and NAKs cross a ring intact, even in reused slots.

use crate::explore;
use bnxt_re::{Key, Refusal};
use bnxt_re_emulator::transport::shm::{
    Fragment, RequesterRing, ResponderRing, Route, ShmRing, Tag,
};
use loom::thread;
use std::sync::atomic::Ordering::Relaxed;

/// One more than the ring has slots.
const FRAGMENTS: u32 = 3;

/// A fragment of which every word depends on its number.
fn fragment(number: u32) -> Fragment {
    Fragment {
        tag: Tag::new().with_length(number as u16),
        route: Route::new().with_to(10 + number),
        immediate: 20 + number,
        key: Key(30 + number),
        address: (40 + number).into(),
        remaining: number,
    }
}

fn operands(number: u32) -> [u64; 2] {
    [60 + number, 70 + number].map(u64::from)
}

fn refusal(number: u32) -> Refusal {
    Refusal::Psn { expected: u32::MAX - number, got: u32::MAX }
}

fn serve(mut ring: ResponderRing, refused: u32) {
    for number in 1..=FRAGMENTS {
        while !ring.has_work() {
            thread::yield_now();
        }
        let (got, _) = ring.peek().expect("it has work");
        assert_eq!(format!("{got:?}"), format!("{:?}", fragment(number)));
        assert_eq!(ring.operands().each_ref().map(|word| word.load(Relaxed)), operands(number));
        if number == refused {
            ring.refuse(&refusal(number));
        } else {
            ring.operands()[0].store((80 + number).into(), Relaxed);
            ring.accept();
        }
        ring.acknowledge();
    }
}

fn request(mut ring: RequesterRing<u32>, refused: u32) {
    // loom cannot follow a payload's copy, so read the returned word from the slot itself.
    let mut slots = ResponderRing::new(ring.memory().clone());
    let (mut sent, mut answered) = (0, 0);
    while answered < FRAGMENTS {
        while sent < FRAGMENTS && ring.reserve(8).is_some() {
            sent += 1;
            let [operand, compare] = operands(sent);
            ring.set_operands(operand, compare);
            ring.send(&fragment(sent), sent);
        }
        while !ring.refresh() {
            thread::yield_now();
        }
        while let Some(response) = ring.take() {
            answered += 1;
            assert_eq!(response.note, answered);
            let verdict = response.may_be_nak().then(|| response.refusal()).flatten();
            assert_eq!(verdict, (answered == refused).then(|| refusal(answered)));
            if verdict.is_none() {
                assert_eq!(slots.operands()[0].load(Relaxed), u64::from(80 + answered));
            }
            slots.accept();
        }
    }
}

#[test]
fn each_fragment_gets_its_own_response() {
    for refused in 0..=FRAGMENTS {
        explore(3, move || {
            let memory = ShmRing::private().unwrap();
            let serving = ResponderRing::new(memory.clone());
            let responder = thread::spawn(move || serve(serving, refused));
            request(RequesterRing::new(memory), refused);
            responder.join().unwrap();
        });
    }
}
