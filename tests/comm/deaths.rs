//! Killing a rank fails every pending operation on it, and nothing else.

use crate::peer::Line;
use crate::ranks::*;
use crate::support::*;
use bnxt_re::comm::{Error, Failure, Job, Kinds, Lock, Op, Result, State, Window, WindowFault};
use std::fmt::Debug;
use std::thread;
use std::time::Duration;

#[track_caller]
fn assert_died(dead: usize, result: Result<impl Debug>) {
    match result.unwrap_err() {
        Error::Peer { rank, cause: Failure::Device(_) | Failure::Gone(_) } if rank == dead => {}
        Error::Counted { cause: Some(cause), .. } => assert_died(dead, Err::<(), _>(*cause)),
        other => panic!("{other} is not the death of rank {dead}"),
    }
}

fn hold_a_window(job: &Job, line: &mut Line) {
    let _window = job.allocate_window::<u64>(1000).unwrap();
    line.listen::<()>();
}

#[test]
fn pending_sends_fail_with_the_cause_and_other_peers_go_on() {
    with_process(
        |job| job,
        |job, _| job.send(0, &job.recv().unwrap()).unwrap(),
        |[a, b], mut peer| {
            let (to_peer, sent) = (a.endpoint(2).unwrap(), bound(&a, Kinds::SEND));
            to_peer.send(&[1; 400]).unwrap();
            to_peer.recv().and_then(|_| to_peer.flush()).unwrap();
            peer.stop();
            let lengths = [3000, 8, 400, 100, 8, 8].into_iter();
            let pending = lengths.filter(|&length| to_peer.try_send(&vec![0; length]).is_ok());
            let pending = pending.count() as u64;
            thread::scope(|scope| {
                scope.spawn(|| assert_died(2, to_peer.flush()));
                scope.spawn(|| assert_died(2, to_peer.recv()));
                scope.spawn(|| assert_died(2, sent.wait(u64::MAX, None)));
                thread::sleep(QUIET);
                peer.kill();
            });
            assert_eq!(to_peer.state(), State::Failed);
            assert_eq!((sent.value(), sent.errors()), (1, pending));
            assert_died(2, to_peer.send(b"late"));
            converse(&a, &b);
            assert_died(2, a.leave());
        },
    );
}

/// This holds on any device. A real one learns of a death only from its retries and timeouts.
#[test]
fn a_stopped_rank_is_awaited_and_a_killed_one_is_reported() {
    with_process(
        |job| job.connect_timeout(Duration::from_secs(3)),
        |job, _| (0..2).for_each(|_| job.send(0, &job.recv().unwrap()).unwrap()),
        |[a, b], mut peer| {
            let to_peer = a.endpoint(2).unwrap();
            to_peer.send(&[1; 400]).unwrap();
            to_peer.recv().unwrap();
            peer.stop();
            to_peer.send(b"again").unwrap();
            // This outlasts all the retries of a request.
            assert!(to_peer.recv_within(Duration::from_secs(5)).unwrap().is_none());
            peer.resume();
            assert_eq!(&*to_peer.recv().unwrap(), b"again");
            peer.kill();
            let errors = at_once([&a, &b], |job| job.recv_from(2).unwrap_err());
            println!("{errors:?}");
            assert_died(2, Err::<(), _>(errors[0].clone()));
            // The other rank was never connected to it.
            let Error::Peer { rank: 2, cause } = &errors[1] else { panic!("{}", errors[1]) };
            assert!(matches!(cause, Failure::Gone(_) | Failure::Silent(_)));
            converse(&a, &b);
        },
    );
}

#[test]
fn a_send_that_waits_for_room_fails() {
    with_process(
        |job| job,
        |job, _| job.send(0, b"").unwrap(),
        |[job], mut peer| {
            job.recv().unwrap();
            peer.stop();
            thread::scope(|scope| {
                for length in [100, 100_000] {
                    let (job, bytes) = (&job, vec![0; length]);
                    scope.spawn(move || {
                        assert_died(1, (0..).try_for_each(|_: u64| job.send(1, &bytes)))
                    });
                }
                thread::sleep(QUIET);
                peer.kill();
            });
        },
    );
}

