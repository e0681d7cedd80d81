//! A lock that costs no atomic instruction while one thread keeps using it.

use super::sync::{self, AtomicBool, AtomicPtr, AtomicU32, Mutex, MutexGuard, thread_identity};
use super::{Barrier, ForkGeneration};
use std::cell::UnsafeCell;
use std::marker::PhantomData;
use std::ops::{Deref, DerefMut};
use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::time::{Duration, Instant};

/// Turns in a row that earn a thread the bias. They cost about as much as one revocation.
const TURNS_FOR_BIAS: u32 = if cfg!(loom) { 1 } else { 256 };
/// A favourite on another core is soon out, and a yield may cost a whole time slice.
const SPINS_BEFORE_YIELD: u32 = if cfg!(loom) { 0 } else { 1024 };
const STRANDED: &str = "a fork child used a queue or a job that a thread of its parent was using";

/// One thread's flag. A thread that has lost the bias may still be about to set its flag, so
/// no seat is given to another while it lives. A later thread with its identity reuses the seat.
#[repr(align(128))]
struct Seat {
    thread: usize,
    inside: AtomicBool,
}

/// What the mutex guards besides the value.
struct Turns {
    last_thread: usize,
    in_a_row: u32,
    seats: Vec<Arc<Seat>>,
}

/// A mutex that one thread at a time, its favourite, passes with plain loads and stores.
///
/// Any other thread takes the real mutex and revokes the bias, with a system call. It is not
/// re-entrant: locking twice on one thread deadlocks. In a `fork` child its holder may not exist, so
/// there it panics rather than wait.
pub struct BiasedLock<T> {
    bias_owner: AtomicPtr<Seat>,
    /// The favourite when there is none.
    nobody: Arc<Seat>,
    turns: Mutex<Turns>,
    /// The guard of `turns`, kept here so that a [`BiasedGuard`] stays two words.
    held: UnsafeCell<Option<MutexGuard<'static, Turns>>>,
    /// The thread that holds the mutex, or zero.
    holder: AtomicUsize,
    waiting: AtomicU32,
    barrier: Barrier,
    fork_generation: ForkGeneration,
    value: UnsafeCell<T>,
    /// loom cannot see the value. Each holder writes this, so a model fails if two are unordered.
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
    /// The favourite's seat, or `None` if the mutex is held.
    seat: Option<&'a Seat>,
    thread_bound: PhantomData<NonNull<T>>,
}

impl<T> BiasedLock<T> {
    /// A lock with no favourite yet.
    pub fn new(value: T, barrier: Barrier) -> Self {
        let nobody = Arc::new(Seat { thread: 0, inside: AtomicBool::new(false) });
        Self {
            bias_owner: AtomicPtr::new(Arc::as_ptr(&nobody).cast_mut()),
            nobody,
            turns: Mutex::new(Turns { last_thread: 0, in_a_row: 0, seats: Vec::new() }),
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
    #[inline(always)]
    pub fn lock(&self) -> BiasedGuard<'_, T> {
        let seat = self.take_seat();
        if seat.is_none() {
            self.wait_for_mutex();
        }
        BiasedGuard { lock: self, seat, thread_bound: PhantomData }
    }

    /// As [`Self::lock`], but a `fork` child gets it only as its favourite, and never waits.
    #[inline(always)]
    pub fn lock_unless_inherited(&self) -> Option<BiasedGuard<'_, T>> {
        let seat = self.take_seat();
        if seat.is_none() {
            if self.fork_generation.is_inherited() {
                return None;
            }
            self.wait_for_mutex();
        }
        Some(BiasedGuard { lock: self, seat, thread_bound: PhantomData })
    }

