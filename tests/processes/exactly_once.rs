//! A request on a shared region acts exactly once, even if its direct mapping is revoked while the
//! requester is stopped.

use crate::peer::*;
use crate::support::*;
use bnxt_re::*;
use bnxt_re_backend::{Backend, RegionMemory};
use bnxt_re_os::{Registered, SharedMemory};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;
use test_support::nic;

const RIGHTS: Access = Access::LOCAL_WRITE.union(Access::REMOTE);

/// Increments the word at `at` until told to stop or until a request fails. Returns the successes.
fn count(qp: &mut QueuePair, at: RemoteAddress, by_write: bool, is_over: &AtomicBool) -> u64 {
    let mut buffer = qp.pd().buffer(8).unwrap();
    for done in 0_u64.. {
        buffer.copy_from_slice(&(done + 1).to_ne_bytes());
        let request = match (by_write, done % 2) {
            _ if is_over.load(Relaxed) => return done,
            (true, _) => Request::write(buffer, at),
            (false, 0) => Request::fetch_add(buffer, at, 1),
            (false, _) => Request::compare_swap(buffer, at, done, done + 1),
        };
        qp.post_send(request).unwrap();
        let completion = qp.send_cq().wait(PATIENCE).unwrap();
        if completion.status() != Status::Success {
            return done;
        }
        assert!(completion.fetched().is_none_or(|found| found == done), "after {done}");
        buffer = completion.into_buffer().unwrap();
    }
    unreachable!()
}

/// A peer's role: for each command, counts on one QP, and optionally sends long WRITEs on another.
fn counter(line: &mut Line) {
    let pd = open();
    while let Some((by_write, has_neighbour)) = line.listen() {
        let [mut qp, mut neighbour] = [(); 2].map(|()| line.connect_with(&pd.qp(), impatient()));
        let (at, is_over) = (line.accept(&mut qp), AtomicBool::new(false));
        go_direct(&mut neighbour, at);
        std::thread::scope(|scope| {
            let counting = scope.spawn(|| count(&mut qp, at, by_write, &is_over));
            scope.spawn(|| {
                let mut long = Some(pd.buffer(TARGET_BYTES - 8).unwrap()).filter(|_| has_neighbour);
                while let Some(buffer) = long.take().filter(|_| !is_over.load(Relaxed)) {
                    neighbour.post_send(Request::write(buffer, at.at(8))).unwrap();
                    let completion = neighbour.send_cq().wait(PATIENCE).unwrap();
                    long = completion.ok().ok().and_then(Completion::into_buffer);
                }
            });
            line.hear::<()>();
            is_over.store(true, Relaxed);
            line.tell(counting.join().unwrap());
        });
    }
}

struct Owner<'a> {
    pd: &'a ProtectionDomain,
    memory: Registered,
    key: Key,
    /// The counter's QP, and its neighbour's.
    qps: [Option<QueuePair>; 2],
}

/// Stops the peer at many points of its counting, and has `act` revoke its mapping each time.
fn the_word_equals_the_successes(has_neighbour: bool, act: fn(&mut Owner<'_>)) {
    let stage = Stage::with_peer(counter);
    let (mut peer, pd) = (stage.start(), &stage.pd);
    for trial in 0..if has_neighbour { 30 } else { 100 } {
        let memory = SharedMemory::allocate(if has_neighbour { TARGET_BYTES } else { 8 }).unwrap();
        let (word, address) = (memory.span().split(8).0, memory.span().address() as u64);
        let key = nic(pd.device())
            .reg_mr(pd.id(), RegionMemory::Owned(memory.clone()), address, RIGHTS.into())
            .unwrap();
        peer.tell((trial % 4 == 0, has_neighbour));
        let qps = [(); 2].map(|()| Some(peer.connect(pd)));
        peer.tell((Memory::Shared, RemoteAddress { address, key }));
        let word = word.word().unwrap();
        eventually("it counts", || word.load(Relaxed) != 0);
        std::thread::sleep(Duration::from_micros(7 * trial));

        peer.stop();
        let mut owner = Owner { pd, memory: memory.clone(), key, qps };
        act(&mut owner);
        peer.resume();
        std::thread::sleep(Duration::from_micros(300));
        peer.tell(());
        assert_eq!(peer.hear::<u64>(), word.load(Relaxed));
    }
    peer.finish();
}

#[test]
fn across_a_second_registration() {
    the_word_equals_the_successes(false, |Owner { pd, memory, key, .. }| {
        let address = memory.span().address() as u64;
        nic(pd.device())
            .rereg_mr(
                *key,
                pd.id(),
                Some(RegionMemory::Owned(memory.clone())),
                address,
                RIGHTS.into(),
            )
            .unwrap();
    });
}

#[test]
fn across_a_change_to_its_qp() {
    the_word_equals_the_successes(false, |owner| {
        let change = QpAttributes { min_rnr_timer: Some(3), ..Default::default() };
        owner.qps[0].as_mut().unwrap().modify(&change).unwrap();
    });
}

#[test]
fn up_to_deregistration() {
    the_word_equals_the_successes(false, |it| nic(it.pd.device()).dereg_mr(it.key).unwrap());
}

#[test]
fn up_to_the_end_of_its_qp() {
    the_word_equals_the_successes(false, |owner| owner.qps[0] = None);
}

#[test]
fn while_the_memory_moves_from_under_another_qps_write() {
    the_word_equals_the_successes(true, |owner| owner.qps[1] = None);
}
