//! A CQ's lock. Releasing it is one store, so a waiter yields and never sleeps. A poll holds it
//! briefly. Arming or resizing the CQ, and resetting or destroying one of its QPs, hold it across a system call.

use super::wiped::WipedOnFork;
use bnxt_re_backend::{Error, Result};
use std::cell::UnsafeCell;
use std::ops::{Deref, DerefMut};
use std::sync::atomic::AtomicU8;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

/// What a `fork` child finds.
const INHERITED: u8 = 0;
const FREE: u8 = 1;
const FREE_AND_FLAGGED: u8 = 2;
const HELD: u8 = 3;

/// A mutex with a flag that turns the fast path away, so that one instruction tests both.
pub struct FlagLock<V> {
    state: WipedOnFork,
    value: UnsafeCell<V>,
}

// SAFETY: as for a mutex, one thread at a time reaches the value.
unsafe impl<V: Send> Sync for FlagLock<V> {}

pub struct Guard<'a, V> {
    value: &'a UnsafeCell<V>,
    state: &'a AtomicU8,
    /// What the flag will be once this is dropped.
    pub is_flagged: bool,
}

impl<V> FlagLock<V> {
    pub fn new(value: V) -> Result<Self> {
        let lock = Self { state: WipedOnFork::new(1)?, value: UnsafeCell::new(value) };
        lock.state().store(FREE, Relaxed);
        Ok(lock)
    }

    #[inline(always)]
    fn state(&self) -> &AtomicU8 {
        // SAFETY: the byte is mapped, and only ever used as an atomic.
        unsafe { self.state.start().as_ref() }
    }

    #[inline(always)]
    fn take(&self, from: u8) -> Option<Guard<'_, V>> {
        let state = self.state();
        state.compare_exchange(from, HELD, Acquire, Relaxed).ok()?;
        Some(Guard { value: &self.value, state, is_flagged: from != FREE })
    }

    /// Takes the lock if it is free and the flag is clear.
    #[inline(always)]
    pub fn try_unflagged(&self) -> Option<Guard<'_, V>> {
        self.take(FREE)
    }

    /// Waits for the lock. It fails in a `fork` child.
    pub fn lock(&self) -> Result<Guard<'_, V>> {
        loop {
            match self.state().load(Relaxed) {
                INHERITED => return Err(Error::Inherited),
                HELD => std::thread::yield_now(),
                free => {
                    if let Some(guard) = self.take(free) {
                        return Ok(guard);
                    }
                }
            }
        }
    }
}

impl<V> Deref for Guard<'_, V> {
    type Target = V;

    #[inline(always)]
    fn deref(&self) -> &V {
        // SAFETY: this thread holds the lock.
        unsafe { &*self.value.get() }
    }
}

impl<V> DerefMut for Guard<'_, V> {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut V {
        // SAFETY: this thread holds the lock.
        unsafe { &mut *self.value.get() }
    }
}

impl<V> Drop for Guard<'_, V> {
    #[inline(always)]
    fn drop(&mut self) {
        self.state.store(if self.is_flagged { FREE_AND_FLAGGED } else { FREE }, Release);
    }
}
