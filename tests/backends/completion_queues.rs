//! CQs that are shared, resized and overrun.

use crate::backend::*;
use crate::support::*;
use bnxt_re::*;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::thread;

/// Keeps up to 8 empty WRITEs in flight until `count` have completed, and checks their order.
fn stream(qp: &mut QueuePair, count: u64) {
    for id in 0..count + 8 {
        if id >= 8 {
            assert_eq!(done(qp.send_cq()).id(), id - 8);
        }
        if id < count {
            qp.post_send(Request::write((), RemoteAddress::default()).id(id)).unwrap();
        }
    }
}

/// Messages that come together get their CQEs in one batch, which gives each its phase.
#[test]
fn bursts_of_receives_complete_on_every_lap_of_the_ring() {
    const BURST: usize = 7;
    each_net(|net| {
        let cq = net.far.device().create_cq(BURST as u32).unwrap();
        let (mut a, mut b) = join(net.near.qp(), net.far.qp().cq(&cq));
        let mut rooms = net.far.buffers(BURST, 1).unwrap();
        for round in 0..=u8::MAX {
            (0..).zip(rooms).for_each(|(id, into)| b.post_recv(id, into).unwrap());
            let mut chain = a.chain();
            (0..BURST).for_each(|_| chain.post_send(Request::send(&[round])).unwrap());
            drop(chain);
            let take = |id| completes(&cq, id, Status::Success).into_buffer().unwrap();
            rooms = (0..BURST as u64).map(take).collect();
            assert!(rooms.iter().all(|message| message[..] == [round]));
            (0..BURST).for_each(|_| drop(done(a.send_cq())));
        }
    });
}

#[test]
fn a_resize_keeps_unread_completions() {
    each_net(|net| {
        let cq = net.far.device().create_cq(8).unwrap();
        let (mut a, mut b) = join(net.near.qp(), net.far.qp().cq(&cq));
        let mut ids = 0..;
        for (more, capacity) in [(6, 100), (50, 56), (0, 4000), (3, 59)] {
            for id in ids.by_ref().take(more) {
                receive(&mut b, id, 8);
                run(&mut a, Request::send(()));
            }
            cq.resize(capacity).unwrap();
            assert!(cq.capacity() >= capacity);
        }
        assert_eq!(cq.resize(2).unwrap_err().errno(), nix::libc::EINVAL);
        let mut completions = Vec::new();
        assert_eq!(cq.poll_into(&mut completions, 50).unwrap(), 50);
        assert_eq!(cq.poll_into(&mut completions, 50).unwrap(), 9);
        assert!(completions.iter().map(Completion::id).eq(0..59));
        exchange(&mut a, &mut b);
    });
}

#[test]
fn a_resize_under_traffic_loses_and_repeats_nothing() {
    each_net(|net| {
        let cq = net.near.device().create_cq(16).unwrap();
        let (mut a, _b) = join(net.near.qp().cq(&cq), net.far.qp());
        thread::scope(|scope| {
            let traffic = scope.spawn(move || stream(&mut a, 10_000));
            for capacity in
                [16, 300, 17, 5000].into_iter().cycle().take_while(|_| !traffic.is_finished())
            {
                cq.resize(capacity).unwrap();
                thread::yield_now();
            }
        });
    });
}

#[test]
fn a_qp_can_join_cqs_that_were_busy_apart() {
    each_net(|net| {
        let cqs = [(); 2].map(|()| net.near.device().create_cq(64).unwrap());
        // Each CQ is first used by its own thread, so that the device assigns them to different
        // engines.
        let mut pairs = thread::scope(|scope| {
            let threads = cqs.each_ref().map(|cq| {
                scope.spawn(move || {
                    let (mut a, b) = join(net.near.qp().cq(cq), net.far.qp());
                    stream(&mut a, 1000);
                    (a, b)
                })
            });
            threads.map(|thread| thread.join().unwrap())
        });
        pairs[1].0.post_send(Request::send(b"waiting")).unwrap();
        let (mut a, mut b) = join(net.near.qp().send_cq(&cqs[0]).recv_cq(&cqs[1]), net.far.qp());
        exchange(&mut a, &mut b);
        exchange(&mut b, &mut a);
        receive(&mut pairs[1].1, 1, 8);
        assert_eq!(done(pairs[1].1.recv_cq()).data(), b"waiting");
        assert_eq!(done(&cqs[1]).qp(), pairs[1].0.number());
        pairs.iter_mut().for_each(|(a, _)| stream(a, 100));
    });
}

#[test]
fn threads_post_on_their_own_qps_while_another_polls_their_cq() {
    each_net(|net| {
        let cq = net.near.device().create_cq(1024).unwrap();
        let mut pairs = [(); 3].map(|()| join(net.near.qp().depth(16, 1).cq(&cq), net.far.qp()));
        let mut next =
            pairs.iter().map(|(a, _)| (a.number(), 0)).collect::<std::collections::HashMap<_, _>>();
        thread::scope(|scope| {
            for (a, _) in &mut pairs {
                scope.spawn(move || {
                    for id in 0..1000 {
                        let write = || Request::write((), RemoteAddress::default()).id(id);
                        eventually("there is room", || a.post_send(write()).is_ok());
                    }
                });
            }
            for _ in 0..3000 {
                let completion = done(&cq);
                let expected = next.get_mut(&completion.qp()).unwrap();
                assert_eq!(completion.id(), std::mem::replace(expected, *expected + 1));
            }
        });
    });
}

#[test]
fn qps_can_be_destroyed_while_their_cq_is_polled() {
    each_net(|net| {
        let (cq, finished) = (net.near.device().create_cq(1024).unwrap(), AtomicBool::new(false));
        thread::scope(|scope| {
            let poller = scope.spawn(|| {
                let mut buffers = 0;
                while !finished.load(SeqCst) {
                    match cq.poll().unwrap() {
                        Some(completion) => buffers += completion.into_buffers().count(),
                        None => thread::yield_now(),
                    }
                }
                buffers
            });
            let churn = scope.spawn(|| {
                let round = |round| {
                    let (mut a, _b) = join(net.near.qp().cq(&cq), net.far.qp());
                    for _ in 0..4 {
                        a.post_send(Request::write(room(&a, 0), RemoteAddress::default())).unwrap();
                        receive(&mut a, 0, 8);
                    }
                    if round % 2 == 0 {
                        move_to(&mut a, QpState::Error);
                    }
                    a.destroy().count()
                };
                (0..100).map(round).sum::<usize>()
            });
            let returned = churn.join();
            finished.store(true, SeqCst);
            assert_eq!(returned.unwrap() + poller.join().unwrap(), 800);
        });
    });
}
