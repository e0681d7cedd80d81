//! Asynchronous events. Those of SRQs and of state changes are tested with them.

use crate::backend::*;
use crate::support::*;
use bnxt_re::*;

#[test]
fn an_idle_device_has_none() {
    each_net(|net| {
        let (mut a, mut b) = net.pair();
        exchange(&mut a, &mut b);
        assert!(!readable(net.far.device().event_descriptor(), QUIET));
        no_event(&b);
    });
}

#[test]
fn an_access_violation_raises_the_responders_event() {
    each_net(|net| {
        let (mut a, b) = net.pair();
        fails(&mut a, Request::write(b"x", RemoteAddress::default()), Status::RemoteAccess);
        assert_eq!(event(&b), AsyncEvent::QpAccessError(b.number()));
    });
}

/// A QP and its peer, and an SRQ whose limit a message has just passed.
fn past_the_limit(net: &Net) -> (QueuePair, QueuePair, SharedReceiveQueue) {
    let srq = net.far.srq(4, 1).unwrap();
    let (mut a, b) = join(net.near.qp(), net.far.qp().srq(&srq));
    (0..2).for_each(|id| srq.post_recv(id, ()).unwrap());
    srq.set_limit(2).unwrap();
    run(&mut a, Request::send(()));
    assert!(readable(net.far.device().event_descriptor(), PATIENCE));
    (a, b, srq)
}

#[test]
fn the_descriptor_is_readable_until_the_event_is_taken() {
    each_net(|net| {
        let (_a, b, srq) = past_the_limit(net);
        assert_eq!(event(&b), AsyncEvent::SrqLimitReached(srq.id()));
        assert!(!readable(net.far.device().event_descriptor(), QUIET));
    });
}

/// In verbs, a destruction waits until each event that was read has been acknowledged.
#[test]
fn an_event_does_not_hold_up_or_outlive_its_object() {
    each_net(|net| {
        for is_read in [true, false] {
            let (a, b, srq) = past_the_limit(net);
            is_read.then(|| event(&b));
            drop((a, b, srq));
            assert_eq!(net.far.device().next_event(QUIET).unwrap(), None);
        }
    });
}

#[test]
fn an_overrun_is_reported_and_loses_no_buffer() {
    const RECEIVES: usize = 2000;
    each_net(|net| {
        let cq = net.far.device().create_cq(4).unwrap();
        let far = net.far.qp().depth(1, RECEIVES as u32).cq(&cq);
        let (mut a, mut b) = join_with(net.near.qp(), far, impatient());
        net.far
            .buffers(RECEIVES, 1)
            .unwrap()
            .into_iter()
            .for_each(|it| b.post_recv(0, it).unwrap());
        let device = net.far.device();
        for _ in
            (0..RECEIVES).take_while(|_| !readable(device.event_descriptor(), Default::default()))
        {
            a.post_send(Request::send(())).unwrap();
            a.send_cq().wait(PATIENCE).unwrap();
        }
        assert_eq!(event(&b), AsyncEvent::CqError(cq.id()));
        assert_eq!(b.destroy().count(), RECEIVES);
    });
}
