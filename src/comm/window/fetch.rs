//! The result of a get or an atomic.

use crate::comm::transport::{Context, FetchId};
use crate::comm::{Job, Result};
use std::any::Any;
use std::fmt;
use std::marker::PhantomData;

/// A value that is on its way from a window. Dropping it does not cancel its operation.
#[must_use = "call `wait` for the value"]
pub struct Fetch<V> {
    pub(super) job: Job,
    pub(super) window: Context,
    pub(super) target: usize,
    pub(super) id: Option<FetchId>,
    pub(super) gives: PhantomData<fn() -> V>,
}

impl<V: 'static> Fetch<V> {
    /// Returns the value. After a flush or the end of the epoch it does not block. Before that, it
    /// sends what is being coalesced for that rank, and waits.
    pub fn wait(mut self) -> Result<V> {
        let (id, mut is_sent) = (self.id.take().expect("only this takes it"), false);
        let value: Box<dyn Any> = self.job.shared().wait(|engine| {
            let result = engine.windows.fetches.take(id);
            if result.is_none()
                && !std::mem::replace(&mut is_sent, true)
                && let Some(mut access) = engine.access(self.window)
            {
                access.seal(self.target);
                return access.fetches.take(id);
            }
            result
        })?;
        Ok(*value.downcast().expect("it was begun with this type"))
    }
}

impl<V> Drop for Fetch<V> {
    fn drop(&mut self) {
        if let Some(id) = self.id.filter(|_| self.job.shared().exit.is_own()) {
            self.job.shared().lock().windows.fetches.abandon(id);
        }
    }
}

impl<V> fmt::Debug for Fetch<V> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Fetch(from rank {})", self.target)
    }
}
