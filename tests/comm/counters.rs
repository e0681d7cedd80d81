//! What counters count, and how a wait ends. `deaths` has the failures that they count.

use crate::ranks::*;
use crate::support::*;
use bnxt_re::comm::{Counter, Error, Failure, Job, Kinds, Op, Result};
use std::time::{Duration, Instant};

#[test]
fn each_of_the_six_kinds_counts_its_own_operations_one_by_one() {
    directed(|jobs: [Job; 2]| {
        let each_kind = |job| Vec::from_iter(Kinds::all().iter().map(|kind| bound(job, kind)));
        let [of_a, of_b] = jobs.each_ref().map(each_kind);
        let everything = bound(&jobs[0], Kinds::all());
        let [mut window, _target] = windows::<u64, 2>(&jobs, 1000);
        converse(&jobs[0], &jobs[1]);
        window.lock_all().unwrap();
        (0..20).for_each(|index| window.put(1, index, &[1]).unwrap());
        window.put(1, 100, &[2; 300]).unwrap();
        window.accumulate(1, 400, &[3; 300], Op::Sum).unwrap();
        drop(window.fetch_and_op(1, 20, 4, Op::Max).unwrap());
        drop(window.compare_and_swap(1, 21, 5, 6).unwrap());
        [0, 1, 300].into_iter().for_each(|count| drop(window.get(1, 700, count).unwrap()));
        // Nothing but the wait sends the last fragment.
        everything.wait(4 + 24 + 3, None).unwrap();
        window.unlock_all().unwrap();
        let values = |counters: &[Counter]| Vec::from_iter(counters.iter().map(Counter::value));
        assert_eq!([values(&of_a), values(&of_b)], [[4, 0, 24, 3, 0, 0], [0, 4, 0, 0, 24, 3]]);
        assert_eq!(everything.value(), 31);
        assert!(of_a.iter().chain(&of_b).all(|counter| counter.errors() == 0));
    });
}

#[test]
fn a_counter_serves_just_the_endpoints_and_kinds_that_it_is_bound_to() {
    directed(|[a, b, c, d]| {
        let counter = a.counter();
        for (rank, kinds) in
            [(1, Kinds::SEND), (1, Kinds::SEND), (1, Kinds::RECEIVE), (2, Kinds::SEND)]
        {
            a.endpoint(rank).unwrap().bind(&counter, kinds).unwrap();
        }
        for other in [&b, &c, &d] {
            converse(&a, other);
            converse(other, &a);
            a.endpoint(other.rank()).unwrap().flush().unwrap();
        }
        assert_eq!(counter.value(), 3 * LENGTHS.len() as u64);
        says(b.bind(&counter, Kinds::SEND).unwrap_err(), "another job");
    });
}

#[test]
fn values_and_error_counts_are_added_to_and_set() {
    directed(|[job]| {
        let counter = job.counter();
        counter.set(u64::MAX);
        counter.add(3);
        counter.set_errors(7);
        counter.add_errors(1);
        assert_eq!((counter.clone().value(), counter.errors()), (2, 8));
        counter.wait(2, Some(Duration::ZERO)).unwrap();
        assert_fails!(counter.wait(3, Some(Duration::ZERO)), Error::TimedOut(_));
    });
}

#[test]
fn a_wait_times_out_at_its_deadline_and_not_before() {
    directed(|[job]| {
        let (counter, start) = (job.counter(), Instant::now());
        std::thread::scope(|scope| {
            scope.spawn(|| (0..5).for_each(|_| (counter.add(1), std::thread::sleep(QUIET / 4)).0));
            assert_fails!(counter.wait(6, Some(3 * QUIET)), Error::TimedOut(_));
            assert!(start.elapsed() >= 3 * QUIET);
        });
    });
}

/// How two waits for the value 2 end, if `change` comes once they are asleep.
fn waits_ended_by(counter: &Counter, change: impl FnOnce()) -> [Result<()>; 2] {
    std::thread::scope(|scope| {
        let waits = [None, Some(Duration::MAX)].map(|it| scope.spawn(move || counter.wait(2, it)));
        std::thread::sleep(QUIET);
        assert!(!waits.iter().any(|wait| wait.is_finished()));
        change();
        waits.map(|wait| wait.join().unwrap())
    })
}

