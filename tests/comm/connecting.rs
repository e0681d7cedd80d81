//! When connections are made, with which device, and how they end.

use crate::ranks::*;
use crate::support::*;
use bnxt_re::comm::{Error, Failure, Job, Limits, Lock, Pairings, State};
use std::sync::Barrier;
use std::time::Duration;

fn state(from: &Job, to: usize) -> State {
    from.endpoint(to).unwrap().state()
}

#[test]
fn nothing_connects_until_the_first_send() {
    directed(|[a, b, c]| {
        assert!(a.peers().is_empty());
        let to_b = a.endpoint(1).unwrap();
        to_b.flush().unwrap();
        assert!(to_b.recv_within(QUIET).unwrap().is_none());
        assert_eq!((to_b.state(), a.peers()), (State::Closed, vec![1]));
        assert!([&a, &b, &c].iter().all(|job| job.connections().is_empty()));
        to_b.send(b"first").unwrap();
        eventually("both are connected", || [to_b.state(), state(&b, 0)] == [State::Connected; 2]);
        assert_eq!([&a, &b, &c].map(Job::connections), [vec![1], vec![0], vec![]]);
    });
}

#[test]
fn two_sides_and_their_threads_connect_at_once() {
    directed(|jobs: [Job; 2]| {
        for _ in 0..20 {
            let start = Barrier::new(4);
            at_once(0..4_u8, |thread| {
                let own = usize::from(thread % 2);
                start.wait();
                jobs[own].endpoint(1 - own).unwrap().send(&[thread; 400]).unwrap();
            });
            for (own, job) in jobs.iter().enumerate() {
                let mut senders = [(); 2].map(|()| job.recv().unwrap()[399]);
                senders.sort_unstable();
                assert_eq!(senders.map(usize::from), [1 - own, 3 - own]);
                assert_eq!(job.connections(), [1 - own]);
            }
            at_once(&jobs, |job| job.release(1 - job.rank()).unwrap());
        }
        jobs.iter().for_each(never_met_an_empty_queue);
    });
}

#[test]
fn releasing_delivers_first_and_either_side_connects_again() {
    directed(|[a, b]| {
        for (from, to) in [(&a, &b), (&a, &b), (&b, &a), (&a, &b)] {
            LENGTHS.iter().for_each(|&length| from.send(to.rank(), &pattern(2, length)).unwrap());
            from.release(to.rank()).unwrap();
            assert!(from.peers().is_empty() && from.connections().is_empty());
            eventually("the other side has closed", || to.connections().is_empty());
            for length in LENGTHS {
                same_bytes(&to.recv().unwrap(), &pattern(2, length));
            }
        }
    });
}

#[test]
fn a_send_right_after_a_release_stays_in_order() {
    spmd(2, TINY, |job| {
        for number in 0..50 {
            if job.rank() == 0 {
                job.send(1, &[number]).and_then(|()| job.release(1)).unwrap();
            } else {
                assert_eq!(*job.recv_from(0).unwrap(), [number]);
            }
        }
    });
}

#[test]
fn a_release_loses_nothing_that_the_peer_is_sending() {
    for limits in [TINY, Limits::default()] {
        spmd(2, limits, |job| {
            let message =
                |number: usize| pattern(number as u64, LENGTHS[number / 3 % 4] << (number % 6));
            for number in 0..300 {
                if job.rank() == 1 {
                    job.send(0, &message(number)).unwrap();
                } else {
                    same_bytes(&job.recv().unwrap(), &message(number));
                    job.release(1).unwrap();
                }
            }
        });
    }
}

#[test]
fn collectives_and_windows_follow_releases_by_any_side() {
    spmd(3, TINY, |job| {
        let next = (job.rank() + 1) % 3;
        for round in 0..32 {
            let release_some = || {
                let released = (0..3).filter(|rank| round >> (rank + job.rank()) & 1 == 1);
                released.for_each(|rank| job.release(rank).unwrap());
            };
            release_some();
            job.barrier().unwrap();
            release_some();
            let mut window = job.allocate_window(1).unwrap();
            window
                .lock(next, Lock::Exclusive)
                .and_then(|()| window.put(next, 0, &[round]))
                .unwrap();
            assert_eq!(window.free().unwrap(), [round]);
        }
    });
}

