//! One thread at a time holds a `BiasedLock`, as its bias is gained, revoked and moved.
//!
//! Under loom, one acquisition makes a thread the bias owner. loom fails a model if two holders are
//! not ordered.

use crate::explore;
use bnxt_re_os::{Barrier, BiasedLock};
use loom::cell::Cell;
use loom::thread;
use std::sync::Arc;

type Counter = BiasedLock<Cell<u32>>;

/// Uses the lock, and returns how many times it got it.
type User = fn(&Counter) -> u32;

fn add(count: &Cell<u32>) -> u32 {
    count.set(count.get() + 1);
    1
}

fn lock_once(counter: &Counter) -> u32 {
    add(&counter.lock())
}

fn lock_twice(counter: &Counter) -> u32 {
    lock_once(counter) + lock_once(counter)
}

fn try_twice(counter: &Counter) -> u32 {
    let first = counter.try_lock().map_or(0, |count| add(&count));
    first + counter.try_lock_again().map_or(0, |count| add(&count))
}

/// Races `others` with a thread that starts as the bias owner and locks twice.
fn race(barrier: Barrier, others: &[User]) {
    let counter = Arc::new(BiasedLock::new(Cell::new(0), barrier));
    let mut turns = lock_once(&counter);
    assert_eq!(counter.has_bias_owner(), barrier.is_asymmetric());
    let spawn = |&user: &User| {
        let counter = counter.clone();
        thread::spawn(move || user(&counter))
    };
    let threads: Vec<_> = others.iter().map(spawn).collect();
    turns += lock_twice(&counter);
    turns += threads.into_iter().map(|thread| thread.join().unwrap()).sum::<u32>();
    assert_eq!(counter.lock().get(), turns);
}

#[test]
fn the_bias_moves_to_another_thread_and_back() {
    explore(4, || race(Barrier::new(), &[lock_twice]));
}

#[test]
fn try_lock_excludes_the_bias_owner() {
    explore(4, || race(Barrier::new(), &[try_twice]));
}

#[test]
fn a_third_thread_waits_for_a_revocation() {
    explore(2, || race(Barrier::new(), &[lock_once, lock_once]));
}

#[test]
fn without_membarrier_it_is_a_plain_mutex() {
    explore(3, || race(Barrier::new().towards(false), &[lock_twice]));
}
