//! Delivering what has been sent when the process exits without leaving its job.
//!
//! The progress thread does the work. The exiting thread only waits, since it may hold the engine's
//! lock: a signal handler, a panic hook or an [`Exchange`](crate::comm::Exchange) can call `exit`.

use std::sync::{Condvar, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

/// If the progress thread cannot get the engine's lock in this time, the exiting thread must hold
/// it.
const LOCK_TIMEOUT: Duration = Duration::from_secs(5);

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Stage {
    Running,
    Requested,
    Delivering,
    Ended,
}

/// The handshake between the exiting thread and the progress thread.
pub struct Exit {
    process: u32,
    /// How long a peer that is stopped, or cut off, may delay the exit.
    timeout: Duration,
    stage: Mutex<Stage>,
    changed: Condvar,
}

impl Exit {
    pub fn new(timeout: Duration) -> Self {
        let (stage, changed) = (Mutex::new(Stage::Running), Condvar::new());
        Self { process: std::process::id(), timeout, stage, changed }
    }

    /// False in a `fork` child, which has neither the thread nor the connections.
    pub fn is_own(&self) -> bool {
        self.process == std::process::id()
    }

    fn stage(&self) -> MutexGuard<'_, Stage> {
        self.stage.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn is_requested(&self) -> bool {
        *self.stage() == Stage::Requested
    }

    /// Moves on to a later stage, and never back.
    pub fn advance_to(&self, next: Stage) {
        let mut stage = self.stage();
        *stage = next.max(*stage);
        self.changed.notify_all();
    }

    /// Asks the progress thread, which `wake` interrupts, to deliver, and waits for it.
    pub fn deliver(&self, wake: impl FnOnce()) {
        if self.is_own() {
            self.advance_to(Stage::Requested);
            wake();
            self.wait_while(Stage::Requested, LOCK_TIMEOUT);
            self.wait_while(Stage::Delivering, self.timeout);
        }
    }

    fn wait_while(&self, stage: Stage, timeout: Duration) {
        drop(self.changed.wait_timeout_while(self.stage(), timeout, |now| *now == stage));
    }
}
