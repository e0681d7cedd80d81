//! Wakes the threads and tasks that wait for an id.

use super::lock;
use bnxt_re_backend::{Error, Result};
use std::sync::{Condvar, Mutex};
use std::time::{Duration, Instant};

#[derive(Default)]
pub struct Signal {
    /// How often it has been raised.
    count: Mutex<u64>,
    threads: Condvar,
    #[cfg(feature = "tokio")]
    tasks: tokio::sync::Notify,
}

impl Signal {
    pub fn raise(&self) {
        *lock(&self.count) += 1;
        self.threads.notify_all();
        #[cfg(feature = "tokio")]
        self.tasks.notify_waiters();
    }

    /// Repeats `step` each time the signal is raised, until it gives a value or fails.
    pub fn wait<T>(
        &self,
        timeout: Duration,
        mut step: impl FnMut() -> Result<Option<T>>,
    ) -> Result<T> {
        let (start, mut seen) = (Instant::now(), None);
        loop {
            // The first step comes before the lock, which may be held for ever in a `fork` child.
            if let Some(value) = step()? {
                return Ok(value);
            }
            let left = timeout.checked_sub(start.elapsed()).ok_or(Error::TimedOut(timeout))?;
            let is_unchanged = |count: &mut u64| seen == Some(*count);
            let woken = self.threads.wait_timeout_while(lock(&self.count), left, is_unchanged);
            seen = woken.ok().map(|(count, _)| *count);
        }
    }

    /// As [`Self::wait`], for a task.
    #[cfg(feature = "tokio")]
    pub async fn until<T>(&self, mut step: impl FnMut() -> Result<Option<T>>) -> Result<T> {
        tokio::task::coop::consume_budget().await;
        loop {
            let raised = self.tasks.notified();
            if let Some(value) = step()? {
                return Ok(value);
            }
            raised.await;
        }
    }
}
