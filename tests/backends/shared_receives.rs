//! Shared receive queues.

use crate::backend::*;
use crate::support::*;
use bnxt_re::*;

fn stocked(net: &Net, receives: u64) -> SharedReceiveQueue {
    let srq = net.far.srq(receives as u32, 2).unwrap();
    (0..receives).for_each(|id| srq.post_recv(id, net.far.buffer(8).unwrap()).unwrap());
    srq
}

#[test]
fn qps_with_different_cqs_draw_in_posting_order() {
    each_net(|net| {
        let srq = stocked(net, 3);
        let mut pairs = [(); 3].map(|()| join(net.near.qp(), net.far.qp().srq(&srq)));
        says(srq.post_recv(0, ()).unwrap_err(), "full with 3 requests");
        says(pairs[0].1.post_recv(0, ()).unwrap_err(), "from an SRQ");
        for round in 0..100_u64 {
            for (id, (a, _)) in (3 * round..).zip(&mut pairs) {
                run(a, Request::send(&id.to_ne_bytes()));
            }
            // Polling in the other order frees the SRQ's entries out of order.
            for (id, (_, b)) in (3 * round..3 * round + 3).rev().zip(pairs.iter().rev()) {
                let got = completes(b.recv_cq(), id, Status::Success);
                assert_eq!((got.qp(), got.data()), (b.number(), &id.to_ne_bytes()[..]));
                srq.post_recv(6 * round + 5 - id, got.into_buffers()).unwrap();
            }
        }
    });
}

#[test]
fn the_limit_fires_once() {
    each_net(|net| {
        let srq = stocked(net, 8);
        let (mut a, b) = join(net.near.qp(), net.far.qp().srq(&srq));
        says(srq.set_limit(1000).unwrap_err(), "srq_limit is 1000");
        srq.set_limit(4).unwrap();
        for left in (0..8).rev() {
            run(&mut a, Request::send(()));
            done(b.recv_cq());
            let raised = net.far.device().next_event(std::time::Duration::ZERO).unwrap();
            assert_eq!(raised, (left == 3).then_some(AsyncEvent::SrqLimitReached(srq.id())));
            assert_eq!(srq.limit().unwrap(), if left > 3 { 4 } else { 0 });
        }
    });
}

#[test]
fn a_failed_qp_reaches_its_last_wqe_and_leaves_the_rest_to_others() {
    each_net(|net| {
        let srq = stocked(net, 4);
        let [(mut a, b), (mut c, mut d)] =
            [(); 2].map(|()| join(net.near.qp(), net.far.qp().srq(&srq)));
        fails_somehow(&mut a, Request::send(b"nine byte"), Status::RemoteInvalidRequest);
        assert!(completes_badly(b.recv_cq(), 0, Status::LocalLength).into_buffer().is_some());
        assert_eq!(event(&b), AsyncEvent::LastWqeReached(b.number()));
        stays_empty(b.recv_cq());
        drop(b);
        for id in 1..3 {
            run(&mut c, Request::send(()));
            assert_eq!(done(d.recv_cq()).id(), id);
        }
        move_to(&mut d, QpState::Error);
        assert_eq!(event(&d), AsyncEvent::LastWqeReached(d.number()));
        no_event(&d);
        stays_empty(d.recv_cq());
    });
}

#[test]
fn destroying_a_qp_frees_the_entries_of_its_unread_completions() {
    each_net(|net| {
        let srq = net.far.srq(1, 1).unwrap();
        for round in 0..5 {
            let (mut a, b) = join(net.near.qp(), net.far.qp().srq(&srq));
            a.post_send(Request::send(&[round])).unwrap();
            srq.post_recv(0, net.far.buffer(1).unwrap()).unwrap();
            done(a.send_cq());
            assert_eq!(gathered(b.destroy()), [round]);
        }
    });
}

#[test]
fn each_destroyed_qp_gives_back_its_own_among_polls_wraps_and_resizes() {
    const MOST: usize = 12;
    each_net(|net| {
        let srq = net.far.srq(MOST as u32, 1).unwrap();
        let cq = net.far.device().create_cq(64).unwrap();
        let pair = || join(net.near.qp(), net.far.qp().srq(&srq).cq(&cq));
        let (mut pairs, mut unread) = ([(); 4].map(|()| pair()), Vec::new());
        let mut random = fastrand::Rng::with_seed(1);
        for mark in (0..=u8::MAX).cycle().take(3000) {
            let which = random.usize(..pairs.len());
            match random.u8(..100) {
                0 => cq.resize(random.u32(64..80)).unwrap(),
                1..15 => {
                    let own = unread.extract_if(.., |&mut (qp, _)| qp == which);
                    let (_, b) = std::mem::replace(&mut pairs[which], pair());
                    assert!(gathered(b.destroy()).into_iter().eq(own.map(|(_, mark)| mark)));
                }
                15..75 if unread.len() < MOST => {
                    srq.post_recv(0, net.far.buffer(1).unwrap()).unwrap();
                    run(&mut pairs[which].0, Request::send(&[mark]));
                    // The acknowledgement comes before the CQE, and a query after it.
                    pairs[which].1.query().unwrap();
                    unread.push((which, mark));
                }
                _ if unread.is_empty() => assert!(cq.poll().unwrap().is_none()),
                _ => assert_eq!(done(&cq).data(), [unread.remove(0).1]),
            }
        }
    });
}

#[test]
fn a_reset_returns_the_receives_of_unread_completions_and_no_others() {
    each_net(|net| {
        let srq = net.far.srq(3, 1).unwrap();
        (0..3).for_each(|id| srq.post_recv(id, net.far.buffer(1).unwrap()).unwrap());
        let (mut a, mut b) = join(net.near.qp(), net.far.qp().srq(&srq));
        [b"a", b"b"].map(|byte| run(&mut a, Request::send(byte)));
        assert_eq!(gathered(move_to(&mut b, QpState::Reset)), b"ab");
        stays_empty(b.recv_cq());
        move_to(&mut a, QpState::Reset);
        a.connect(b.endpoint()).unwrap();
        b.connect(a.endpoint()).unwrap();
        run(&mut a, Request::send(b"c"));
        assert_eq!(completes(b.recv_cq(), 2, Status::Success).data(), b"c");
    });
}
