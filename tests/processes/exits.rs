//! Peers that exit or are killed.

use crate::peer::*;
use crate::support::*;
use bnxt_re::*;
use std::collections::HashSet;

#[test]
fn a_send_completes_though_its_receiver_exits_at_once() {
    let stage = Stage::with_peer(|line| {
        let mut qp = line.connect(&open());
        receive(&mut qp, 1, 4 * FRAGMENT);
        while qp.recv_cq().poll().unwrap().is_none() {}
        // No destructor runs, and the progress thread does not run again.
        nix::sys::signal::raise(nix::sys::signal::SIGKILL).unwrap();
    });
    for (round, len) in (0..24).zip([0, 8, 4 * FRAGMENT].into_iter().cycle()) {
        let (mut peer, mut qp) = stage.connected();
        qp.post_send(Request::send(room(&qp, len))).unwrap();
        if round % 2 == 0 {
            assert_eq!(peer.listen::<()>(), None);
        }
        done(qp.send_cq());
    }
}

#[test]
fn a_message_arrives_though_its_sender_exits_on_completion() {
    let stage = Stage::with_peer(|line| {
        let mut qp = line.connect(&open());
        let last_words = holding(&qp, &pattern(1, TARGET_BYTES));
        run(&mut qp, Request::send(last_words));
        std::process::exit(0);
    });
    let (peer, mut qp) = stage.connected();
    receive(&mut qp, 1, TARGET_BYTES);
    peer.finish();
    same_bytes(done(qp.recv_cq()).data(), &pattern(1, TARGET_BYTES));
}

/// Checks that requests 0 to 2 and receive 3 end as they should when the peer is dead.
#[track_caller]
pub fn fails_and_flushes(qp: &QueuePair) {
    let error = completes(qp.send_cq(), 0, Status::RetriesExceeded).error().unwrap();
    says(error, "its process has exited");
    let flushed = [(); 3].map(|()| qp.send_cq().wait(PATIENCE).unwrap());
    assert!(flushed.iter().all(|completion| completion.status() == Status::Flushed));
    assert_eq!(flushed.iter().map(Completion::id).collect::<HashSet<_>>(), [1, 2, 3].into());
    assert_eq!(qp.state().unwrap(), QpState::Error);
}

/// Posts what [`fails_and_flushes`] expects: a SEND, then two long WRITEs.
pub fn load(qp: &mut QueuePair, remote: RemoteAddress) {
    receive(qp, 3, 8);
    qp.post_send(Request::send(())).unwrap();
    (1..3).for_each(|id| {
        qp.post_send(Request::write(room(qp, TARGET_BYTES), remote).id(id)).unwrap()
    });
}

#[test]
fn a_killed_peer_fails_requests_posted_before_or_after() {
    let stage = Stage::with_peer(sleeping_target);
    for memory in Memory::ALL {
        // A timeout of 0 is infinite, except for a peer that is known to be dead.
        for options in [impatient(), ConnectOptions { timeout: 0, ..impatient() }] {
            let (mut peer, mut qp, remote) = start_target(&stage, memory, options);
            peer.stop();
            load(&mut qp, remote);
            peer.kill();
            fails_and_flushes(&qp);

            let (mut peer, mut qp, remote) = start_target(&stage, memory, options);
            peer.kill();
            load(&mut qp, remote);
            fails_and_flushes(&qp);
        }
    }
}

#[test]
fn direct_writes_to_a_killed_peer_come_to_fail() {
    let stage = Stage::with_peer(sleeping_target);
    let (mut peer, mut qp, remote) = start_target(&stage, Memory::Shared, impatient());
    peer.kill();
    let mut status = Status::Success;
    eventually("a WRITE fails", || {
        qp.post_send(Request::write(b"anyone?", remote)).unwrap();
        status = qp.send_cq().wait(PATIENCE).unwrap().status();
        status != Status::Success
    });
    assert_eq!(status, Status::RetriesExceeded);
}

#[test]
fn a_killed_peer_ends_an_endless_wait_for_its_receive() {
    let stage = Stage::with_peer(|line| {
        let _qp = line.connect(&open());
        line.listen::<()>();
    });
    let mut peer = stage.start();
    let mut qp = peer.connect_with(&stage.pd.qp(), impatient());
    load(&mut qp, RemoteAddress::default());
    eventually("it is refused", || counters(&qp).rnr_naks_received > 2);
    peer.kill();
    fails_and_flushes(&qp);
}

#[test]
fn killed_processes_leave_nothing_that_misleads_the_next() {
    let stage = Stage::with_peer(sleeping_target);
    let files = || std::fs::read_dir(stage.pd.device().fabric().unwrap().path()).unwrap().count();
    let (mut numbers, mut first) = (HashSet::new(), None);
    let mut orphans = Vec::<QueuePair>::new();
    for memory in Memory::ALL.repeat(4) {
        let (peer, qp, _) = start_target(&stage, memory, impatient());
        assert!(numbers.insert(qp.query().unwrap().dest_qp), "a dead QP's number came back");
        assert_eq!(*first.get_or_insert(files()), files(), "files pile up on the fabric");
        // A request for the previous process must not reach this one.
        if let Some(mut orphan) = orphans.pop() {
            fails(&mut orphan, Request::send(()), Status::RetriesExceeded);
        }
        orphans.push(qp);
        drop(peer);
    }
}
