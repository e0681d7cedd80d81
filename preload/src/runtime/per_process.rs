//! A value that a `fork` child replaces with its own when it first needs one.

use bnxt_re_os::{ForkGeneration, lock};
use std::convert::Infallible;
use std::ops::Deref;
use std::sync::{Mutex, MutexGuard, OnceLock};

/// A list with one value for each `fork` generation. It has no lock, since another thread might
/// hold one at the fork.
pub struct PerProcess<T>(OnceLock<Box<Generation<T>>>);

struct Generation<T> {
    fork_generation: ForkGeneration,
    value: T,
    later: PerProcess<T>,
}

impl<T> PerProcess<T> {
    pub const fn empty() -> Self {
        Self(OnceLock::new())
    }

    pub fn new(value: T) -> Self {
        let made = Self::empty();
        made.set(value);
        made
    }

    fn latest(&self) -> Option<&Generation<T>> {
        std::iter::successors(self.0.get(), |it| it.later.0.get()).last().map(Box::as_ref)
    }

    /// This process's own value, if it has one.
    pub fn own(&self) -> Option<&T> {
        self.latest().filter(|it| !it.fork_generation.is_inherited()).map(|it| &it.value)
    }

    /// Gives this process a value, unless it has one.
    pub fn set(&self, value: T) -> &T {
        let Ok(own) = self.own_or_make(|| Ok::<_, Infallible>(value));
        own
    }

    /// This process's own value. Threads that race each make one, and all get the same.
    pub fn own_or_make<E>(&self, make: impl FnOnce() -> Result<T, E>) -> Result<&T, E> {
        let place = match self.latest() {
            Some(latest) if !latest.fork_generation.is_inherited() => return Ok(&latest.value),
            latest => latest.map_or(self, |latest| &latest.later),
        };
        let (value, fork_generation) = (make()?, ForkGeneration::current());
        let made = Generation { fork_generation, value, later: Self::empty() };
        Ok(&place.0.get_or_init(|| Box::new(made)).value)
    }
}

/// The newest value, which may be inherited.
impl<T> Deref for PerProcess<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.latest().expect("it was made with a value").value
    }
}

/// An inherited value is leaked: its locks may be held by threads that the child does not have.
impl<T> Drop for PerProcess<T> {
    fn drop(&mut self) {
        if let Some(mut inherited) = self.0.take().filter(|it| it.fork_generation.is_inherited()) {
            drop(std::mem::replace(&mut inherited.later, Self::empty()));
            std::mem::forget(inherited);
        }
    }
}

/// Locks out other threads while a `fork` child replaces an inherited object with its own.
pub fn lock_takeover() -> MutexGuard<'static, ()> {
    static LOCK: PerProcess<Mutex<()>> = PerProcess::empty();
    lock(LOCK.set(Mutex::new(())))
}
