//! The timing of retries, and the reasons given for a silent peer.

use crate::support::*;
use bnxt_re::*;
use std::time::{Duration, Instant};

#[test]
fn a_receiver_that_stays_unready_is_asked_ever_less_often() {
    let net = Net::one_device(Profile::Thor);
    let (mut a, mut b) = net.pair_with(ConnectOptions { min_rnr_timer: 1, ..Default::default() });
    let start = Instant::now();
    a.post_send(Request::send(b"x")).unwrap();
    eventually("the wait is at its longest", || counters(&a).rnr_naks_received > 90);
    assert!(start.elapsed() > 10 * Duration::from_millis(10));
    receive(&mut b, 0, 1);
    done(a.send_cq());
}

#[test]
fn a_silent_peer_gets_every_retry() {
    each_layout(|net| {
        let (mut a, b) = (net.near.qp().rc().unwrap(), net.far.qp().rc().unwrap());
        a.connect_with(b.endpoint(), ConnectOptions { retry_count: 7, ..impatient() }).unwrap();
        let start = Instant::now();
        (0..3).for_each(|id| a.post_send(Request::send(()).id(id)).unwrap());
        let first = completes(a.send_cq(), 0, Status::RetriesExceeded);
        assert!(start.elapsed() >= 7 * Duration::from_nanos(4096 << impatient().timeout));
        says(
            first.error().unwrap(),
            format!("QP {} did not answer in 8 tries: it is in INIT", b.number()),
        );
        assert_eq!(
            (first.vendor_error(), counters(&a).retries, counters(&a).failures),
            (0xa, 7, 1)
        );
        (1..3).for_each(|id| drop(completes(a.send_cq(), id, Status::Flushed)));
    });
}

#[test]
fn the_reason_for_silence_is_given() {
    each_layout(|net| {
        let expect = |peer: Endpoint, prepare: &mut dyn FnMut(Endpoint) -> String| {
            let mut a = net.near.qp().rc().unwrap();
            a.connect_with(peer, impatient()).unwrap();
            let message = prepare(a.endpoint());
            let error = fails(&mut a, Request::send(()), Status::RetriesExceeded);
            says(&error, message);
            let incident = net.near.device().incidents().unwrap().pop().unwrap();
            assert_eq!((incident.qp, Some(&*incident.cause)), (a.number(), error.cause()));
        };
        let mut b = net.far.qp().rc().unwrap();
        let mut first = QpNum(0);
        expect(b.endpoint(), &mut |a| {
            let psn = a.psn ^ 1;
            first = a.qp;
            b.connect(Endpoint { psn, ..a }).unwrap();
            format!("expects PSN {psn:#x} and got {:#x}", a.psn)
        });
        expect(b.endpoint(), &mut |_| format!("connected to QP {first} instead"));
        let datagrams = net.far.qp().ud(1).unwrap();
        expect(datagrams.endpoint(), &mut |_| "it is a UD QP".into());
        let gone = b.endpoint();
        drop(b);
        expect(gone, &mut |_| "no such QP".into());
    });
}

#[test]
fn devices_on_different_fabrics_do_not_meet() {
    let [near, far] = Profile::ALL.map(|profile| Net::one_device(profile).near);
    // The first number on each fabric is the same, and a QP may talk to itself.
    let _first = far.qp().rc().unwrap();
    let (mut a, _b) = join_with(near.qp(), far.qp(), impatient());
    let write = Request::write((), RemoteAddress::default());
    says(fails(&mut a, write, Status::RetriesExceeded), "no such QP on this fabric");
}
