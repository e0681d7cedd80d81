//! A lock that costs no atomic instruction while one thread keeps using it.

use super::barrier::Barrier;
use super::{AtomicBool, AtomicPtr, AtomicU32, Mutex, MutexGuard, thread_identity};
use crate::process::fork::ForkGeneration;
use std::cell::UnsafeCell;
use std::marker::PhantomData;
use std::ops::{Deref, DerefMut};
use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::time::{Duration, Instant};

/// Consecutive acquisitions that make a thread the bias owner. Together they cost about as much as
/// one revocation.
const LOCKS_FOR_BIAS: u32 = if cfg!(loom) { 1 } else { 256 };
/// A bias owner on another core unlocks soon, whereas a yield may cost a whole time slice.
const SPINS_BEFORE_YIELD: u32 = if cfg!(loom) { 0 } else { 1024 };
const HELD_ACROSS_FORK: &str =
    "a fork child used a queue or a job that a thread of its parent was using";

/// One thread's "holding the lock" flag. A thread that has lost the bias may still be about to set
/// its flag, so threads never share one. Only a later thread with the same identity reuses it.
#[repr(align(128))]
struct OwnerFlag {
    thread: usize,
    is_held: AtomicBool,
}

/// The state that the mutex protects, besides the value.
struct MutexState {
    last_thread: usize,
    consecutive: u32,
    flags: Vec<Arc<OwnerFlag>>,
}

/// A mutex that one thread, the *bias owner*, locks with plain loads and stores.
///
/// Any other thread takes the real mutex and revokes the bias, which costs a system call. The lock
/// is not re-entrant: locking twice on one thread deadlocks. In a `fork` child the holder may not
/// exist, so the child panics instead of waiting.
pub struct BiasedLock<T> {
    bias_owner: AtomicPtr<OwnerFlag>,
    /// What `bias_owner` points to while the lock is unbiased.
    no_owner: Arc<OwnerFlag>,
    state: Mutex<MutexState>,
    /// The guard of `state`, kept here so that a [`BiasedGuard`] stays two words.
    held: UnsafeCell<Option<MutexGuard<'static, MutexState>>>,
    /// The thread that holds the mutex, or zero.
    holder: AtomicUsize,
    waiting: AtomicU32,
    barrier: Barrier,
    fork_generation: ForkGeneration,
    value: UnsafeCell<T>,
    /// loom cannot see the value. Each holder writes this cell, so a model fails if two holders are
    /// unordered.
    #[cfg(loom)]
    witness: loom::cell::Cell<()>,
}

// SAFETY: as for a mutex, only one thread at a time reaches the value. `held` is filled and
// emptied by one thread, since a guard is not `Send`.
unsafe impl<T: Send> Sync for BiasedLock<T> {}
// SAFETY: as above. A lock cannot move while a guard borrows it.
unsafe impl<T: Send> Send for BiasedLock<T> {}

/// Access to a [`BiasedLock`]'s value.
pub struct BiasedGuard<'a, T> {
    lock: &'a BiasedLock<T>,
    /// The bias owner's flag, or `None` if the mutex is held.
    flag: Option<&'a OwnerFlag>,
    thread_bound: PhantomData<NonNull<T>>,
}

impl<T> BiasedLock<T> {
    /// An unbiased lock.
    pub fn new(value: T, barrier: Barrier) -> Self {
        let no_owner = Arc::new(OwnerFlag { thread: 0, is_held: AtomicBool::new(false) });
        Self {
            bias_owner: AtomicPtr::new(Arc::as_ptr(&no_owner).cast_mut()),
            no_owner,
            state: Mutex::new(MutexState { last_thread: 0, consecutive: 0, flags: Vec::new() }),
            held: UnsafeCell::new(None),
            holder: AtomicUsize::new(0),
            waiting: AtomicU32::new(0),
            barrier,
            fork_generation: ForkGeneration::current(),
            value: UnsafeCell::new(value),
            #[cfg(loom)]
            witness: loom::cell::Cell::new(()),
        }
    }

