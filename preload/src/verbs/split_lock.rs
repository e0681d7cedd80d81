//! A lock that is held across C calls, as from `ibv_wr_start` to `ibv_wr_complete`.

use bnxt_re_os::{Barrier, BiasedGuard, BiasedLock};
use std::cell::UnsafeCell;
use std::mem::ManuallyDrop;

pub struct SplitLock<T: 'static> {
    lock: BiasedLock<T>,
    guard: UnsafeCell<Option<ManuallyDrop<BiasedGuard<'static, T>>>>,
}

impl<T> SplitLock<T> {
    pub fn new(value: T) -> Self {
        Self { lock: BiasedLock::new(value, Barrier::new()), guard: UnsafeCell::new(None) }
    }

    /// # Safety
    /// The lock must not move before this thread has called [`Self::leave`].
    #[inline]
    pub unsafe fn enter(&self) {
        // SAFETY: the caller keeps the lock in place, and only its holder touches `guard`.
        unsafe {
            let lock: *const BiasedLock<T> = &self.lock;
            let guard = (*lock).lock();
            *self.guard.get() = Some(ManuallyDrop::new(guard));
        }
    }

    /// Locks the value and runs `act` on it. The thread must not have called [`Self::enter`].
    pub fn with_lock<R>(&self, act: impl FnOnce(&mut T) -> R) -> R {
        act(&mut self.lock.lock())
    }

    /// Runs `act` on the value, if a call of [`Self::enter`] holds the lock.
    ///
    /// # Safety
    /// No other thread may hold the lock, and `act` must not use it.
    #[inline]
    pub unsafe fn with<R>(&self, act: impl FnOnce(&mut T) -> R) -> Option<R> {
        // SAFETY: the caller's promise.
        unsafe { (*self.guard.get()).as_mut() }.map(|guard| act(guard))
    }

    /// # Safety
    /// No other thread may hold the lock.
    #[inline]
    pub unsafe fn leave(&self) {
        // SAFETY: the caller's promise.
        drop(unsafe { (*self.guard.get()).take() }.map(ManuallyDrop::into_inner));
    }
}
