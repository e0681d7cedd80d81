//! The QP state machine: moves, flushes, resets and draining.

use crate::backend::*;
use crate::support::requests::{to_rtr, to_rts};
use crate::support::*;
use bnxt_re::*;
use std::ops::Range;

#[test]
fn each_move_needs_all_of_its_attributes_and_query_returns_them() {
    each_net(|net| {
        let mut qp = net.near.qp().create(Transport::Rc).unwrap();
        let init = QpAttributes {
            pkey_index: Some(0),
            port: Some(1),
            access: Some(Access::REMOTE_READ),
            ..QpAttributes::to(QpState::Init)
        };
        let path =
            Path { source_index: Some(net.near.device().gid_index()), ..qp.endpoint().path() };
        let ready = QpAttributes { path: Some(path), ..to_rtr(qp.endpoint(), Mtu::B512) };
        // Soft-RoCE rounds the depth up to a power of two.
        let ready = QpAttributes { max_dest_rd_atomic: Some(4), ..ready };
        for change in [init, ready, to_rts(77)] {
            let before = qp.query().unwrap();
            for missing in (change.mask() - AttributeMask::STATE).iter() {
                let error = qp.modify(&change.masked(!missing)).unwrap_err();
                says(error, format!("to {} also needs {missing}", change.state.unwrap()));
            }
            says(
                qp.modify(&QpAttributes { qkey: Some(1), ..change }).unwrap_err(),
                "not take QKEY",
            );
            assert_eq!(qp.query().unwrap(), before);
            qp.modify(&change).unwrap();
            assert_eq!(qp.query().unwrap().masked(change.mask()), change);
        }
    });
}

#[test]
fn bad_moves_and_early_posts_are_refused() {
    each_net(|net| {
        let mut qp = net.near.qp().create(Transport::Rc).unwrap();
        says(
            qp.post_recv(0, ()).unwrap_err(),
            "is in RESET, and takes this request only from INIT",
        );
        says(qp.modify(&to_rts(0)).unwrap_err(), "cannot move from RESET to RTS");
        let mut qp = net.near.qp().rc().unwrap();
        says(qp.post_send(Request::send(())).unwrap_err(), "is in INIT");
        qp.modify(&to_rtr(qp.endpoint(), net.near.device().mtu())).unwrap();
        says(qp.post_send(Request::send(())).unwrap_err(), "is in RTR");
        let error = qp.modify(&QpAttributes { retry_count: Some(8), ..to_rts(0) }).unwrap_err();
        says(error, "retry_cnt is 8, and the limit is 7");
        move_to(&mut qp, QpState::Error);
        says(qp.modify(&to_rts(0)).unwrap_err(), "cannot move from ERR to RTS");
    });
}

#[test]
fn rtr_responds_and_announces_its_first_request() {
    each_net(|net| {
        let (mut a, mut b) = (net.near.qp().rc().unwrap(), net.far.qp().rc().unwrap());
        a.connect(b.endpoint()).unwrap();
        b.modify(&to_rtr(a.endpoint(), net.near.device().mtu())).unwrap();
        (0..2).for_each(|_| exchange(&mut a, &mut b));
        assert_eq!(event(&b), AsyncEvent::CommunicationEstablished(b.number()));
        no_event(&b);
    });
}

#[test]
fn reset_and_destruction_return_the_buffers_and_leave_no_completion() {
    each_net(|net| {
        let cq = net.near.device().create_cq(64).unwrap();
        let (mut a, mut b) = join(net.near.qp().cq(&cq), net.far.qp());
        let (mut neighbour, mut its_peer) = join(net.near.qp().cq(&cq), net.far.qp());
        // Each leaves a completion unread, a send unfinished and a receive unused.
        let mut load = |a: &mut QueuePair, b: &mut QueuePair| {
            receive(b, 0, 8);
            a.post_send(Request::send(holding(a, b"a"))).unwrap();
            done(b.recv_cq());
            a.post_send(Request::send(holding(a, b"b"))).unwrap();
            a.post_recv(0, holding(a, b"c")).unwrap();
            receive(&mut neighbour, 7, 8);
            run(&mut its_peer, Request::send(b"kept"));
        };
        let check = |buffers| {
            let mut bytes = gathered(buffers);
            bytes.sort_unstable();
            assert_eq!(bytes, b"abc");
            assert_eq!(completes(&cq, 7, Status::Success).data(), b"kept");
            stays_empty(&cq);
        };
        load(&mut a, &mut b);
        check(move_to(&mut a, QpState::Reset));
        move_to(&mut b, QpState::Reset);
        a.connect(b.endpoint()).unwrap();
        b.connect(a.endpoint()).unwrap();
        exchange(&mut b, &mut a);
        load(&mut a, &mut b);
        check(a.destroy());
    });
}

