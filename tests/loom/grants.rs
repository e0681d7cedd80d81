//! Revoking a grant against a requester that is using it.

use crate::explore;
use bnxt_re::Key;
use bnxt_re_emulator::transport::shm::{MappingIssuer, ShmRing, Ticket};
use bnxt_re_os::Barrier;
use loom::cell::UnsafeCell;
use loom::sync::Arc;
use loom::sync::atomic::AtomicU32;
use loom::thread;
use std::sync::atomic::Ordering::Relaxed;

const KEY: Key = Key(0x1234);

fn granted() -> (ShmRing, MappingIssuer, Ticket) {
    let lane = ShmRing::private().unwrap();
    let mut issuer = MappingIssuer::new(lane.clone());
    let ticket = issuer.issue(KEY).unwrap();
    (lane, issuer, ticket)
}

fn wait_until_unused(lane: &ShmRing, ticket: Ticket) {
    Barrier::new().heavy_everywhere();
    while ticket.is_in_use(lane) {
        thread::yield_now();
    }
}

/// Starts a requester that uses the grant twice. It gives the number of uses that began.
fn use_twice(
    lane: &ShmRing,
    ticket: Ticket,
    touch: impl Fn() + 'static,
) -> thread::JoinHandle<u32> {
    let lane = lane.clone();
    thread::spawn(move || {
        let once = |_: &u32| {
            let pass = ticket.enter(&lane, Barrier::new(), 16, 8);
            pass.inspect(|_| touch()).map(|pass| pass.finish(1)).is_some()
        };
        (0..2).filter(once).count() as u32
    })
}

#[test]
fn nothing_touches_memory_once_it_is_not_in_use() {
    for reissued in [false, true] {
        explore(5, move || {
            let (lane, mut issuer, ticket) = granted();
            // loom fails the model if two accesses to this are not ordered.
            let memory = Arc::new(UnsafeCell::new(()));
            let touch = move || memory.with_mut(|_| ());
            let requester = use_twice(&lane, ticket, touch.clone());
            issuer.revoke(ticket);
            if reissued {
                // The next grant takes the same place, and must not revive the old ticket.
                issuer.issue(Key(KEY.0 + 1)).unwrap();
            }
            wait_until_unused(&lane, ticket);
            touch();
            let packets = issuer.packets(ticket);
            assert_eq!(packets, requester.join().unwrap());
        });
    }
}

#[test]
fn a_use_that_is_given_up_is_over_too() {
    explore(5, || {
        let (lane, mut issuer, ticket) = granted();
        let memory = Arc::new(UnsafeCell::new(()));
        let (mapped, peers_lane) = (memory.clone(), lane.clone());
        let requester = thread::spawn(move || {
            if let Some(_pass) = ticket.enter(&peers_lane, Barrier::new(), 16, 8) {
                mapped.with_mut(|_| ());
            }
        });
        issuer.revoke(ticket);
        wait_until_unused(&lane, ticket);
        memory.with_mut(|_| ());
        requester.join().unwrap();
    });
}

#[test]
fn a_use_that_goes_on_names_its_own_bytes() {
    explore(5, || {
        let (lane, mut issuer, ticket) = granted();
        let (other, memory) =
            (issuer.issue(Key(KEY.0 + 1)).unwrap(), Arc::new(UnsafeCell::new(())));
        let (mapped, peers_lane) = (memory.clone(), lane.clone());
        let requester = thread::spawn(move || {
            if let Some(_pass) = ticket.enter(&peers_lane, Barrier::new(), 16, 8) {
                mapped.with_mut(|_| ());
            }
            other.enter(&peers_lane, Barrier::new(), 64, 4);
        });
        issuer.revoke(ticket);
        Barrier::new().heavy_everywhere();
        if ticket.part_in_use(&lane) != Some([16, 8]) {
            memory.with_mut(|_| ());
        }
        requester.join().unwrap();
    });
}

#[test]
fn a_read_that_counts_saw_nothing_from_after_the_grant() {
    explore(5, || {
        let (lane, mut issuer, ticket) = granted();
        let memory = Arc::new(AtomicU32::new(0));
        let mapped = memory.clone();
        let requester = thread::spawn(move || {
            let pass = ticket.enter(&lane, Barrier::new(), 16, 8)?;
            Some(mapped.load(Relaxed)).filter(|_| pass.has_read_in_time())
        });
        issuer.revoke(ticket);
        Barrier::new().heavy_everywhere();
        memory.store(1, Relaxed);
        assert_ne!(requester.join().unwrap(), Some(1));
    });
}
