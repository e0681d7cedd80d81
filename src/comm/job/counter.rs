//! Completion counters.

use crate::comm::{CounterState, Error, Job, Result, WaitStep};
use std::fmt;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::time::Duration;

/// A count of operations that have succeeded, and one of those that have failed.
///
/// [`Job::bind`] and [`Endpoint::bind`](crate::comm::Endpoint::bind) say what it counts. Clones are
/// handles to the same counter, and dropping the last one unbinds it.
#[derive(Clone)]
pub struct Counter(Arc<CounterInner>);

struct CounterInner {
    count: Arc<CounterState>,
    job: Job,
}

impl Drop for CounterInner {
    fn drop(&mut self) {
        if self.job.shared().exit.is_own() {
            let network = &mut self.job.shared().lock().network;
            network.counters.unbind(&self.count);
            network.each().for_each(|channel| channel.counters.unbind(&self.count));
        }
    }
}

impl Job {
    /// A counter at zero, which is bound to nothing.
    pub fn counter(&self) -> Counter {
        Counter(Arc::new(CounterInner { count: Arc::default(), job: self.clone() }))
    }
}

impl Counter {
    /// The count of successes.
    pub fn value(&self) -> u64 {
        self.0.count.value.load(Acquire)
    }

    /// Adds to the value, with wrapping.
    pub fn add(&self, amount: u64) {
        self.0.count.value.fetch_add(amount, Release);
        self.0.job.shared().waiters.fence_and_notify();
    }

    /// Sets the value.
    pub fn set(&self, value: u64) {
        self.0.count.value.store(value, Release);
        self.0.job.shared().waiters.fence_and_notify();
    }

    /// The count of failures. A later wait does not fail for these.
    pub fn errors(&self) -> u64 {
        self.0.count.see_errors()
    }

    /// Adds to the error count, with wrapping. That ends waits, as a failure does.
    pub fn add_errors(&self, amount: u64) {
        self.0.count.move_errors(None, |errors| _ = errors.fetch_add(amount, Release));
        self.0.job.shared().waiters.fence_and_notify();
    }

    /// Sets the error count. A change ends the waits that have begun, and no later one.
    pub fn set_errors(&self, value: u64) {
        self.0.count.move_errors(None, |errors| errors.store(value, Release));
        self.0.count.see_errors();
        self.0.job.shared().waiters.fence_and_notify();
    }

    /// Waits until the value is at least `threshold`, sending what is still being coalesced.
    ///
    /// It fails with [`Error::Counted`] as soon as the error count differs from what the program
    /// last saw of it, and with [`Error::TimedOut`] once `timeout` has passed.
    ///
    /// It also fails once every rank that the counter is bound to has left or failed, connected or
    /// not: with [`Error::Alone`] after [`Job::bind`], and otherwise with [`Error::Peer`].
    pub fn wait(&self, threshold: u64, timeout: Option<Duration>) -> Result<()> {
        let (shared, mut connected) = (self.0.job.shared(), None);
        let drive = || {
            let engine = &mut *shared.lock();
            engine.windows.seal_all(&mut engine.network);
            if shared.drive(engine) {
                return WaitStep::Progressed;
            }
            let reason = engine.network.why_none_counts(&self.0.count, &mut connected);
            reason.map_or(WaitStep::Idle, |error| WaitStep::Done(Err(error)))
        };
        self.0.count.wait(threshold, timeout, &shared.waiters, drive, || shared.hand_over())
    }

    pub(super) fn count_for(&self, job: &Job) -> Result<&Arc<CounterState>> {
        match std::ptr::eq(self.0.job.shared(), job.shared()) {
            true => Ok(&self.0.count),
            false => Err(Error::Invalid("the counter belongs to another job".into())),
        }
    }
}

impl fmt::Debug for Counter {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Counter({}, {} errors)", self.value(), self.0.count.errors.load(Acquire))
    }
}

#[cfg(all(test, not(loom)))]
mod tests {
    use super::*;
    use crate::Fabric;
    use crate::comm::{FabricExchange, Kinds};

    #[test]
    fn the_last_handle_takes_its_bindings_with_it() {
        let fabric = Fabric::private().unwrap();
        let exchange = FabricExchange::new(&fabric, "job", 0, 1);
        let job = Job::builder().fabric(&fabric).exchange(exchange).join().unwrap();
        let counter = job.counter();
        job.bind(&counter, Kinds::RECEIVE).unwrap();
        let (count, clone) = (Arc::downgrade(&counter.0.count), counter.clone());
        drop(counter);
        job.send(0, b"").unwrap();
        clone.wait(1, Some(Duration::from_secs(20))).unwrap();
        drop(clone);
        assert_eq!(count.strong_count(), 0);
    }
}
