//! Waiting for completions: timeouts, the descriptor, and several threads.

use crate::backend::*;
use crate::support::*;
use bnxt_re::*;
use std::thread;
use std::time::{Duration, Instant};

fn notified(qp: &QueuePair, within: Duration) -> bool {
    readable(qp.recv_cq().descriptor().unwrap(), within)
}

#[test]
fn a_wait_lasts_its_whole_timeout() {
    let cq = net().near.device().create_cq(1).unwrap();
    for timeout in [Duration::ZERO, QUIET] {
        let start = Instant::now();
        let error = cq.wait(timeout).unwrap_err();
        assert!(start.elapsed() >= timeout);
        says(&error, format!("nothing completed in {timeout:?}"));
        assert_eq!(std::io::Error::from(error).kind(), std::io::ErrorKind::TimedOut);
    }
}

#[test]
fn the_descriptor_fires_only_when_armed_and_with_no_poll() {
    each_net(|net| {
        let (mut a, mut b) = net.pair();
        (0..3).for_each(|id| receive(&mut b, id, 8));
        assert!(!notified(&b, Duration::ZERO));
        run(&mut a, Request::send(()));
        assert!(!notified(&b, QUIET));
        // An unread completion is enough.
        b.recv_cq().arm().unwrap();
        for _ in 0..2 {
            assert!(notified(&b, PATIENCE));
            assert!(b.recv_cq().poll().unwrap().is_some());
            b.recv_cq().arm().unwrap();
            assert!(!notified(&b, QUIET));
            a.post_send(Request::send(())).unwrap();
        }
    });
}

#[test]
fn arming_for_solicited_ignores_other_messages() {
    each_net(|net| {
        let (mut a, mut b) = net.pair();
        (0..3).for_each(|id| receive(&mut b, id, 8));
        b.recv_cq().arm_solicited().unwrap();
        run(&mut a, Request::send(()));
        assert!(!notified(&b, QUIET));
        run(&mut a, Request::send(()).solicited());
        assert!(notified(&b, PATIENCE));
        assert_eq!(b.recv_cq().poll_into(&mut Vec::new(), 8).unwrap(), 2);
    });
}

#[test]
fn a_flush_counts_as_solicited() {
    each_net(|net| {
        let (_a, mut b) = net.pair();
        receive(&mut b, 0, 8);
        b.recv_cq().arm_solicited().unwrap();
        assert!(!notified(&b, QUIET));
        move_to(&mut b, QpState::Error);
        assert!(notified(&b, PATIENCE));
    });
}

#[test]
fn a_post_to_a_failed_qp_wakes_a_sleeper() {
    each_net(|net| {
        let (mut a, _b) = net.pair();
        receive(&mut a, 0, 8);
        move_to(&mut a, QpState::Error);
        completes(a.recv_cq(), 0, Status::Flushed);
        stays_empty(a.recv_cq());
        a.recv_cq().arm().unwrap();
        receive(&mut a, 1, 8);
        assert!(notified(&a, PATIENCE));
        assert_eq!(a.recv_cq().poll().unwrap().unwrap().status(), Status::Flushed);
    });
}

#[test]
fn each_of_several_waiting_threads_gets_one_completion() {
    each_net(|net| {
        let (mut a, mut b) = net.pair();
        for round in 0..40 {
            (0..4).for_each(|id| receive(&mut b, id, 8));
            let (cq, start) = (b.recv_cq(), Instant::now());
            let mut ids = thread::scope(|scope| {
                let waiters = [(); 4].map(|()| scope.spawn(|| done(cq).id()));
                for _ in 0..4 {
                    thread::sleep(Duration::from_micros(round % 4 * 100));
                    run(&mut a, Request::send(()));
                }
                waiters.map(|waiter| waiter.join().unwrap())
            });
            // A wait polls once more when its time is up, which would hide a lost wake-up.
            assert!(start.elapsed() < PATIENCE, "a waiter was never woken");
            ids.sort_unstable();
            assert_eq!(ids, [0, 1, 2, 3]);
        }
    });
}
