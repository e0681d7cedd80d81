//! A CQ whose completions are awaited.

use super::dispatcher::Dispatcher;
use super::routing::Topic;
use crate::{Completion, CompletionQueue};
use bnxt_re_backend::Result;
use bnxt_re_os::lock;
use std::fmt;
use std::sync::{Arc, Mutex, Weak};

/// How a CQ finds its one dispatcher, while it has any.
pub type Registration = Arc<Mutex<Weak<Dispatcher>>>;

/// A CQ whose completions are awaited. Clones are handles to the same queue, and any number of
/// tasks may wait on it.
///
/// Do not poll, arm or wait on the [`CompletionQueue`] itself meanwhile.
#[derive(Clone)]
pub struct AsyncCompletionQueue(pub(super) Arc<Dispatcher>);

impl AsyncCompletionQueue {
    /// Registers a CQ with the current runtime, which must have I/O enabled, and spawns a task that
    /// watches it. If the CQ is
    /// registered already, this gives another handle to that.
    pub fn new(cq: &CompletionQueue) -> Result<Self> {
        let mut known = lock(&cq.1);
        let dispatcher = known.upgrade().map_or_else(|| Dispatcher::new(cq), Ok)?;
        *known = Arc::downgrade(&dispatcher);
        Ok(Self(dispatcher))
    }

    /// The next completion, apart from those of an [`AsyncQueuePair`](super::AsyncQueuePair).
    /// Dropping the future loses none.
    pub fn next(&self) -> impl Future<Output = Result<Completion>> + Send {
        self.0.wait_for(Topic::Unclaimed, |routing| routing.unclaimed.pop_front())
    }
}

impl fmt::Debug for AsyncCompletionQueue {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "AsyncCompletionQueue({})", self.0.cq.id())
    }
}
