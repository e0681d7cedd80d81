//! Revoking a direct mapping while a requester is using it.

use crate::explore;
use bnxt_re::Key;
use bnxt_re_emulator::transport::shm::{MappingHandle, MappingTable, ShmRing};
use bnxt_re_os::Barrier;
use loom::cell::UnsafeCell;
use loom::sync::Arc;
use loom::sync::atomic::AtomicU32;
use loom::thread;
use std::sync::atomic::Ordering::Relaxed;

const KEY: Key = Key(0x1234);

fn issued() -> (ShmRing, MappingTable, MappingHandle) {
    let ring = ShmRing::private().unwrap();
    let mut issuer = MappingTable::new(ring.clone());
    let handle = issuer.issue(KEY).unwrap();
    (ring, issuer, handle)
}

fn wait_until_unused(ring: &ShmRing, handle: MappingHandle) {
    Barrier::new().heavy_global();
    while handle.is_in_use(ring) {
        thread::yield_now();
    }
}

/// Starts a requester that accesses the mapping twice, and returns how many accesses began.
fn use_twice(
    ring: &ShmRing,
    handle: MappingHandle,
    touch: impl Fn() + 'static,
) -> thread::JoinHandle<u32> {
    let ring = ring.clone();
    thread::spawn(move || {
        let once = |_: &u32| {
            let access = handle.enter(&ring, Barrier::new(), 16, 8);
            access.inspect(|_| touch()).map(|access| access.finish(1)).is_some()
        };
        (0..2).filter(once).count() as u32
    })
}

#[test]
fn nothing_touches_memory_once_it_is_not_in_use() {
    for reissued in [false, true] {
        explore(5, move || {
            let (ring, mut issuer, handle) = issued();
            // loom fails the model if two accesses to this are not ordered.
            let memory = Arc::new(UnsafeCell::new(()));
            let touch = move || memory.with_mut(|_| ());
            let requester = use_twice(&ring, handle, touch.clone());
            issuer.revoke(handle);
            if reissued {
                // The next handle reuses the index, and must not revive the old handle.
                issuer.issue(Key(KEY.0 + 1)).unwrap();
            }
            wait_until_unused(&ring, handle);
            touch();
            let packets = issuer.packets(handle);
            assert_eq!(packets, requester.join().unwrap());
        });
    }
}

#[test]
fn an_abandoned_access_ends_too() {
    explore(5, || {
        let (ring, mut issuer, handle) = issued();
        let memory = Arc::new(UnsafeCell::new(()));
        let (mapped, peers_ring) = (memory.clone(), ring.clone());
        let requester = thread::spawn(move || {
            if let Some(_access) = handle.enter(&peers_ring, Barrier::new(), 16, 8) {
                mapped.with_mut(|_| ());
            }
        });
        issuer.revoke(handle);
        wait_until_unused(&ring, handle);
        memory.with_mut(|_| ());
        requester.join().unwrap();
    });
}

#[test]
fn an_access_in_progress_publishes_its_own_range() {
    explore(5, || {
        let (ring, mut issuer, handle) = issued();
        let (other, memory) =
            (issuer.issue(Key(KEY.0 + 1)).unwrap(), Arc::new(UnsafeCell::new(())));
        let (mapped, peers_ring) = (memory.clone(), ring.clone());
        let requester = thread::spawn(move || {
            if let Some(_access) = handle.enter(&peers_ring, Barrier::new(), 16, 8) {
                mapped.with_mut(|_| ());
            }
            other.enter(&peers_ring, Barrier::new(), 64, 4);
        });
        issuer.revoke(handle);
        Barrier::new().heavy_global();
        if handle.part_in_use(&ring) != Some([16, 8]) {
            memory.with_mut(|_| ());
        }
        requester.join().unwrap();
    });
}

#[test]
fn a_successful_read_saw_nothing_from_after_revocation() {
    explore(5, || {
        let (ring, mut issuer, handle) = issued();
        let memory = Arc::new(AtomicU32::new(0));
        let mapped = memory.clone();
        let requester = thread::spawn(move || {
            let access = handle.enter(&ring, Barrier::new(), 16, 8)?;
            Some(mapped.load(Relaxed)).filter(|_| access.is_still_live())
        });
        issuer.revoke(handle);
        Barrier::new().heavy_global();
        memory.store(1, Relaxed);
        assert_ne!(requester.join().unwrap(), Some(1));
    });
}