    /// Takes the lock unless another thread holds the mutex or waits for it. Loops use this,
    /// so that they starve nobody.
    #[inline(always)]
    pub fn try_lock(&self) -> Option<BiasedGuard<'_, T>> {
        let seat = self.take_seat();
        (seat.is_some() || self.try_mutex(false)).then(|| BiasedGuard {
            lock: self,
            seat,
            thread_bound: PhantomData,
        })
    }

    /// Takes the lock if this thread is its favourite. This never calls out.
    #[inline(always)]
    pub fn lock_as_bias_owner(&self) -> Option<BiasedGuard<'_, T>> {
        Some(BiasedGuard { lock: self, seat: Some(self.take_seat()?), thread_bound: PhantomData })
    }

    /// As [`Self::try_lock`], but only if this thread was the last to hold it.
    pub fn try_lock_again(&self) -> Option<BiasedGuard<'_, T>> {
        let seat = self.take_seat();
        (seat.is_some() || (!self.has_bias_owner() && self.try_mutex(true))).then(|| BiasedGuard {
            lock: self,
            seat,
            thread_bound: PhantomData,
        })
    }

    /// Waits for the lock, but only so long, and not at all if this thread has it.
    pub fn lock_within(&self, patience: Duration) -> Option<BiasedGuard<'_, T>> {
        let (thread, start) = (thread_identity(), Instant::now());
        if self.bias_owner().thread == thread {
            let guard = self.lock_as_bias_owner();
            if guard.is_some() || self.bias_owner().thread == thread {
                return guard;
            }
        }
        let pause = || {
            std::thread::sleep(Duration::from_micros(10));
            (start.elapsed() < patience).then_some(())
        };
        self.waiting.fetch_add(1, Relaxed);
        let turns = loop {
            match self.try_turns() {
                None if self.holder.load(Relaxed) != thread && pause().is_some() => {}
                turns => break turns,
            }
        };
        self.waiting.fetch_sub(1, Relaxed);
        let (turns, seat) = (turns?, self.bias_owner());
        if seat.thread != 0 {
            self.revoke_bias();
            while seat.inside.load(Acquire) {
                if pause().is_none() {
                    // The next thread must wait for it too.
                    self.bias_owner.store(std::ptr::from_ref(seat).cast_mut(), Release);
                    return None;
                }
            }
        }
        self.enter(turns);
        Some(BiasedGuard { lock: self, seat: None, thread_bound: PhantomData })
    }

    /// Whether some thread has the bias.
    pub fn has_bias_owner(&self) -> bool {
        self.bias_owner().thread != 0
    }

    #[inline(always)]
    fn bias_owner(&self) -> &Seat {
        // SAFETY: it points to `nobody` or into `turns.seats`, which live as long as the lock.
        unsafe { &*self.bias_owner.load(Acquire) }
    }

    #[inline(always)]
    fn take_seat(&self) -> Option<&Seat> {
        let seat = self.bias_owner();
        if seat.thread != thread_identity() || seat.inside.load(Relaxed) {
            return None;
        }
        seat.inside.store(true, Relaxed);
        // Pairs with the heavy half in `enter`: either we see the revocation, or it sees us.
        Barrier::free_half();
        if std::ptr::eq(self.bias_owner.load(Relaxed), seat) {
            return Some(seat);
        }
        seat.inside.store(false, Release);
        None
    }

    #[cold]
    fn wait_for_mutex(&self) {
        let turns = self.turns.try_lock().ok().unwrap_or_else(|| {
            assert!(!self.fork_generation.is_inherited(), "{STRANDED}");
            self.waiting.fetch_add(1, Relaxed);
            let turns = sync::lock(&self.turns);
            self.waiting.fetch_sub(1, Relaxed);
            turns
        });
        self.enter(turns);
    }

    #[cold]
    fn try_mutex(&self, only_again: bool) -> bool {
        if self.waiting.load(Relaxed) != 0 {
            return false;
        }
        let Some(turns) = self.try_turns() else { return false };
        let welcome = !only_again || turns.last_thread == thread_identity();
        if welcome {
            self.enter(turns);
        }
        welcome
    }

    fn try_turns(&self) -> Option<MutexGuard<'_, Turns>> {
        match self.turns.try_lock() {
            Ok(turns) => Some(turns),
            Err(std::sync::TryLockError::Poisoned(poisoned)) => Some(poisoned.into_inner()),
            Err(std::sync::TryLockError::WouldBlock) => None,
        }
    }

    /// Afterwards the favourite is either seen to be inside, or stays out.
    fn revoke_bias(&self) {
        self.bias_owner.store(Arc::as_ptr(&self.nobody).cast_mut(), Release);
        self.barrier.heavy_here();
    }

    fn enter(&self, mut turns: MutexGuard<'_, Turns>) {
        let seat = self.bias_owner();
        if seat.thread != 0 {
            // It must not panic once the bias is gone, or the next thread would walk in.
            assert!(
                !(self.fork_generation.is_inherited() && seat.inside.load(Relaxed)),
                "{STRANDED}"
            );
            self.revoke_bias();
            let mut spins = 0..SPINS_BEFORE_YIELD;
            while seat.inside.load(Acquire) {
                if spins.next().is_some() { std::hint::spin_loop() } else { sync::yield_now() }
            }
        }
        let thread = thread_identity();
        turns.in_a_row = if turns.last_thread == thread { turns.in_a_row + 1 } else { 1 };
        turns.last_thread = thread;
        self.holder.store(thread, Relaxed);
        // SAFETY: only the mutex's holder touches `held`. The guard is dropped in `leave`
        // while the lock is still borrowed, or else never, since `Drop` forgets it.
        unsafe {
            *self.held.get() = Some(std::mem::transmute::<
                MutexGuard<'_, Turns>,
                MutexGuard<'static, Turns>,
            >(turns));
        }
    }

    #[cold]
    fn leave(&self) {
        // SAFETY: the caller holds the mutex.
        let Some(mut turns) = (unsafe { (*self.held.get()).take() }) else { return };
        self.holder.store(0, Relaxed);
        if turns.in_a_row < TURNS_FOR_BIAS {
            return;
        }
        turns.in_a_row = 0;
        if self.barrier.is_asymmetric() && self.waiting.load(Relaxed) == 0 {
            let thread = turns.last_thread;
            let known = turns.seats.iter().position(|seat| seat.thread == thread);
            let index = known.unwrap_or_else(|| {
                turns.seats.push(Arc::new(Seat { thread, inside: AtomicBool::new(false) }));
                turns.seats.len() - 1
            });
            self.bias_owner.store(Arc::as_ptr(&turns.seats[index]).cast_mut(), Release);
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

    #[inline(always)]
    fn deref(&self) -> &T {
        // SAFETY: the guard's thread is the seated favourite, or holds the mutex with none.
        unsafe { &*self.lock.value.get() }
    }
}

impl<T> DerefMut for BiasedGuard<'_, T> {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut T {
        // SAFETY: as in `deref`.
        unsafe { &mut *self.lock.value.get() }
    }
}

