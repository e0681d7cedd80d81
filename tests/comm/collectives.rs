//! Calls that every rank makes.

use crate::ranks::*;
use crate::support::*;
use bnxt_re::comm::{Error, Job, Result, Window};
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::thread;

#[test]
fn every_size_of_job_gathers_in_order_and_meets_at_barriers() {
    for size in 1..=7 {
        let arrivals = AtomicUsize::new(0);
        spmd(size, TINY, move |job| {
            for round in 0..4 {
                let bytes = |rank: usize| pattern(rank as u64, (rank + round) % 4 * 300);
                let all = job.all_gather(&bytes(job.rank())).unwrap();
                assert_eq!(all, Vec::from_iter((0..size).map(bytes)));
                arrivals.fetch_add(1, SeqCst);
                job.barrier().unwrap();
                assert!(arrivals.load(SeqCst) >= (round + 1) * size);
            }
        });
    }
}

#[test]
fn a_mistake_on_one_rank_fails_all_and_the_job_goes_on() {
    spmd(5, TINY, |job| {
        let is_odd_one = job.rank() == 3;
        let called = if is_odd_one { job.all_gather(b"").map(drop) } else { job.barrier() };
        assert_fails!(called, Error::Collective { .. });
        let opened = match is_odd_one {
            true => job.allocate_window::<f64>(1).map(drop),
            false => job.allocate_window::<u64>(1).map(drop),
        };
        says(opened.unwrap_err(), "its window holds");
        let length = if is_odd_one { usize::MAX } else { 1 };
        says(job.allocate_window::<u64>(length).unwrap_err(), "4 TiB or more");
        assert_eq!(job.create_window(&[7]).unwrap().free().unwrap(), [7]);
    });
}

type Call = fn(&Job, &mut Option<Window<u64>>) -> Result<()>;

/// One call of each kind.
const CALLS: [Call; 5] = [
    |job, _| job.barrier(),
    |job, _| job.all_gather(b"x").map(drop),
    |job, _| job.create_window(&[0]).map(drop),
    |_, window| window.as_mut().map_or(Err(Error::Left), Window::fence),
    |_, window| window.take().ok_or(Error::Left)?.free().map(drop),
];

#[test]
fn a_death_during_barriers_ends_them_and_the_free_on_every_survivor() {
    for passed_before in [1, 2, 5, 11] {
        with_process(
            |job| job,
            |job, _| {
                let _window = job.allocate_window::<u64>(1).unwrap();
                while job.barrier().is_ok() {}
            },
            move |jobs: [Job; 5], mut peer| {
                let passed = AtomicUsize::new(0);
                thread::scope(|scope| {
                    scope.spawn(|| {
                        eventually("barriers pass", || passed.load(SeqCst) >= 5 * passed_before);
                        peer.kill();
                    });
                    at_once(&jobs, |job| {
                        let window = job.allocate_window::<u64>(1).unwrap();
                        while job.barrier().is_ok() {
                            passed.fetch_add(1, SeqCst);
                        }
                        says(window.free().unwrap_err(), "rank 5 has failed");
                    });
                });
                converse(&jobs[0], &jobs[1]);
            },
        );
    }
}

/// This is the state of ranks when some have passed a call that failed on the others.
#[test]
fn survivors_that_are_in_different_calls_all_fail() {
    with_process(
        |job| job,
        |job, line| {
            let _window = job.allocate_window::<u64>(1).unwrap();
            line.listen::<()>();
        },
        |jobs: [Job; 5], mut peer| {
            let windows = windows::<u64, 5>(&jobs, 1);
            peer.kill();
            at_once(jobs.iter().zip(windows), |(job, window)| {
                let mut window = Some(window);
                for call in &CALLS[job.rank()..] {
                    says(call(job, &mut window).unwrap_err(), "rank 5 has failed");
                }
            });
        },
    );
}

#[test]
fn a_rank_that_leaves_fails_every_kind_of_call_and_free_waits_for_no_origin() {
    directed(|jobs: [Job; 4]| {
        let [a, b, c, last] = windows::<u64, 4>(&jobs, 1);
        jobs[3].clone().leave().unwrap();
        at_once(jobs.iter().zip([a, b, c]), |(job, mut window)| {
            says(job.barrier().unwrap_err(), "it has left the job");
            says(window.fence().unwrap_err(), "it has left the job");
            window.post(&[(job.rank() + 1) % 3]).unwrap();
            says(window.free().unwrap_err(), "it has left the job");
            CALLS[..3].iter().for_each(|call| says(call(job, &mut None).unwrap_err(), "has left"));
        });
        drop(last);
    });
}

#[test]
fn calls_stay_failed_when_the_connection_that_failed_one_is_made_again() {
    directed(|jobs: [Job; 4]| {
        at_once(&jobs, |job| job.barrier().unwrap());
        let fault = "on=any nth=1 status=retry_exc_err".parse().unwrap();
        // The fault may hit a datagram first, whose loss does no harm.
        eventually("a barrier fails", || {
            jobs[1].devices()[0].inject(&fault).unwrap();
            at_once(&jobs, Job::barrier).iter().any(Result::is_err)
        });
        for job in &jobs {
            (0..4).for_each(|rank| _ = job.release(rank));
        }
        for call in &CALLS[..3] {
            at_once(&jobs, |job| call(job, &mut None).unwrap_err());
        }
    });
}

#[test]
fn a_call_fails_without_a_rank_that_waits_for_the_lost_one() {
    for (size, lost) in [(3, 1), (3, 2), (4, 1), (7, 1), (7, 4)] {
        in_time(move || {
            at_once(join_all(size, |_, job| job), |job| match job.rank() {
                0 => {
                    let received = std::iter::from_fn(|| job.recv().ok());
                    assert_eq!(received.count(), size - 2);
                }
                rank if rank == lost => {}
                _ => {
                    job.send(0, b"").unwrap();
                    says(job.barrier().unwrap_err(), format!("rank {lost} has failed"));
                }
            });
        });
    }
}

#[test]
fn a_rank_that_leaves_after_a_call_fails_only_the_next() {
    for last in 0..6 {
        in_time(move || {
            at_once(join_all(6, |_, job| job), |job| {
                assert_eq!(job.all_gather(&[1; 3000]).unwrap().len(), 6);
                if job.rank() != last {
                    job.barrier().unwrap_err();
                }
            });
        });
    }
}
