//! Random messages against a queue for each pair of ranks.

use crate::cases::{Case, each_case};
use crate::ranks::*;
use crate::support::*;
use bnxt_re::comm::{Endpoint, Error, Job, Kinds, Limits};
use fastrand::Rng;
use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

const MESSAGES: usize = 200;

/// A length, often at the edge between two paths.
fn length(rng: &mut Rng, limits: &Limits) -> usize {
    let edges = [24, 48, 80, limits.eager_bytes - 16, limits.max_bytes - 16, 4 * limits.max_bytes];
    match rng.u8(..16) {
        0..10 => rng.usize(..=16),
        10..13 => rng.choice(edges).unwrap() + rng.usize(..3) - 1,
        13..15 => rng.usize(..limits.max_bytes),
        _ => rng.usize(..12 * limits.max_bytes),
    }
}

/// What a rank sends, and to whom.
fn script(case: Case, rank: usize) -> Vec<(usize, Vec<u8>)> {
    let rng = &mut Rng::with_seed(case.seed ^ rank as u64);
    let message = |_| (rng.usize(..case.ranks), pattern(rng.u64(..), length(rng, &case.limits)));
    (0..MESSAGES).map(message).collect()
}

fn send_somehow(to: &Endpoint, bytes: &[u8], rng: &mut Rng) {
    match rng.u8(..4) {
        0 => {
            let mut buffer = to.buffer(bytes.len()).unwrap();
            buffer.copy_from_slice(bytes);
            to.send_buffer(buffer)
        }
        1 => match to.try_send(bytes) {
            Err(Error::Full { .. }) => to.send(bytes),
            other => other,
        },
        _ => to.send(bytes),
    }
    .unwrap();
    match rng.u8(..100) {
        0 => std::thread::sleep(Duration::from_millis(3)),
        1..4 => to.flush().unwrap(),
        _ => {}
    }
}

fn play(case: Case, job: &Job) {
    let (own, ranks) = (job.rank(), 0..case.ranks);
    let is_own = |(to, bytes)| (to == own).then_some(bytes);
    let from = |rank| script(case, rank).into_iter().filter_map(is_own).collect();
    let mut expected: Vec<VecDeque<_>> = ranks.clone().map(from).collect();
    let count: usize = expected.iter().map(VecDeque::len).sum();
    let [sent, received] = [Kinds::SEND, Kinds::RECEIVE].map(|kind| bound(job, kind));
    job.barrier().unwrap();
    std::thread::scope(|scope| {
        scope.spawn(|| {
            let mut rng = Rng::with_seed(case.seed);
            for (to, bytes) in script(case, own) {
                send_somehow(&job.endpoint(to).unwrap(), &bytes, &mut rng);
            }
        });
        for _ in 0..count {
            let message = job.recv_within(PATIENCE).unwrap().expect("another message");
            same_bytes(&message, &expected[message.source()].pop_front().unwrap());
        }
    });
    sent.wait(MESSAGES as u64, None).unwrap();
    job.barrier().unwrap();
    assert!(job.recv_within(Duration::ZERO).unwrap().is_none());
    assert_eq!([sent.value(), received.value()], [MESSAGES as u64, count as u64]);
    assert_eq!([sent.errors(), received.errors()], [0, 0]);
}

#[test]
fn messages_arrive_once_and_in_order() {
    each_case(1, 24, |case| spmd(case.ranks, case.limits, move |job| play(case, job)));
}

/// Tiny messages both ways, mixed with some for each connection, with pauses in which the rings
/// close. None is large, so the RDMA WRITEs that it counts go to the rings, except for a few
/// probes.
fn chatter(case: Case, jobs: &[Job; 2]) -> u64 {
    let (mut rng, mut expected) = (Rng::with_seed(case.seed), [VecDeque::new(), VecDeque::new()]);
    for _ in 0..3000 {
        let (own, most) = (rng.usize(..2), case.limits.max_bytes - 16);
        match rng.u16(..1000) {
            0 => std::thread::sleep(Duration::from_millis(3)),
            1..300 => {
                let most = if rng.u8(..8) == 0 { most } else { 48 };
                let bytes = pattern(rng.u64(..), rng.usize(..=most));
                match jobs[own].try_send(1 - own, &bytes) {
                    Ok(()) => expected[1 - own].push_back(bytes),
                    refused => assert_fails!(refused, Error::Full { .. }),
                }
            }
            _ => {
                if let Some(message) = jobs[own].recv_within(Duration::ZERO).unwrap() {
                    same_bytes(&message, &expected[own].pop_front().unwrap());
                }
            }
        }
    }
    for (job, rest) in jobs.iter().zip(expected) {
        rest.iter().for_each(|bytes| same_bytes(&job.recv().unwrap(), bytes));
        never_met_an_empty_queue(job);
    }
    jobs.iter().map(|job| totals(job).requested.writes).sum()
}

#[test]
fn messages_keep_their_order_as_rings_open_fill_and_close() {
    let writes = Arc::new(AtomicU64::new(0));
    each_case(6, 24, |case| {
        let writes = writes.clone();
        directed_with(
            move |_, job| job.limits(case.limits),
            move |jobs| _ = writes.fetch_add(chatter(case, &jobs), Relaxed),
        );
    });
    println!("{writes:?} WRITEs");
    assert!(writes.load(Relaxed) > 500, "the cases missed the ring");
}
