//! Calls that every rank makes.

use crate::ranks::*;
use crate::support::*;
use bnxt_re::comm::Error;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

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
