//! What each kind of epoch delays, permits and refuses.

use crate::ranks::*;
use crate::support::*;
use bnxt_re::comm::{Error, Fetch, Job, Lock, Op, Result, Window, WindowFault};
use std::{fs, thread};

/// Checks that a call waits, until `release`.
fn waits_until(call: impl FnOnce() -> Result<()> + Send, release: impl FnOnce()) {
    thread::scope(|scope| {
        let call = scope.spawn(call);
        thread::sleep(QUIET);
        let was_waiting = !call.is_finished();
        release();
        call.join().unwrap().unwrap();
        assert!(was_waiting);
    });
}

/// Adds one to a rank's first element, in more than a fragment's worth of steps.
fn add_one(window: &Window<i32>, rank: usize) {
    [10, -1, -1, -1, -1, -1, -1, -1, -1, -1]
        .into_iter()
        .for_each(|value| window.accumulate(rank, 0, &[value], Op::Sum).unwrap());
}

#[test]
fn access_outside_an_epoch_is_refused() {
    directed(|jobs: [Job; 2]| {
        let [mut a, mut b] = windows::<i32, 2>(&jobs, 1);
        let is_closed = |window: &mut Window<i32>, rank| {
            assert_fails!(window.put(rank, 0, &[9]), Error::NoEpoch { .. });
            assert_fails!(window.put(rank, 0, &[]), Error::NoEpoch { .. });
            assert_fails!(window.get(rank, 0, 1), Error::NoEpoch { .. });
            assert_fails!(window.accumulate(rank, 0, &[9], Op::Sum), Error::NoEpoch { .. });
            assert_fails!(window.fetch_and_op(rank, 0, 9, Op::Sum), Error::NoEpoch { .. });
            assert_fails!(window.compare_and_swap(rank, 0, 0, 9), Error::NoEpoch { .. });
            assert_fails!(window.flush(rank), Error::NoEpoch { .. });
        };
        is_closed(&mut a, 1);
        a.lock(1, Lock::Shared).unwrap();
        is_closed(&mut a, 0);
        a.unlock(1).unwrap();
        is_closed(&mut a, 1);
        b.post(&[0]).and(a.start(&[1])).unwrap();
        is_closed(&mut a, 0);
        a.complete().and(b.wait()).unwrap();
        is_closed(&mut a, 1);
        a.lock_all().and(a.unlock_all()).unwrap();
        is_closed(&mut a, 1);
        assert_eq!([a.to_vec(), b.to_vec()], [[0], [0]]);
    });
}

#[test]
fn synchronising_out_of_turn_is_refused_with_nothing_lost() {
    type Call = fn(&mut Window<i32>) -> Result<()>;
    const EPOCHS: [(Call, Call); 4] = [
        (Window::fence, Window::fence),
        (
            |it| it.post(&[0]).and_then(|()| it.start(&[0])),
            |it| it.complete().and_then(|()| it.wait()),
        ),
        (|it| it.lock(0, Lock::Exclusive), |it| it.unlock(0)),
        (Window::lock_all, Window::unlock_all),
    ];
    directed(|[job]| {
        let mut window = job.allocate_window(1).unwrap();
        assert_fails!(window.flush_all(), Error::Epoch { call: "flush_all", .. });
        assert_fails!(window.wait(), Error::Epoch { call: "wait", .. });
        assert_fails!(window.start(&[0, 1]), Error::NoSuchRank { .. });
        assert_fails!(window.post(&[0, 1]), Error::NoSuchRank { .. });
        assert_fails!(window.lock(1, Lock::Shared), Error::NoSuchRank { .. });
        let openings: [Call; 3] = [|it| it.start(&[0]), EPOCHS[2].0, EPOCHS[3].0];
        for (number, (begin, end)) in EPOCHS.into_iter().enumerate() {
            begin(&mut window).unwrap();
            add_one(&window, 0);
            let endings = (0..4).filter(|&other| other != number).map(|other| EPOCHS[other].1);
            for call in endings.chain(openings) {
                assert_fails!(call(&mut window), Error::Epoch { .. });
            }
            end(&mut window).unwrap();
            assert_eq!(window.to_vec(), [number as i32 + 1]);
        }
    });
}

