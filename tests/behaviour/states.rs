//! The card's own limits on state changes, and what it counts as begun when it drains.

use crate::support::requests::{to_rtr, to_rts};
use crate::support::*;
use bnxt_re::*;

#[test]
fn only_the_requesters_read_depth_may_be_past_the_limit() {
    each_profile(|net| {
        let mut qp = net.near.qp().rc().unwrap();
        let ready = to_rtr(qp.endpoint(), Mtu::B4096);
        let error = qp.modify(&QpAttributes { max_dest_rd_atomic: Some(128), ..ready });
        says(error.unwrap_err(), "max_dest_rd_atomic is 128, and the limit is 126");
        qp.modify(&ready).unwrap();
        qp.modify(&QpAttributes { max_rd_atomic: Some(128), ..to_rts(0) }).unwrap();
        assert_eq!(qp.query().unwrap().max_rd_atomic, Some(126));
    });
}

#[test]
fn sqd_finishes_what_has_begun_and_holds_the_rest() {
    each_layout(|net| {
        let (mut a, mut b) = net.pair();
        a.post_send(Request::send(b"begun").id(1)).unwrap();
        let drain = QpAttributes { notify_drained: Some(true), ..QpAttributes::to(QpState::Sqd) };
        a.modify(&drain).unwrap();
        a.post_send(Request::send(b"held").id(2)).unwrap();
        no_event(&a);
        (1..=2).for_each(|id| receive(&mut b, id, 8));
        assert_eq!(event(&a), AsyncEvent::SendQueueDrained(a.number()));
        assert_eq!((done(a.send_cq()).id(), done(b.recv_cq()).data()), (1, &b"begun"[..]));
        stays_empty(b.recv_cq());
        exchange(&mut b, &mut a);

        move_to(&mut a, QpState::Rts);
        assert_eq!((done(a.send_cq()).id(), done(b.recv_cq()).data()), (2, &b"held"[..]));
        a.modify(&drain).unwrap();
        assert_eq!(event(&a), AsyncEvent::SendQueueDrained(a.number()));
        move_to(&mut a, QpState::Rts);
        move_to(&mut a, QpState::Sqd);
        no_event(&a);
    });
}