#[test]
fn a_send_from_borrowed_bytes_fails() {
    long_send_fails(9, |_| {});
}

#[test]
fn a_release_by_another_thread_does_not_hide_that() {
    long_send_fails(9, |job| assert_died(1, job.release(1)));
}

#[test]
fn nor_does_it_let_a_longer_send_go_on() {
    long_send_fails(200, |job| assert_died(1, job.release(1)));
}

fn long_send_fails(fragments: usize, meanwhile: fn(&Job)) {
    with_process(
        |job| job,
        |job, _| job.send(0, b"").unwrap(),
        move |[job], mut peer| {
            job.recv().unwrap();
            peer.stop();
            thread::scope(|scope| {
                // Nine are handed over at once, and then the call only waits.
                let sender = scope.spawn(|| job.send(1, &vec![0; fragments * TINY.max_bytes]));
                thread::sleep(QUIET);
                assert!(!sender.is_finished());
                peer.kill();
                meanwhile(&job);
                assert_died(1, sender.join().unwrap());
            });
        },
    );
}

#[test]
fn a_death_is_reported_once_and_after_the_messages() {
    with_process(
        |job| job,
        |job, line| {
            LENGTHS.iter().for_each(|&length| job.send(0, &pattern(5, length)).unwrap());
            job.endpoint(0).unwrap().flush().unwrap();
            line.meet();
        },
        |[a, b], mut peer| {
            peer.meet();
            peer.kill();
            LENGTHS.iter().for_each(|&length| same_bytes(&a.recv().unwrap(), &pattern(5, length)));
            assert_died(2, a.recv());
            assert!(a.recv_within(QUIET).unwrap().is_none());
            // This one was never connected to it.
            assert_died(2, b.recv_from(2));
        },
    );
}

#[test]
fn what_comes_from_a_rank_that_is_killed_in_full_flow_has_no_gap() {
    fn message(number: usize) -> Vec<u8> {
        pattern(number as u64, LENGTHS[number * number / 7 % 4])
    }
    for before_the_kill in [1, 7, 30, 111] {
        with_process(
            |job| job,
            |job, _| (0..10_000).for_each(|number| job.send(0, &message(number)).unwrap()),
            move |[job], mut peer| {
                let ended = (0..).try_for_each(|number| {
                    if number == before_the_kill {
                        peer.kill();
                    }
                    job.recv().map(|found| same_bytes(&found, &message(number)))
                });
                assert_died(1, ended);
                assert_fails!(job.recv(), Error::Alone);
            },
        );
    }
}

#[test]
fn a_rank_that_died_before_any_connection_fails_a_barrier_on_all() {
    with_process(
        |job| job,
        |_, _| (),
        |jobs: [Job; 4], mut peer| {
            peer.kill();
            at_once(&jobs, |job| says(job.barrier().unwrap_err(), "rank 4 has failed"));
            converse(&jobs[0], &jobs[1]);
        },
    );
}

#[test]
fn pending_operations_fail_and_every_kind_counts_its_errors() {
    with_process(
        |job| job,
        hold_a_window,
        |[job], mut peer| {
            let mut window = job.allocate_window::<u64>(0).unwrap();
            window.lock_all().unwrap();
            window.get(1, 0, 1).unwrap().wait().unwrap();
            let counters = Vec::from_iter(Kinds::all().iter().map(|kind| bound(&job, kind)));
            peer.stop();
            job.send(1, &[0; 400]).unwrap();
            (0..10).for_each(|index| window.put(1, index, &[1]).unwrap());
            window.put(1, 100, &[1; 100]).unwrap();
            let atomics =
                [window.fetch_and_op(1, 10, 1, Op::Sum), window.compare_and_swap(1, 11, 0, 1)];
            let gets = [1, 100].map(|count| window.get(1, 500, count));
            peer.kill();
            assert_died(1, window.flush(1));
            atomics.into_iter().for_each(|fetch| assert_died(1, fetch.unwrap().wait()));
            gets.into_iter().for_each(|fetch| assert_died(1, fetch.unwrap().wait()));
            counters.iter().for_each(|counter| assert_died(1, counter.wait(100, None)));
            let counts = Vec::from_iter(counters.iter().map(|it| (it.value(), it.errors())));
            assert_eq!(counts, [(0, 1), (0, 1), (0, 13), (0, 2), (0, 1), (0, 1)]);
            assert_died(1, window.put(1, 0, &[1]));
            assert_died(1, window.unlock_all());
        },
    );
}