#[test]
fn sleeping_waits_end_when_the_threshold_is_reached() {
    directed(|[a, b]| {
        let counter = bound(&a, Kinds::RECEIVE);
        let changes: [&dyn Fn(); 3] =
            [&|| counter.add(1), &|| counter.set(9), &|| b.send(0, b"").unwrap()];
        for change in changes {
            counter.set(1);
            waits_ended_by(&counter, change).into_iter().for_each(Result::unwrap);
        }
    });
}

#[test]
fn a_wait_fails_as_soon_as_the_error_count_moves() {
    directed(|[job]| {
        let counter = job.counter();
        std::thread::scope(|scope| {
            scope.spawn(|| (std::thread::sleep(QUIET), counter.add_errors(2)));
            assert_fails!(counter.wait(1, None), Error::Counted { errors: 2, cause: None });
        });
        assert_fails!(counter.wait(1, Some(QUIET)), Error::TimedOut(_));
        counter.add_errors(1);
        assert_fails!(counter.wait(1, None), Error::Counted { errors: 3, .. });
        std::thread::scope(|scope| {
            let wait = scope.spawn(|| counter.wait(1, None));
            eventually("setting it ends the wait", || {
                counter.set_errors(counter.errors() + 1);
                wait.is_finished()
            });
            assert_fails!(wait.join().unwrap(), Error::Counted { .. });
        });
    });
}

/// A new counter of the messages from some ranks.
fn of_messages_from(job: &Job, ranks: &[usize]) -> Counter {
    let counter = job.counter();
    for &rank in ranks {
        job.endpoint(rank).unwrap().bind(&counter, Kinds::RECEIVE).unwrap();
    }
    counter
}

#[test]
fn a_wait_ends_when_its_sender_leaves() {
    directed(|[a, b, _other]| {
        let counter = of_messages_from(&a, &[1]);
        b.send(0, b"").unwrap();
        for outcome in waits_ended_by(&counter, || b.leave().unwrap()) {
            assert_fails!(outcome, Error::Peer { rank: 1, cause: Failure::Left });
        }
        assert_eq!((counter.value(), counter.errors()), (1, 0));
        counter.wait(1, None).unwrap();
        assert_fails!(counter.wait(2, None), Error::Peer { rank: 1, cause: Failure::Left });
    });
}

#[test]
fn a_wait_ends_when_its_sender_dies_before_connecting() {
    with_process(
        |job| job,
        |_, _| (),
        |[a, b], mut peer| {
            converse(&a, &b);
            for outcome in waits_ended_by(&of_messages_from(&a, &[2]), || peer.kill()) {
                assert_fails!(outcome, Error::Peer { rank: 2, cause: Failure::Gone(_) });
            }
        },
    );
}

#[test]
fn a_wait_goes_on_while_one_of_its_senders_remains() {
    directed(|[a, connected, stranger, last]| {
        let [some, all] = [of_messages_from(&a, &[1, 2, 3]), bound(&a, Kinds::RECEIVE)];
        connected.send(0, b"").and_then(|()| connected.leave()).unwrap();
        drop(stranger);
        assert_fails!(a.recv_from(2), Error::Peer { rank: 2, .. });
        assert_fails!(all.wait(2, Some(QUIET)), Error::TimedOut(_));
        waits_ended_by(&some, || last.send(0, b"").unwrap()).into_iter().for_each(Result::unwrap);
        last.leave().unwrap();
        assert_fails!(some.wait(3, None), Error::Peer { .. });
        assert_fails!(all.wait(3, None), Error::Alone);
    });
}

#[test]
fn waits_for_any_rank_find_that_strangers_have_gone_after_many_that_were_connected() {
    type Wait = fn(&Job) -> Result<()>;
    const WAITS: [Wait; 2] =
        [|job| bound(job, Kinds::RECEIVE).wait(1, None), |job| job.recv().map(drop)];
    in_time(|| {
        at_once(WAITS, |wait| {
            let mut others = join_all(12, |_, job| job);
            let job = others.remove(0);
            others[..8].iter().for_each(|other| converse(other, &job));
            drop(others);
            assert_fails!(wait(&job), Error::Alone);
        });
    });
}
