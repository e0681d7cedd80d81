//! A reader that goes to sleep either sees what was written or is woken, and only once.

use crate::explore;
use bnxt_re_emulator::transport::shm::{
    Fragment, NeedWakeup, RequesterRing, ResponderRing, ShmRing,
};
use bnxt_re_os::{Barrier, MODEL_HAS_HEAVY_FENCE};
use loom::thread;

/// What the reader last told the writer.
#[derive(Clone, Copy, PartialEq)]
enum Start {
    Awake,
    Asleep,
    Polling,
}

const STARTS: [Start; 3] = [Start::Awake, Start::Asleep, Start::Polling];

/// Each process may or may not have `membarrier`.
fn barriers() -> [Barrier; 2] {
    [Barrier::new(), Barrier::new().towards(false)]
}

fn begin(flag: NeedWakeup<'_>, start: Start, barrier: Barrier) {
    match start {
        Start::Awake => {}
        Start::Asleep => assert!(!flag.request_wakeup()),
        Start::Polling => flag.announce_polling(barrier),
    }
    MODEL_HAS_HEAVY_FENCE.set(start == Start::Polling && barrier.is_asymmetric());
}

fn fall_asleep(flag: NeedWakeup<'_>, barrier: Barrier) {
    let heavy = flag.request_wakeup();
    assert_eq!(heavy, MODEL_HAS_HEAVY_FENCE.get(), "the writer's free fence needs its other half");
    NeedWakeup::fence_before_sleep(barrier, heavy);
}

fn explore_each_start(model: fn(Start, Barrier, Barrier)) {
    for start in STARTS {
        for reader in 0..2 {
            for writer in 0..2 {
                explore(6, move || model(start, barriers()[reader], barriers()[writer]));
            }
        }
    }
}

#[test]
fn a_request_is_seen_or_wakes_the_responder() {
    explore_each_start(|start, reader, writer| {
        let ring = ShmRing::private().unwrap();
        begin(ring.responder(), start, reader);
        let mut requests = RequesterRing::new(ring.clone());
        let requester = thread::spawn(move || {
            requests.send(&Fragment::default(), ());
            requests.memory().responder().needs_waking(writer)
        });
        fall_asleep(ring.responder(), reader);
        let seen = ResponderRing::new(ring).has_work();
        assert!(requester.join().unwrap() || seen, "the request was lost");
    });
}

#[test]
fn a_response_is_seen_or_wakes_the_requester() {
    explore_each_start(|start, reader, writer| {
        let ring = ShmRing::private().unwrap();
        begin(ring.requester(), start, reader);
        let mut requests = RequesterRing::new(ring.clone());
        requests.send(&Fragment::default(), ());
        let mut serving = ResponderRing::new(ring.clone());
        let responder = thread::spawn(move || {
            serving.accept();
            serving.acknowledge();
            serving.memory().requester().needs_waking(writer)
        });
        fall_asleep(ring.requester(), reader);
        let seen = requests.refresh();
        assert!(responder.join().unwrap() || seen, "the answer was lost");
    });
}

#[test]
fn one_sleep_costs_one_wake() {
    explore(6, || {
        let (ring, barrier) = (ShmRing::private().unwrap(), Barrier::new());
        begin(ring.responder(), Start::Asleep, barrier);
        let other = ring.clone();
        let writer = thread::spawn(move || other.responder().needs_waking(barrier));
        assert_ne!(ring.responder().needs_waking(barrier), writer.join().unwrap());
    });
}