#[test]
fn operations_queue_until_the_lock_is_granted() {
    directed(|jobs: [Job; 3]| {
        let [mut holder, mut waiter, target] = windows::<i32, 3>(&jobs, 1);
        use Lock::*;
        let pairs = [
            (Exclusive, Some(Exclusive)),
            (Exclusive, Some(Shared)),
            (Shared, Some(Exclusive)),
            (Exclusive, None),
        ];
        for (done, (held, wanted)) in (0..).zip(pairs) {
            holder.lock(2, held).unwrap();
            holder.get(2, 0, 1).unwrap().wait().unwrap();
            match wanted {
                Some(lock) => waiter.lock(2, lock).unwrap(),
                None => waiter.lock_all().unwrap(),
            }
            add_one(&waiter, 2);
            waits_until(
                || if wanted.is_some() { waiter.unlock(2) } else { waiter.unlock_all() },
                || {
                    assert_eq!(target.to_vec(), [done]);
                    holder.unlock(2).unwrap();
                },
            );
            assert_eq!(target.to_vec(), [done + 1]);
        }
    });
}

#[test]
fn a_flush_means_that_the_lock_is_held() {
    directed(|jobs: [Job; 2]| {
        let [mut a, mut b] = windows::<i32, 2>(&jobs, 1);
        b.lock(1, Lock::Exclusive).unwrap();
        a.lock(1, Lock::Exclusive).unwrap();
        waits_until(|| a.flush(1), || b.unlock(1).unwrap());
        waits_until(|| b.lock(1, Lock::Shared), || a.unlock(1).unwrap());
    });
}

#[test]
fn shared_locks_are_held_together() {
    directed(|jobs: [Job; 3]| {
        let [mut a, mut b, mut c] = windows::<i32, 3>(&jobs, 1);
        a.lock(2, Lock::Shared).and(b.lock_all()).and(c.lock(2, Lock::Shared)).unwrap();
        for window in [&mut a, &mut b, &mut c] {
            add_one(window, 2);
            window.flush_all().unwrap();
        }
        assert_eq!(c.to_vec(), [3]);
    });
}

#[test]
fn lock_all_holds_nothing_that_a_rank_which_locks_in_order_waits_for() {
    directed(|jobs: [Job; 3]| {
        let [mut all, mut ordered, last] = windows::<i32, 3>(&jobs, 1);
        ordered.lock(1, Lock::Exclusive).unwrap();
        let use_all = || {
            all.lock_all()?;
            for rank in [2, 1] {
                add_one(&all, rank);
                all.flush(rank)?;
            }
            all.unlock_all()
        };
        waits_until(use_all, || {
            ordered.lock(2, Lock::Exclusive).and(ordered.flush(2)).unwrap();
            assert_eq!(last.to_vec(), [0]);
            ordered.unlock(2).and(ordered.unlock(1)).unwrap();
        });
        assert_eq!([ordered.to_vec(), last.to_vec()], [[1], [1]]);
    });
}

#[test]
fn lock_all_does_not_pass_an_exclusive_lock_that_waits() {
    directed(|jobs: [Job; 3]| {
        let [mut all, mut exclusive, mut holder] = windows::<i32, 3>(&jobs, 1);
        holder.lock(2, Lock::Shared).and(exclusive.lock(2, Lock::Exclusive)).unwrap();
        // The message arrives after the lock request.
        converse(&jobs[1], &jobs[2]);
        add_one(&exclusive, 2);
        let read = || {
            all.lock_all()?;
            assert_eq!(all.get(2, 0, 1)?.wait()?, [1]);
            all.unlock_all()
        };
        waits_until(read, || holder.unlock(2).and(exclusive.unlock(2)).unwrap());
    });
}

#[test]
fn operations_queue_until_all_posts_have_come() {
    directed(|jobs: [Job; 3]| {
        let [mut origin, mut early, mut late] = windows::<i32, 3>(&jobs, 1);
        early.post(&[0]).and(origin.start(&[2, 1, 2])).unwrap();
        [1, 2].into_iter().for_each(|rank| add_one(&origin, rank));
        waits_until(
            || origin.complete(),
            || {
                assert_eq!([early.to_vec(), late.to_vec()], [[0], [0]]);
                late.post(&[0]).unwrap();
            },
        );
        early.wait().and(late.wait()).unwrap();
        assert_eq!([early.to_vec(), late.to_vec()], [[1], [1]]);
    });
}

/// Far more than a target's queue holds when no epoch blocks it: small puts, large ones and a get.
fn queue_many(window: &Window<u64>, rank: usize) -> Fetch<Vec<u64>> {
    (0..5000).for_each(|index| window.put(rank, index, &[1]).unwrap());
    (5000..10_000).step_by(100).for_each(|index| window.put(rank, index, &[1; 100]).unwrap());
    window.get(rank, 10_000, 5000).unwrap()
}

