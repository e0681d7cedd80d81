//! Receivers that are not ready, and peers that do not answer.

use crate::backend::*;
use crate::support::*;
use bnxt_re::*;

#[test]
fn a_send_waits_for_a_late_receive_and_arrives_once() {
    each_net(|net| {
        // Soft-RoCE can spend a retry on the packets that follow a refused one.
        let retry_count = if is_emulated() { 0 } else { 7 };
        let (mut a, mut b) = net.pair_with(ConnectOptions { retry_count, ..Default::default() });
        let bytes = pattern(1, 3 * FRAGMENT);
        a.post_send(Request::send(holding(&a, &bytes))).unwrap();
        stays_empty(a.send_cq());
        on_the_emulator(|| {
            eventually("it is often refused", || counters(&a).rnr_naks_received > 8)
        });
        (1..=2).for_each(|id| receive(&mut b, id, bytes.len()));
        done(a.send_cq());
        same_bytes(done(b.recv_cq()).data(), &bytes);
        stays_empty(b.recv_cq());
    });
}

#[test]
fn rnr_retries_run_out_and_spare_the_responder() {
    for rnr_retry in [0, 2, 6] {
        each_net(|net| {
            let (mut a, b) = net.pair_with(ConnectOptions { rnr_retry, ..Default::default() });
            let (error, tries) =
                (fails(&mut a, Request::send(b"x"), Status::RnrRetriesExceeded), rnr_retry + 1);
            says(&error, "receive");
            on_the_emulator(|| {
                assert_eq!(
                    error.cause(),
                    Some(&Cause::RnrRetriesExceeded { peer: b.number(), tries })
                );
                let naks = [counters(&a).rnr_naks_received, counters(&b).rnr_naks_sent];
                assert_eq!(naks, [u64::from(tries); 2]);
            });
            assert_eq!([&a, &b].map(|qp| qp.state().unwrap()), [QpState::Error, QpState::Rts]);
        });
    }
}

#[test]
fn a_retry_reaches_a_peer_that_connects_late() {
    each_net(|net| {
        let (mut a, mut b) = (net.near.qp().rc().unwrap(), net.far.qp().rc().unwrap());
        a.connect_with(b.endpoint(), ConnectOptions { timeout: 16, ..Default::default() }).unwrap();
        receive(&mut b, 1, 8);
        a.post_send(Request::send(b"early")).unwrap();
        stays_empty(a.send_cq());
        b.connect(a.endpoint()).unwrap();
        assert_eq!(done(b.recv_cq()).data(), b"early");
        done(a.send_cq());
    });
}

#[test]
fn a_peer_that_has_gone_fails_one_request_and_flushes_the_rest() {
    each_net(|net| {
        let (mut a, b) = net.pair_with(impatient());
        drop(b);
        (0..3).for_each(|id| a.post_send(Request::send(holding(&a, &[id])).id(id.into())).unwrap());
        let first = completes(a.send_cq(), 0, Status::RetriesExceeded);
        explains(first.error().unwrap(), "no such QP");
        assert_eq!(gathered(first.into_buffers()), [0]);
        for id in 1..3 {
            assert_eq!(
                gathered(completes(a.send_cq(), id.into(), Status::Flushed).into_buffers()),
                [id]
            );
        }
    });
}

#[test]
fn the_default_options_outwait_a_late_receive_but_not_a_peer_that_has_gone() {
    each_net(|net| {
        let (mut a, mut b) = net.pair();
        a.post_send(Request::send(room(&a, FRAGMENT))).unwrap();
        // This is twice as long as all the retries.
        let outcome = a.send_cq().wait(std::time::Duration::from_millis(1100));
        assert!(matches!(outcome, Err(Error::TimedOut(_))), "{outcome:?}");
        receive(&mut b, 1, FRAGMENT);
        done(a.send_cq());
        drop(b);
        fails(&mut a, Request::send(b"late"), Status::RetriesExceeded);
    });
}
