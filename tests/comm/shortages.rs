//! A connection for which either end has no descriptors fails with that cause, not after a silence.

use crate::peer::Line;
use crate::process::Cap;
use crate::ranks::*;
use crate::support::*;
use bnxt_re::comm::{Error, Failure, Job, Kinds, Lock, Result};
use std::fmt::Debug;
use std::sync::mpsc::channel;

#[track_caller]
fn assert_short(result: Result<impl Debug>) {
    match result.unwrap_err() {
        error @ Error::Peer { cause: Failure::NoLink(_), .. } => says(error, "Too many open files"),
        other => panic!("{other} is not a shortage"),
    }
}

/// Says whether a message could be delivered, which only a shortage may prevent.
fn delivers(job: &Job, to: usize) -> bool {
    let sent = job.send(to, &[1; 400]).and_then(|()| job.endpoint(to)?.flush());
    sent.map_err(|error| assert_short(Err::<(), _>(error))).is_ok()
}

/// Leaves the process one more descriptor each time, so that each step of connecting fails in
/// turn, until `test` succeeds.
fn until_there_is_room(part: fn(&Job, &mut Line), test: fn(&Job, &mut Line) -> bool) {
    let succeeds = |&free: &u64| {
        let (report, outcome) = channel();
        with_process(
            |job| job,
            |job, line| {
                let _cap = Cap::descriptors(line.hear());
                line.meet();
                part(job, line);
                line.listen::<()>();
            },
            move |[job], mut peer| {
                peer.tell(free);
                peer.meet();
                report.send(test(&job, &mut peer)).unwrap();
                peer.finish();
            },
        );
        outcome.recv().unwrap()
    };
    assert!(matches!((0..16).find(succeeds), Some(1..)));
}

#[test]
fn a_rank_that_is_short_cannot_connect() {
    until_there_is_room(|job, line| line.tell(delivers(job, 0)), |_, line| line.hear());
}

#[test]
fn a_rank_that_is_short_cannot_be_connected_to() {
    until_there_is_room(|_, _| (), |job, _| delivers(job, 1));
}

#[test]
fn waits_by_it_and_for_it_fail() {
    with_process(
        |job| job,
        |job, line| {
            let _cap = Cap::descriptors(0);
            line.meet();
            assert_short(job.recv());
            assert_short(job.recv_from(0));
            line.listen::<()>();
        },
        |[a, b], mut peer| {
            peer.meet();
            let counter = b.counter();
            b.endpoint(2).unwrap().bind(&counter, Kinds::RECEIVE).unwrap();
            let waits: [&(dyn Fn() -> Result<()> + Sync); 2] =
                [&|| a.recv_from(2).map(drop), &|| counter.wait(1, None)];
            at_once(waits, |wait| assert_short(wait()));
            peer.finish();
        },
    );
}

#[test]
fn each_call_that_connects_fails_and_lock_all_holds_no_lock() {
    with_process(
        |job| job,
        |job, line| {
            let mut window = job.allocate_window::<u64>(1).unwrap();
            // By now every link that the window's collective rounds use exists.
            job.barrier().unwrap();
            let connected = job.connections();
            let strangers = Vec::from_iter((0..job.size()).filter(|it| !connected.contains(it)));
            assert_eq!(strangers, [2, 4, 7]);
            let _cap = Cap::descriptors(0);
            assert_short(window.lock_all());
            assert_fails!(window.put(0, 0, &[1]), Error::NoEpoch { .. });
            assert_short(window.start(&[0, 4]));
            assert_short(window.post(&[0, 4]));
            assert_short(window.lock(4, Lock::Shared));
            assert_short(job.send(4, b""));
            window.lock(1, Lock::Exclusive).and_then(|()| window.put(1, 0, &[7])).unwrap();
            assert_eq!(window.free().unwrap(), [0]);
            line.meet();
        },
        |jobs: [Job; 7], mut peer| {
            let found = at_once(&jobs, |job| {
                let window = job.allocate_window::<u64>(1).unwrap();
                job.barrier().and_then(|()| window.free()).unwrap()[0]
            });
            assert_eq!(found, [0, 7, 0, 0, 0, 0, 0]);
            peer.meet();
            peer.finish();
        },
    );
}

#[test]
fn lock_all_fails_when_the_last_rank_is_the_one_that_is_short() {
    with_process(
        |job| job,
        |job, line| {
            let window = job.allocate_window::<u64>(1).unwrap();
            job.barrier().unwrap();
            let _cap = Cap::descriptors(0);
            line.meet();
            window.free().unwrap();
        },
        |jobs: [Job; 7], mut peer| {
            let mut windows = windows::<u64, 7>(&jobs, 1);
            at_once(&jobs, |job| job.barrier().unwrap());
            peer.meet();
            assert!(!jobs[2].connections().contains(&7));
            assert_short(windows[2].lock_all());
            at_once(windows, |window| window.free().unwrap());
            peer.finish();
        },
    );
}