#[test]
fn a_peer_is_not_released_while_a_window_is_open() {
    directed(|jobs: [Job; 2]| {
        let windows = windows::<u8, 2>(&jobs, 1);
        says(jobs[0].release(1).unwrap_err(), "free every window");
        assert_eq!(jobs[0].connections(), [1]);
        at_once(windows, |window| window.free().unwrap());
        jobs[0].release(1).unwrap();
    });
}

/// The first message fails, since the peer is stopped, and its connection requests stay queued
/// there.
fn give_up_on_a_stopped_peer(job: &Job) {
    job.send(1, b"stale").unwrap();
    assert_eq!(state(job, 1), State::ConnectingEager);
    let flushed = job.endpoint(1).unwrap().flush();
    assert_fails!(flushed, Error::Peer { rank: 1, cause: Failure::Silent(_) });
    assert_eq!(state(job, 1), State::Failed);
    assert_fails!(job.release(1), Error::Peer { rank: 1, .. });
}

const SHORT_PATIENCE: Duration = Duration::from_millis(1500);

#[test]
fn a_later_attempt_wins_over_a_stale_one() {
    with_process(
        |job| job.connect_timeout(SHORT_PATIENCE),
        |job, _| job.send(0, &job.recv().unwrap()).unwrap(),
        |[job], peer| {
            peer.stop();
            give_up_on_a_stopped_peer(&job);
            job.send(1, b"fresh").unwrap();
            peer.resume();
            assert_eq!(&*job.recv().unwrap(), b"fresh");
            peer.finish();
        },
    );
}

#[test]
fn a_peer_that_answered_a_stale_attempt_can_still_send() {
    with_process(
        |job| job.connect_timeout(SHORT_PATIENCE),
        |job, _| {
            eventually("the stale request has come", || job.connections() == [0]);
            job.send(0, b"late").unwrap();
        },
        |[job], peer| {
            peer.stop();
            give_up_on_a_stopped_peer(&job);
            peer.resume();
            assert_eq!(&*job.recv_within(PATIENCE).unwrap().expect("a message"), b"late");
            peer.finish();
        },
    );
}

#[test]
fn a_wait_for_a_rank_whose_endpoint_has_failed_ends() {
    with_process(
        |job| job.connect_timeout(SHORT_PATIENCE),
        |job, line| {
            line.meet();
            says(job.recv_from(0).unwrap_err(), "its own endpoint has failed");
            // After a release, only its pings can detect that.
            _ = job.release(0);
            says(job.recv_from(0).unwrap_err(), "its own endpoint has failed");
        },
        |[job], mut peer| {
            peer.stop();
            job.send(1, b"").and_then(|()| job.endpoint(1)?.flush()).unwrap_err();
            peer.resume();
            peer.meet();
            peer.finish();
        },
    );
}

#[test]
fn a_rank_that_leaves_delivers_first_and_is_then_known_to_have_left() {
    directed(|[a, b, c]| {
        let handle = a.clone();
        LENGTHS.iter().for_each(|&length| a.send(1, &pattern(3, length)).unwrap());
        a.leave().unwrap();
        assert_fails!(handle.send(1, b""), Error::Left);
        assert_fails!(handle.recv(), Error::Left);
        LENGTHS.iter().for_each(|&length| same_bytes(&b.recv().unwrap(), &pattern(3, length)));
        for job in [&b, &c] {
            assert_fails!(job.recv_from(0), Error::Peer { rank: 0, cause: Failure::Left });
        }
        drop(c);
        converse(&b, &b);
        b.send(1, &[1; 3000]).unwrap();
        assert_eq!(b.recv().unwrap().len(), 3000);
        assert_fails!(b.recv(), Error::Alone);
    });
}

#[test]
fn ranks_with_other_limits_are_refused() {
    directed_with(
        |rank, job| job.limits(Limits { eager_credits: 1 + rank as u8, ..TINY }),
        |[a, b]| {
            let to_b = a.endpoint(1).unwrap();
            says(to_b.send(b"x").and_then(|()| to_b.flush()).unwrap_err(), "its limits differ");
            says(b.recv_from(0).unwrap_err(), "its limits differ");
        },
    );
}

