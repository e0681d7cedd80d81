//! A wait on a counter never sleeps through the change that should end it. loom's condition
//! variable has no timeout, so a lost wake-up shows as a deadlock.

use crate::explore;
use bnxt_re::comm::test_support::{CounterState, WaitQueue, WaitStep};
use bnxt_re::comm::{Error, Result};
use loom::sync::Mutex;
use loom::sync::atomic::AtomicBool;
use loom::thread::{self, JoinHandle};
use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, Release};

#[derive(Default)]
struct Counter {
    count: CounterState,
    signal: WaitQueue,
    /// Stands for the engine's lock, which a turn holds.
    engine: Mutex<()>,
    /// Stands for what the counted operation has done.
    is_done: AtomicBool,
}

impl Counter {
    fn wait(&self, threshold: u64) -> Result<()> {
        self.count.wait(threshold, None, &self.signal, || WaitStep::Idle, || {})
    }

    /// As the program does it, with no lock.
    fn add(&self) {
        self.is_done.store(true, Relaxed);
        self.count.value.fetch_add(1, Release);
        self.signal.fence_and_notify();
    }
}

fn race(counter: &Arc<Counter>, act: fn(&Counter)) -> JoinHandle<()> {
    let counter = counter.clone();
    thread::spawn(move || act(&counter))
}

#[test]
fn a_wait_ends_at_its_threshold_and_sees_what_was_counted() {
    explore(3, || {
        let counter = Arc::<Counter>::default();
        let adder = race(&counter, |counter| (0..2).for_each(|_| counter.add()));
        counter.wait(2).unwrap();
        assert!(counter.is_done.load(Relaxed) && counter.count.value.load(Relaxed) == 2);
        adder.join().unwrap();
    });
}

#[test]
fn a_completion_under_the_engines_lock_needs_no_fence() {
    explore(3, || {
        let counter = Arc::<Counter>::default();
        let completer = race(&counter, |counter| {
            let _turn = counter.engine.lock().unwrap();
            counter.count.value.fetch_add(1, Release);
            counter.signal.notify();
        });
        let idle_turn = || counter.engine.lock().map(|_turn| WaitStep::Idle).unwrap();
        counter.count.wait(1, None, &counter.signal, idle_turn, || {}).unwrap();
        completer.join().unwrap();
    });
}

#[test]
fn one_change_wakes_every_waiter() {
    explore(2, || {
        let counter = Arc::<Counter>::default();
        let waiters = [(); 2].map(|()| race(&counter, |counter| counter.wait(1).unwrap()));
        counter.add();
        waiters.into_iter().for_each(|waiter| waiter.join().unwrap());
    });
}

#[test]
fn an_error_ends_a_wait_with_its_cause() {
    explore(3, || {
        let counter = Arc::<Counter>::default();
        let failer = race(&counter, |counter| {
            counter.count.move_errors(Some(Error::Alone), |errors| errors.store(1, Release));
            counter.signal.fence_and_notify();
        });
        let Err(Error::Counted { errors: 1, cause: Some(cause) }) = counter.wait(1) else {
            panic!("the wait did not report the error");
        };
        assert!(matches!(*cause, Error::Alone));
        failer.join().unwrap();
    });
}