impl<T> Drop for BiasedGuard<'_, T> {
    #[inline(always)]
    fn drop(&mut self) {
        #[cfg(loom)]
        self.lock.witness.set(());
        match self.seat {
            Some(seat) => seat.inside.store(false, Release),
            None => self.lock.leave(),
        }
    }
}

static_assertions::assert_not_impl_any!(BiasedGuard<'static, u8>: Send, Sync);
static_assertions::assert_not_impl_any!(BiasedLock<std::rc::Rc<u8>>: Send, Sync);

#[cfg(all(test, not(loom)))]
mod tests {
    use super::{Barrier, BiasedLock, Duration, TURNS_FOR_BIAS};

    #[test]
    fn a_bounded_wait_ends_and_leaves_the_holder_alone() {
        let lock = BiasedLock::new((), Barrier::new());
        let is_free_elsewhere = || {
            let attempt = || lock.lock_within(Duration::from_millis(2)).is_some();
            std::thread::scope(|scope| scope.spawn(attempt).join().unwrap())
        };
        // It is held through the mutex, and then as its favourite.
        for turns in [0, TURNS_FOR_BIAS] {
            (0..turns).for_each(|_| drop(lock.lock()));
            let guard = lock.lock();
            assert!(lock.lock_within(Duration::MAX).is_none());
            assert!(!is_free_elsewhere() && !is_free_elsewhere());
            drop(guard);
            assert!(is_free_elsewhere());
        }
    }
}