#[test]
fn any_number_of_operations_queue_before_a_post() {
    spmd(2, TINY, |job| {
        let (mut window, other) = (job.create_window(&[7; 15_000]).unwrap(), 1 - job.rank());
        window.start(&[other]).unwrap();
        let fetched = queue_many(&window, other);
        window.post(&[other]).and(window.complete()).and(window.wait()).unwrap();
        assert_eq!(fetched.wait().unwrap(), [7; 5000]);
        assert_eq!(window.free().unwrap(), [[1; 5000], [1; 5000], [7; 5000]].concat());
    });
}

#[test]
fn any_number_of_operations_queue_before_a_grant() {
    directed(|jobs: [Job; 2]| {
        let [mut holder, mut waiter] = windows::<u64, 2>(&jobs, 15_000);
        holder.lock(0, Lock::Exclusive).and(waiter.lock(0, Lock::Exclusive)).unwrap();
        let fetched = queue_many(&waiter, 0);
        assert_eq!(holder.to_vec(), [0; 15_000]);
        holder.write(10_000, &[7; 5000]).and(holder.unlock(0)).and(waiter.unlock(0)).unwrap();
        assert_eq!(fetched.wait().unwrap(), [7; 5000]);
        assert_eq!(holder.to_vec()[..10_000], [1; 10_000]);
    });
}

#[test]
fn wait_and_fence_wait_for_every_origin() {
    directed(|jobs: [Job; 2]| {
        let [mut a, mut b] = windows::<i32, 2>(&jobs, 1);
        b.post(&[0, 1]).and(b.start(&[1])).and(b.complete()).and(a.start(&[1])).unwrap();
        add_one(&a, 1);
        waits_until(|| b.wait(), || a.complete().unwrap());
        waits_until(|| b.fence(), || a.fence().unwrap());
        add_one(&a, 1);
        waits_until(|| b.fence(), || a.fence().unwrap());
        assert_eq!(b.to_vec(), [2]);
    });
}

#[test]
fn dropping_a_window_ends_its_epoch_and_fails_what_is_then_asked_of_it() {
    type Ask = fn(&mut Window<i32>) -> Result<()>;
    const ASKS: [Ask; 5] = [
        |it| it.lock(1, Lock::Shared).and_then(|()| it.unlock(1)),
        |it| it.lock_all().and_then(|()| it.get(1, 0, 1)?.wait().map(drop)),
        |it| it.start(&[1]).and_then(|()| it.complete()),
        |it| it.post(&[1]).and_then(|()| it.wait()),
        Window::fence,
    ];
    directed(|jobs: [Job; 2]| {
        for ask in ASKS {
            let [mut kept, mut dropped] = windows::<i32, 2>(&jobs, 1);
            dropped.lock(0, Lock::Exclusive).unwrap();
            add_one(&dropped, 0);
            drop(dropped);
            assert_eq!(kept.to_vec(), [1]);
            assert_fails!(ask(&mut kept), Error::Window { rank: 1, fault: WindowFault::Dropped });
            says(kept.free().unwrap_err(), "it has been dropped");
            converse(&jobs[0], &jobs[1]);
        }
    });
}

#[test]
fn large_operations_on_a_dropped_window_fail_only_that_window() {
    directed(|jobs: [Job; 2]| {
        for round in 0..40 {
            let open = |job: &Job| match round % 2 {
                0 => job.create_window(&[0_i32; 1000]),
                _ => job.allocate_window(1000),
            };
            let [mut origin, target] = at_once(&jobs, |job| open(job).unwrap()).try_into().unwrap();
            origin.lock(1, Lock::Shared).and(origin.flush(1)).unwrap();
            let ask = |origin: &mut Window<i32>| {
                origin.put(1, 0, &[1; 500])?;
                drop(origin.get(1, 500, 500)?);
                origin.flush(1)
            };
            // The first RDMA comes after the window is dropped, or else some is in flight at that
            // time.
            let mut target = Some(target).filter(|_| round >= 2);
            let outcome = thread::scope(|scope| {
                let asking = scope
                    .spawn(|| std::iter::repeat_with(|| ask(&mut origin)).find(Result::is_err));
                if let Some(target) = target.take() {
                    eventually("a put lands", || target.to_vec()[0] == 1);
                }
                asking.join().unwrap().unwrap()
            });
            assert_fails!(outcome, Error::Window { rank: 1, fault: WindowFault::Dropped });
            converse(&jobs[0], &jobs[1]);
        }
    });
}

