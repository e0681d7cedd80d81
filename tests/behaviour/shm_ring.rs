//! The two ends of a shared-memory ring, with no device.

use crate::support::*;
use bnxt_re_emulator::transport::shm::{Fragment, RequesterRing, ResponderRing, ShmRing, Tag};
use bnxt_re_os::Barrier;
use nix::sys::memfd::{MFdFlags, memfd_create};
use std::fs::File;

#[test]
fn memory_that_could_shrink_is_not_mapped() {
    let (_, sealed) = ShmRing::create().unwrap();
    let unsealed = File::from(memfd_create("unsealed", MFdFlags::MFD_CLOEXEC).unwrap());
    unsealed.set_len(sealed.metadata().unwrap().len()).unwrap();
    ShmRing::attach(&sealed).unwrap();
    says(ShmRing::attach(&unsealed).unwrap_err(), "not sealed");
}

#[test]
fn more_answers_than_requests_answer_nothing() {
    let ring = ShmRing::private().unwrap();
    let (mut requests, mut serving) = (RequesterRing::new(ring.clone()), ResponderRing::new(ring));
    requests.send(&Fragment::default(), 'a');
    (0..2).for_each(|_| serving.accept());
    serving.acknowledge();
    assert!(!requests.refresh() && requests.take().is_none());
    requests.send(&Fragment::default(), 'b');
    assert!(requests.refresh());
    assert_eq!([(); 3].map(|()| Some(requests.take()?.note)), [Some('a'), Some('b'), None]);
}

#[test]
fn one_writer_is_told_to_wake_a_reader() {
    let ring = ShmRing::private().unwrap();
    let word = ring.responder();
    word.request_wakeup();
    assert!(word.needs_waking(Barrier::new()));
    assert!(!word.is_asleep() && !word.needs_waking(Barrier::new()) && !word.request_wakeup());
}

#[test]
fn a_ring_that_keeps_up_stays_in_its_first_pages_though_nothing_is_signalled() {
    let ring = ShmRing::private().unwrap();
    let (mut requests, mut serving) = (RequesterRing::new(ring.clone()), ResponderRing::new(ring));
    let tag = Tag::new().with_length(1000);
    let start = requests.reserve(1000).unwrap().address();
    for _ in 0..100 {
        assert!(requests.reserve(1000).unwrap().address() < start + 4096);
        requests.send(&Fragment { tag, remaining: 1000, ..Fragment::default() }, ());
        serving.accept();
        serving.acknowledge();
        if requests.needs_polling() && requests.refresh() {
            while requests.take().is_some() {}
        }
    }
}