#[test]
fn bad_settings_and_ranks_are_refused_by_name() {
    for (limits, reason) in [
        (Limits { eager_bytes: 120, ..TINY }, "eager_bytes is 120, and must be from 128"),
        (Limits { max_bytes: 513, ..TINY }, "max_bytes is 513, and must be a multiple of 8"),
        (Limits { eager_bytes: 1024, ..TINY }, "max_bytes is 512, and must be from 1024"),
        (Limits { eager_credits: 0, ..TINY }, "eager_credits is 0"),
        (Limits { max_credits: 128, ..TINY }, "max_credits is 128"),
        (Limits { ring_credits: 128, ..TINY }, "ring_credits is 128"),
        (Limits { send_tokens: 0, ..TINY }, "send_tokens is 0"),
        (Limits { backlog: 0, ..TINY }, "backlog is 0"),
        (Limits { unreceived_bytes: 0, ..TINY }, "unreceived_bytes is 0"),
    ] {
        says(Job::builder().limits(limits).join().unwrap_err(), reason);
    }
    says(Job::builder().devices(33).join().unwrap_err(), "1 to 32 devices");
    directed(|[job]| {
        assert_fails!(job.send(1, b""), Error::NoSuchRank { rank: 1, size: 1 });
        assert_fails!(job.recv_from(1), Error::NoSuchRank { .. });
        assert_fails!(job.endpoint(usize::MAX), Error::NoSuchRank { .. });
        assert_fails!(job.release(1), Error::NoSuchRank { .. });
    });
}

fn pair(local: usize, remote: usize) -> Pairings {
    let ends = format!("local.device = 'bnxt_re{local}'\nremote.device = 'bnxt_re{remote}'");
    Pairings::parse(&format!("[[pair]]\n{ends}")).unwrap()
}

#[test]
fn an_unreachable_peer_leaves_the_others_working() {
    directed_with(
        |rank, job| job.devices([2, 2, 1][rank]).pairings(pair(1, 1)),
        |[a, b, c]| {
            assert!(a.peer(2).unwrap().route().is_err());
            assert_fails!(a.endpoint(2), Error::Unreachable { rank: 2, .. });
            assert_fails!(a.recv_from(2), Error::Unreachable { rank: 2, .. });
            says(c.send(0, b"x").unwrap_err(), "no [[pair]]");
            converse(&a, &b);
            converse(&b, &a);
            at_once([&a, &b, &c], |job| says(job.barrier().unwrap_err(), "unreachable"));
            b.leave().unwrap();
            assert_fails!(a.recv(), Error::Alone);
        },
    );
}

#[test]
fn messages_and_windows_use_the_paired_devices() {
    directed_with(
        |_, job| job.devices(3).pairings(pair(0, 2)),
        |jobs: [Job; 2]| {
            converse(&jobs[0], &jobs[1]);
            at_once(&jobs, |job| {
                let (own, other) = (job.rank(), 1 - job.rank());
                let mut window = job.allocate_window(3000).unwrap();
                window.fence().unwrap();
                window.put(other, 0, &pattern(other as u64, 3000)).unwrap();
                window.fence().unwrap();
                let fetched = window.get(other, 0, 3000).unwrap().wait().unwrap();
                same_bytes(&fetched, &pattern(other as u64, 3000));
                same_bytes(&window.free().unwrap(), &pattern(own as u64, 3000));
                let is_used =
                    |device: &bnxt_re::Device| device.counters().unwrap().served.sends > 0;
                assert_eq!(
                    Vec::from_iter(job.devices().iter().map(is_used)),
                    [own == 0, false, own == 1]
                );
            });
        },
    );
}

#[test]
fn thirty_two_ranks_talk_all_to_all() {
    spmd(32, Limits::default(), |job| {
        let message =
            |from: usize, to: usize| pattern((32 * from + to) as u64, 8 << ((from + to) % 15));
        let own = job.rank();
        (0..32).for_each(|to| job.send(to, &message(own, to)).unwrap());
        (0..32).for_each(|from| same_bytes(&job.recv_from(from).unwrap(), &message(from, own)));
        assert_eq!(job.connections(), Vec::from_iter(0..32));
    });
}

#[test]
fn a_rank_that_talks_to_two_of_thirty_two_connects_to_just_those() {
    spmd(32, TINY, |job| {
        let mut neighbours = [1, 31].map(|step| (job.rank() + step) % 32);
        neighbours.sort_unstable();
        neighbours.iter().for_each(|&to| job.send(to, &[job.rank() as u8]).unwrap());
        assert_eq!(neighbours.map(|from| usize::from(job.recv_from(from).unwrap()[0])), neighbours);
        assert_eq!([job.connections(), job.peers()], [neighbours; 2]);
    });
}