#[test]
fn a_start_on_a_window_that_was_dropped_before_any_connection_fails() {
    directed(|jobs: [Job; 6]| {
        let [mut origin, _b, _c, target, _e, _f] = windows::<i32, 6>(&jobs, 1);
        drop(target);
        assert!(!jobs[0].connections().contains(&3));
        origin.start(&[3]).unwrap();
        assert_fails!(origin.complete(), Error::Window { rank: 3, fault: WindowFault::Dropped });
    });
}

#[test]
fn a_dropped_window_does_not_complete_and_a_freed_one_waits_for_its_origins() {
    directed(|jobs: [Job; 2]| {
        let [mut origin, mut target] = windows::<i32, 2>(&jobs, 1);
        origin.start(&[1]).unwrap();
        add_one(&origin, 1);
        drop(origin);
        target.post(&[0]).unwrap();
        assert_fails!(target.wait(), Error::Window { rank: 0, fault: WindowFault::Dropped });
    });
    spmd(6, TINY, |job| {
        let (mut window, opposite) = (job.allocate_window(1).unwrap(), (job.rank() + 3) % 6);
        window.post(&[opposite]).and(window.start(&[opposite])).unwrap();
        (0..20).for_each(|_| add_one(&window, opposite));
        assert_eq!(window.free().unwrap(), [20]);
    });
}

#[test]
fn leaving_is_refused_until_operations_are_flushed_and_then_fails_what_waits() {
    directed(|jobs: [Job; 2]| {
        let [mut a, b] = windows::<i32, 2>(&jobs, 1);
        a.lock(1, Lock::Shared).unwrap();
        add_one(&a, 1);
        says(jobs[0].clone().leave().unwrap_err(), "end each window's epoch");
        a.unlock(1).and(a.post(&[1])).unwrap();
        assert_eq!(b.to_vec(), [1]);
        thread::scope(|scope| {
            scope.spawn(|| assert_fails!(a.wait(), Error::Left));
            thread::sleep(QUIET);
            jobs[0].clone().leave().unwrap();
        });
    });
}

#[test]
fn results_for_a_window_that_a_panic_closed_reach_no_other() {
    with_process(
        |job| job,
        |job, line| {
            let _windows = [1_u64, 2].map(|value| job.create_window(&[value]).unwrap());
            line.listen::<()>();
        },
        |[job], peer| {
            let [mut lost, mut kept] = [(); 2].map(|()| job.allocate_window::<u64>(0).unwrap());
            for window in [&mut lost, &mut kept] {
                window.lock(1, Lock::Shared).and_then(|()| window.flush(1)).unwrap();
            }
            peer.stop();
            let orphan = lost.get(1, 0, 1).unwrap();
            // This sends it.
            assert_fails!(job.counter().wait(1, Some(QUIET)), Error::TimedOut(_));
            let panics = thread::spawn(move || {
                let _window = lost;
                std::panic::resume_unwind(Box::new(()))
            });
            panics.join().unwrap_err();
            assert_fails!(orphan.wait(), Error::Window { rank: 0, fault: WindowFault::Dropped });
            let fetch = kept.get(1, 0, 1).unwrap();
            peer.resume();
            assert_eq!(fetch.wait().unwrap(), [2]);
        },
    );
}

/// How often a process's threads have been scheduled, if they are all asleep.
fn switches(process: impl std::fmt::Display) -> Option<Vec<String>> {
    let of_thread = |task: std::io::Result<fs::DirEntry>| {
        let status = fs::read_to_string(task.ok()?.path().join("status")).ok()?;
        let counts = status.lines().filter(|line| line.contains("ctxt_switches"));
        status.contains("State:\tS").then(|| counts.collect())
    };
    fs::read_dir(format!("/proc/{process}/task")).unwrap().map(of_thread).collect()
}

#[test]
fn a_passive_target_makes_no_call_and_sleeps_when_idle() {
    with_process(
        |job| job,
        |job, line| {
            let window = job.create_window(&[0_u64; 500]).unwrap();
            line.meet();
            assert_eq!(window.to_vec(), [1000; 500]);
        },
        |[job], mut peer| {
            let mut window = job.allocate_window::<u64>(0).unwrap();
            for round in 0..2 {
                window.lock(1, Lock::Exclusive).unwrap();
                for _ in 0..500 {
                    window.fetch_and_op(1, 0, 1, Op::Sum).unwrap().wait().unwrap();
                }
                window.put(1, 1, &[500 * (round + 1); 499]).unwrap();
                window.unlock(1).unwrap();
                eventually("it sleeps through several periods of probing", || {
                    let before = switches(peer.pid());
                    before.is_some() && {
                        thread::sleep(30 * QUIET);
                        switches(peer.pid()) == before
                    }
                });
            }
            peer.meet();
            peer.finish();
        },
    );
}