#[test]
fn every_kind_of_synchronisation_that_waits_for_it_fails() {
    type Wait = fn(&mut Window<u64>) -> Result<()>;
    const WAITS: [Wait; 4] = [
        Window::fence,
        |it| it.post(&[1]).and_then(|()| it.wait()),
        |it| it.start(&[1]).and_then(|()| it.complete()),
        |it| it.lock(1, Lock::Shared).and_then(|()| it.unlock(1)),
    ];
    with_process(
        |job| job,
        |job, line| {
            let mut windows = WAITS.map(|_| job.allocate_window::<u64>(1).unwrap());
            windows[3].lock(1, Lock::Exclusive).unwrap();
            line.meet();
            line.listen::<()>();
        },
        |[job], mut peer| {
            let windows = WAITS.map(|wait| (job.allocate_window::<u64>(1).unwrap(), wait));
            peer.meet();
            thread::scope(|scope| {
                for (mut window, wait) in windows {
                    scope.spawn(move || assert_died(1, wait(&mut window)));
                }
                thread::sleep(QUIET);
                peer.kill();
            });
        },
    );
}

#[test]
fn a_dead_holder_frees_a_shared_lock_and_spoils_an_exclusive_one() {
    with_process(
        |job| job,
        |job, line| {
            let _windows = [Lock::Shared, Lock::Exclusive].map(|lock| {
                let mut window = job.allocate_window::<u64>(1).unwrap();
                window.lock(1, lock).unwrap();
                window.get(1, 0, 1).unwrap().wait().unwrap();
                window
            });
            line.meet();
            line.listen::<()>();
        },
        |jobs: [Job; 2], mut peer| {
            let [[mut shared, freed], [mut exclusive, spoiled]] =
                [(); 2].map(|()| windows::<u64, 2>(&jobs, 1));
            peer.meet();
            for window in [&mut shared, &mut exclusive] {
                window.lock(1, Lock::Exclusive).and_then(|()| window.put(1, 0, &[7])).unwrap();
            }
            peer.kill();
            shared.unlock(1).unwrap();
            let unlocked = exclusive.unlock(1);
            assert_fails!(unlocked, Error::Window { rank: 1, fault: WindowFault::HolderFailed(2) });
            assert_eq!([freed.to_vec(), spoiled.to_vec()], [[7], [0]]);
        },
    );
}

#[test]
fn a_wait_for_any_of_many_silent_ranks_ends_after_one_timeout() {
    const TIMEOUT: Duration = Duration::from_secs(3);
    directed_with(
        |_, job| job.connect_timeout(TIMEOUT),
        // Each of the others is pinged at every third probe.
        |[job, others @ ..]: [Job; 25]| {
            let silence = "drop=true".parse().unwrap();
            others.iter().for_each(|other| other.devices()[0].inject(&silence).unwrap());
            let start = std::time::Instant::now();
            assert_fails!(job.recv(), Error::Alone);
            assert!((TIMEOUT..3 * TIMEOUT).contains(&start.elapsed()), "{:?}", start.elapsed());
        },
    );
}

#[test]
fn an_abort_for_a_silent_rank_does_not_hold_up_leaving() {
    with_process(
        |job| job,
        |_, _| {},
        |[a, b], peer| {
            converse(&a, &b);
            peer.stop();
            a.leave().unwrap();
            b.recv_from(0).unwrap_err();
            b.barrier().unwrap_err();
            assert_eq!(b.endpoint(2).unwrap().state(), State::ConnectingEager);
            let start = std::time::Instant::now();
            b.leave().unwrap();
            assert!(start.elapsed() < Duration::from_secs(10), "{:?}", start.elapsed());
            peer.resume();
            peer.finish();
        },
    );
}
