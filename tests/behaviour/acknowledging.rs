//! A SEND is acknowledged before its receive completes, so a receiver may exit at once.

use crate::support::*;
use bnxt_re::test_support;
use bnxt_re::*;
use bnxt_re_backend::{Backend, EventQueue};
use std::sync::Arc;

/// Blocks the responder just after it has written the CQE, by locking the queue that its event must
/// go to, and sends meanwhile.
fn completes_while_the_responder_is_held(a: &mut QueuePair, b: &QueuePair, data: Buffer) {
    let (cq, events) = (b.recv_cq().clone(), Arc::new(EventQueue::new().unwrap()));
    test_support::nic(b.pd().device()).attach_channel(cq.id(), events.clone()).unwrap();
    test_support::cq(&cq).arm(false);
    let held = events.hold();
    a.post_send(Request::send(data)).unwrap();
    let succeeds = || a.send_cq().poll().unwrap().map(|it| it.ok().unwrap()).is_some();
    eventually("the SEND is acknowledged", succeeds);
    drop(held);
    eventually("the event is raised", || events.pop().is_some());
    cq.poll().unwrap().unwrap().ok().unwrap();
}

#[test]
fn the_acknowledgement_comes_before_the_receives_completion() {
    for as_packets in [false, true] {
        each_profile(|net| {
            for pd in [&net.near, &net.far].into_iter().filter(|_| as_packets) {
                pd.device().inject(&"on=read drop=true".parse().unwrap()).unwrap();
            }
            let (mut a, mut b) = net.pair();
            // The second takes the fast path, as its QP and its receive's key have been used.
            let rooms = net.far.buffers(3, 2 * FRAGMENT).unwrap();
            for (len, into) in [8, 8, 2 * FRAGMENT].into_iter().zip(rooms) {
                b.post_recv(0, into).unwrap();
                let data = room(&a, len);
                completes_while_the_responder_is_held(&mut a, &b, data);
            }
            assert_eq!(counters(&b).packets_sent != 0, as_packets);
        });
    }
}