#[test]
fn a_failed_pair_works_again_after_a_reset() {
    each_net(|net| {
        let (mut a, mut b) = net.pair();
        for _ in 0..3 {
            fails(&mut a, Request::write(b"x", RemoteAddress::default()), Status::RemoteAccess);
            move_to(&mut a, QpState::Reset);
            move_to(&mut b, QpState::Reset);
            a.connect(b.endpoint()).unwrap();
            b.connect(a.endpoint()).unwrap();
            exchange(&mut a, &mut b);
            exchange(&mut b, &mut a);
        }
    });
}

#[test]
fn sqd_holds_later_sends_until_rts() {
    each_net(|net| {
        let (mut a, mut b) = net.pair();
        receive(&mut b, 1, 8);
        let drain = QpAttributes { notify_drained: Some(true), ..QpAttributes::to(QpState::Sqd) };
        a.modify(&drain).unwrap();
        a.post_send(Request::send(b"held").id(1)).unwrap();
        assert_eq!(event(&a), AsyncEvent::SendQueueDrained(a.number()));
        stays_empty(b.recv_cq());
        move_to(&mut a, QpState::Rts);
        // Soft-RoCE looks at the queue again only after a post.
        a.post_send(Request::write((), RemoteAddress::default()).id(2)).unwrap();
        assert_eq!((done(a.send_cq()).id(), done(b.recv_cq()).data()), (1, &b"held"[..]));
    });
}

fn post_sends(qp: &mut QueuePair, ids: Range<u8>) {
    for id in ids {
        qp.post_send(Request::send(holding(qp, &[id])).id(id.into()).unsignalled()).unwrap();
    }
}

fn post_receives(qp: &mut QueuePair, ids: Range<u8>) {
    ids.for_each(|id| qp.post_recv(id.into(), holding(qp, &[id])).unwrap());
}

#[track_caller]
fn are_flushed(qp: &QueuePair, cq: &CompletionQueue, ids: Range<u8>) {
    for id in ids {
        let flushed = completes(cq, id.into(), Status::Flushed);
        assert_eq!(flushed.qp(), qp.number());
        on_the_emulator(|| assert_eq!(flushed.cause(), Some(&Cause::MovedToError)));
        assert_eq!(*flushed.into_buffer().unwrap(), [id]);
    }
    stays_empty(cq);
    on_the_emulator(|| assert_eq!(counters(qp).failures, 0));
}

/// A QP that has moved to the error state, and has flushed each of its queues in order.
fn flushed_qp(net: &Net) -> QueuePair {
    let [sends, receives] = [(); 2].map(|()| net.near.device().create_cq(16).unwrap());
    let (mut a, _b) = join(net.near.qp().send_cq(&sends).recv_cq(&receives), net.far.qp());
    post_sends(&mut a, 0..4);
    post_receives(&mut a, 0..4);
    move_to(&mut a, QpState::Error);
    [&receives, &sends].into_iter().for_each(|cq| are_flushed(&a, cq, 0..4));
    a
}

#[test]
fn the_error_state_flushes_each_queue_in_order_and_later_sends_too() {
    each_net(|net| {
        let mut qp = flushed_qp(net);
        post_sends(&mut qp, 4..6);
        are_flushed(&qp, qp.send_cq(), 4..6);
    });
}

#[test]
fn the_error_state_flushes_later_receives() {
    each_net(|net| {
        let mut qp = flushed_qp(net);
        post_receives(&mut qp, 4..6);
        are_flushed(&qp, qp.recv_cq(), 4..6);
    });
}
