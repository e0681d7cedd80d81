//! A slow or stopped peer holds up its own connections, and nothing else.

use crate::peer::*;
use crate::support::*;
use bnxt_re::*;

#[test]
fn a_stopped_peer_fails_nothing_and_delays_no_other() {
    let stage = Stage::with_peer(sleeping_target);
    for memory in Memory::ALL {
        let (stopped, mut qp, remote) = start_target(&stage, memory, impatient());
        stopped.stop();
        qp.post_send(Request::send(())).unwrap();
        for id in 1..4 {
            qp.post_send(Request::write(room(&qp, TARGET_BYTES), remote).id(id)).unwrap();
        }
        let (other, mut other_qp, _) = start_target(&stage, memory, impatient());
        run(&mut other_qp, Request::send(()));
        // Each wait is several times longer than all its retries would take.
        (0..5).for_each(|_| stays_empty(qp.send_cq()));
        stopped.resume();
        (0..4).for_each(|id| drop(completes(qp.send_cq(), id, Status::Success)));
        stopped.finish();
        other.finish();
    }
}

#[test]
fn a_peer_stopped_before_the_first_request_fails_nothing() {
    let stage = Stage::with_peer(sleeping_target);
    let mut peer = stage.start();
    let mut qp = peer.connect_with(&stage.pd.qp(), impatient());
    peer.stop();
    qp.post_send(Request::send(())).unwrap();
    (0..5).for_each(|_| stays_empty(qp.send_cq()));
    peer.resume();
    done(qp.send_cq());
}

#[test]
fn datagrams_for_a_stopped_peer_do_not_block_those_for_others() {
    let stage = Stage::with_peer(|line| {
        let qp = open().qp().ud(1).unwrap();
        line.tell(qp.number());
        line.listen::<()>();
    });
    let mut peer = stage.start();
    let stopped = peer.hear();
    peer.stop();
    let [mut from, mut to] = [(); 2].map(|()| stage.pd.qp().ud(1).unwrap());
    let way = stage.pd.address_handle(Path::to(stage.pd.device().gid())).unwrap();
    while counters(&from).datagrams_dropped < 100 {
        run(&mut from, Request::send(b"unread").to(&way, stopped, 1));
    }
    says(stage.pd.device().incidents().unwrap().pop().unwrap(), "is not reading");
    receive(&mut to, 1, 64);
    run(&mut from, Request::send(b"read").to(&way, to.number(), 1));
    assert_eq!(done(to.recv_cq()).data(), b"read");
}

#[test]
fn a_receiver_that_is_not_ready_holds_up_only_its_own_qp() {
    let stage = Stage::with_peer(|line| {
        let pd = open();
        let (mut slow, mut ready) = (line.connect(&pd), line.connect(&pd));
        let regions = Memory::ALL.map(|memory| line.offer(&pd, memory, TARGET_BYTES));
        receive(&mut ready, 0, 8);
        assert_eq!(done(ready.recv_cq()).data(), b"passing");
        for seed in 0..3 {
            receive(&mut slow, seed, TARGET_BYTES);
            same_bytes(done(slow.recv_cq()).data(), &pattern(seed, TARGET_BYTES));
        }
        drop(regions);
    });
    let (mut peer, mut held) = stage.connected();
    let mut free = peer.connect(&stage.pd);
    for seed in 0..3 {
        held.post_send(Request::send(holding(&held, &pattern(seed, TARGET_BYTES)))).unwrap();
    }
    for _ in Memory::ALL {
        let remote = peer.accept(&mut free);
        use_every_one_sided_opcode(&mut free, remote);
    }
    stays_empty(held.send_cq());
    run(&mut free, Request::send(b"passing"));
    (0..3).for_each(|_| drop(done(held.send_cq())));
    peer.finish();
}