    /// Waits for the lock.
    #[inline]
    pub fn lock(&self) -> BiasedGuard<'_, T> {
        let flag = self.try_biased();
        if flag.is_none() {
            self.wait_for_mutex();
        }
        self.guard(flag)
    }

    /// As [`Self::lock`], but a `fork` child never waits: it gets the lock only as the bias owner.
    #[inline]
    pub fn lock_unless_inherited(&self) -> Option<BiasedGuard<'_, T>> {
        let flag = self.try_biased();
        if flag.is_none() {
            if self.fork_generation.is_inherited() {
                return None;
            }
            self.wait_for_mutex();
        }
        Some(self.guard(flag))
    }

    /// Takes the lock unless another thread holds the mutex or waits for it. Polling loops use
    /// this, so that they starve no waiter.
    #[inline]
    pub fn try_lock(&self) -> Option<BiasedGuard<'_, T>> {
        let flag = self.try_biased();
        (flag.is_some() || self.try_mutex(false)).then(|| self.guard(flag))
    }

    /// Takes the lock only if this thread is the bias owner. This path makes no function call.
    #[inline]
    pub fn lock_as_bias_owner(&self) -> Option<BiasedGuard<'_, T>> {
        Some(self.guard(Some(self.try_biased()?)))
    }

    /// As [`Self::try_lock`], but only if this thread was the last to hold it.
    pub fn try_lock_again(&self) -> Option<BiasedGuard<'_, T>> {
        let flag = self.try_biased();
        (flag.is_some() || (!self.has_bias_owner() && self.try_mutex(true)))
            .then(|| self.guard(flag))
    }

    /// Waits for the lock for at most `timeout`. Fails at once if this thread holds it.
    pub fn lock_within(&self, timeout: Duration) -> Option<BiasedGuard<'_, T>> {
        let (thread, start) = (thread_identity(), Instant::now());
        if self.bias_owner().thread == thread {
            let guard = self.lock_as_bias_owner();
            if guard.is_some() || self.bias_owner().thread == thread {
                return guard;
            }
        }
        let pause = || {
            std::thread::sleep(Duration::from_micros(10));
            (start.elapsed() < timeout).then_some(())
        };
        self.waiting.fetch_add(1, Relaxed);
        let state = loop {
            match self.try_state() {
                None if self.holder.load(Relaxed) != thread && pause().is_some() => {}
                state => break state,
            }
        };
        self.waiting.fetch_sub(1, Relaxed);
        let (state, flag) = (state?, self.bias_owner());
        if flag.thread != 0 {
            self.revoke_bias();
            while flag.is_held.load(Acquire) {
                if pause().is_none() {
                    // Restore the bias, so that the next thread also waits for its owner.
                    self.bias_owner.store(std::ptr::from_ref(flag).cast_mut(), Release);
                    return None;
                }
            }
        }
        self.enter(state);
        Some(self.guard(None))
    }

    /// Whether some thread has the bias.
    pub fn has_bias_owner(&self) -> bool {
        self.bias_owner().thread != 0
    }

    /// The guard for a lock that this thread has just taken.
    fn guard<'a>(&'a self, flag: Option<&'a OwnerFlag>) -> BiasedGuard<'a, T> {
        BiasedGuard { lock: self, flag, thread_bound: PhantomData }
    }

    fn bias_owner(&self) -> &OwnerFlag {
        // SAFETY: it points to `no_owner` or into `state.flags`, which live as long as the lock.
        unsafe { &*self.bias_owner.load(Acquire) }
    }

    #[inline]
    fn try_biased(&self) -> Option<&OwnerFlag> {
        let flag = self.bias_owner();
        if flag.thread != thread_identity() || flag.is_held.load(Relaxed) {
            return None;
        }
        flag.is_held.store(true, Relaxed);
        // Pairs with the heavy fence in `revoke_bias`: either this thread sees the revocation, or
        // the revoker sees the flag.
        Barrier::light_asymmetric();
        if std::ptr::eq(self.bias_owner.load(Relaxed), flag) {
            return Some(flag);
        }
        flag.is_held.store(false, Release);
        None
    }

    #[cold]
    fn wait_for_mutex(&self) {
        let state = self.state.try_lock().ok().unwrap_or_else(|| {
            assert!(!self.fork_generation.is_inherited(), "{HELD_ACROSS_FORK}");
            self.waiting.fetch_add(1, Relaxed);
            let state = super::lock(&self.state);
            self.waiting.fetch_sub(1, Relaxed);
            state
        });
        self.enter(state);
    }

    #[cold]
    fn try_mutex(&self, only_again: bool) -> bool {
        if self.waiting.load(Relaxed) != 0 {
            return false;
        }
        let Some(state) = self.try_state() else { return false };
        (!only_again || state.last_thread == thread_identity()).then(|| self.enter(state)).is_some()
    }

    fn try_state(&self) -> Option<MutexGuard<'_, MutexState>> {
        match self.state.try_lock() {
            Ok(state) => Some(state),
            Err(std::sync::TryLockError::Poisoned(poisoned)) => Some(poisoned.into_inner()),
            Err(std::sync::TryLockError::WouldBlock) => None,
        }
    }

    /// When this returns, either the bias owner's flag is visibly set, or it cannot take the lock.
    fn revoke_bias(&self) {
        self.bias_owner.store(Arc::as_ptr(&self.no_owner).cast_mut(), Release);
        self.barrier.heavy_private();
    }

    fn enter(&self, mut state: MutexGuard<'_, MutexState>) {
        let flag = self.bias_owner();
        if flag.thread != 0 {
            // Panic before revoking: once the bias is gone, the next thread would not wait.
            assert!(
                !(self.fork_generation.is_inherited() && flag.is_held.load(Relaxed)),
                "{HELD_ACROSS_FORK}"
            );
            self.revoke_bias();
            let mut spins = 0..SPINS_BEFORE_YIELD;
            while flag.is_held.load(Acquire) {
                if spins.next().is_some() { std::hint::spin_loop() } else { super::yield_now() }
            }
        }
        let thread = thread_identity();
        state.consecutive = if state.last_thread == thread { state.consecutive + 1 } else { 1 };
        state.last_thread = thread;
        self.holder.store(thread, Relaxed);
        // SAFETY: only the mutex's holder touches `held`, which is `None` here. The guard is
        // dropped in `leave` while the lock is still borrowed, or else never, since `Drop` forgets
        // it.
        unsafe { self.held.get().cast::<Option<MutexGuard<'_, MutexState>>>().write(Some(state)) };
    }

    #[cold]
    fn leave(&self) {
        // SAFETY: the caller holds the mutex.
        let Some(mut state) = (unsafe { (*self.held.get()).take() }) else { return };
        self.holder.store(0, Relaxed);
        if state.consecutive < LOCKS_FOR_BIAS {
            return;
        }
        state.consecutive = 0;
        if self.barrier.is_asymmetric() && self.waiting.load(Relaxed) == 0 {
            let thread = state.last_thread;
            let known = state.flags.iter().position(|flag| flag.thread == thread);
            let index = known.unwrap_or_else(|| {
                state.flags.push(Arc::new(OwnerFlag { thread, is_held: AtomicBool::new(false) }));
                state.flags.len() - 1
            });
            self.bias_owner.store(Arc::as_ptr(&state.flags[index]).cast_mut(), Release);
        }
    }
}

