//! A spin lock that is safe to take inside `malloc` and in a signal handler.

use crate::process::raw_syscall::raw_syscall;
use crate::sync::thread_identity;
use nix::libc;
use std::cell::UnsafeCell;
use std::marker::PhantomData;
use std::ops::{Deref, DerefMut};
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::time::{Duration, Instant};

const SPINS: u32 = 256;

/// A mutex that fails on re-entry instead of deadlocking.
#[derive(Default)]
pub struct CheckedLock<T> {
    /// The holder's identity, or zero.
    holder: AtomicUsize,
    value: UnsafeCell<T>,
}

// SAFETY: only the holder reaches the value.
unsafe impl<T: Send> Sync for CheckedLock<T> {}

pub struct Guard<'a, T>(&'a CheckedLock<T>, PhantomData<*mut T>);

impl<T> CheckedLock<T> {
    /// Waits for the lock, unless this thread has it.
    #[inline]
    pub fn lock(&self) -> Option<Guard<'_, T>> {
        self.lock_within(Duration::MAX)
    }

    /// As [`Self::lock`], but waits for at most `timeout`.
    #[inline]
    pub fn lock_within(&self, timeout: Duration) -> Option<Guard<'_, T>> {
        (self.take() || self.wait(timeout)).then(|| Guard(self, PhantomData))
    }

    #[inline]
    pub fn is_held_here(&self) -> bool {
        self.holder.load(Relaxed) == thread_identity()
    }

    #[inline]
    fn take(&self) -> bool {
        self.holder.compare_exchange(0, thread_identity(), Acquire, Relaxed).is_ok()
    }

    #[cold]
    fn wait(&self, timeout: Duration) -> bool {
        let start = Instant::now();
        while !self.is_held_here() && start.elapsed() < timeout {
            for _ in 0..SPINS {
                if self.holder.load(Relaxed) == 0 && self.take() {
                    return true;
                }
                std::hint::spin_loop();
            }
            // A yield would not let the holder run if this thread is a real-time one.
            let moment = libc::timespec { tv_sec: 0, tv_nsec: 10_000 };
            // SAFETY: the call only reads the time.
            let _ = unsafe { raw_syscall(libc::SYS_nanosleep, [&raw const moment as usize]) };
        }
        false
    }
}

impl<T> Deref for Guard<'_, T> {
    type Target = T;

    fn deref(&self) -> &T {
        // SAFETY: this is the only guard.
        unsafe { &*self.0.value.get() }
    }
}

impl<T> DerefMut for Guard<'_, T> {
    fn deref_mut(&mut self) -> &mut T {
        // SAFETY: this is the only guard.
        unsafe { &mut *self.0.value.get() }
    }
}

impl<T> Drop for Guard<'_, T> {
    fn drop(&mut self) {
        self.0.holder.store(0, Release);
    }
}