impl<T> Drop for BiasedLock<T> {
    fn drop(&mut self) {
        // Only a leaked guard leaves one here, and the mutex may have moved since.
        std::mem::forget(self.held.get_mut().take());
    }
}

impl<T> Deref for BiasedGuard<'_, T> {
    type Target = T;

    #[inline]
    fn deref(&self) -> &T {
        // SAFETY: the guard's thread is the bias owner, or holds the mutex of an unbiased lock.
        unsafe { &*self.lock.value.get() }
    }
}

impl<T> DerefMut for BiasedGuard<'_, T> {
    #[inline]
    fn deref_mut(&mut self) -> &mut T {
        // SAFETY: as in `deref`.
        unsafe { &mut *self.lock.value.get() }
    }
}

impl<T> Drop for BiasedGuard<'_, T> {
    #[inline]
    fn drop(&mut self) {
        #[cfg(loom)]
        self.lock.witness.set(());
        match self.flag {
            Some(flag) => flag.is_held.store(false, Release),
            None => self.lock.leave(),
        }
    }
}

static_assertions::assert_not_impl_any!(BiasedGuard<'static, u8>: Send, Sync);
static_assertions::assert_not_impl_any!(BiasedLock<std::rc::Rc<u8>>: Send, Sync);

#[cfg(all(test, not(loom)))]
mod tests {
    use super::{Barrier, BiasedLock, Duration, LOCKS_FOR_BIAS};

    #[test]
    fn a_bounded_wait_ends_and_leaves_the_holder_alone() {
        let lock = BiasedLock::new((), Barrier::new());
        let is_free_elsewhere = || {
            let attempt = || lock.lock_within(Duration::from_millis(2)).is_some();
            std::thread::scope(|scope| scope.spawn(attempt).join().unwrap())
        };
        // The lock is held first through the mutex, and then by the bias owner.
        for locks in [0, LOCKS_FOR_BIAS] {
            (0..locks).for_each(|_| drop(lock.lock()));
            let guard = lock.lock();
            assert!(lock.lock_within(Duration::MAX).is_none());
            assert!(!is_free_elsewhere() && !is_free_elsewhere());
            drop(guard);
            assert!(is_free_elsewhere());
        }
    }
}
