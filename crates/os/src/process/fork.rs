//! Isolates a `fork` child from its parent's device.
//!
//! A child that kept the parent's sockets and file locks open would hide the parent's death from
//! its peers, so an `atfork` handler closes them.

use super::cancellation::uncancelled;
use nix::libc;
use std::cell::UnsafeCell;
use std::collections::BTreeSet;
use std::io;
use std::mem::ManuallyDrop;
use std::ops::Deref;
use std::os::fd::{AsFd, AsRawFd, RawFd};
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::{Mutex, MutexGuard, Once, PoisonError};

type Registry = BTreeSet<RawFd>;

static GENERATION: AtomicU32 = AtomicU32::new(0);
static TO_CLOSE: Mutex<Registry> = Mutex::new(BTreeSet::new());
static ACROSS_FORK: AcrossFork = AcrossFork(UnsafeCell::new(None));

/// Holds the registry's lock across a `fork`.
struct AcrossFork(UnsafeCell<Option<MutexGuard<'static, Registry>>>);

// SAFETY: only the thread that holds `TO_CLOSE` touches it.
unsafe impl Sync for AcrossFork {}

fn registry() -> MutexGuard<'static, Registry> {
    TO_CLOSE.lock().unwrap_or_else(PoisonError::into_inner)
}

extern "C" fn before_fork() {
    let guard = registry();
    // SAFETY: this thread holds `TO_CLOSE`.
    unsafe { *ACROSS_FORK.0.get() = Some(guard) };
}

fn after_fork() -> Option<MutexGuard<'static, Registry>> {
    // SAFETY: this thread holds `TO_CLOSE`, since `before_fork`.
    unsafe { (*ACROSS_FORK.0.get()).take() }
}

extern "C" fn in_parent() {
    after_fork();
}

extern "C" fn in_child() {
    GENERATION.fetch_add(1, Relaxed);
    let Some(mut registry) = after_fork() else { return };
    for &descriptor in registry.iter() {
        // SAFETY: its `CloseOnFork` is now of an older generation, and will not use it again.
        uncancelled(|| unsafe { libc::close(descriptor) });
    }
    // Some allocators cannot free inside an `atfork` handler.
    std::mem::forget(std::mem::take(&mut *registry));
}

/// Identifies the process that created an object, by a counter that each `fork` child increments.
#[derive(Clone, Copy, Debug)]
pub struct ForkGeneration(u32);

impl ForkGeneration {
    /// The calling process's generation.
    pub fn current() -> Self {
        static HOOK: Once = Once::new();
        HOOK.call_once(|| {
            // SAFETY: the handlers only take our own lock and close descriptors.
            unsafe { libc::pthread_atfork(Some(before_fork), Some(in_parent), Some(in_child)) };
        });
        Self(GENERATION.load(Relaxed))
    }

    /// Whether this is a `fork` child of the process that made the object.
    #[inline]
    pub fn is_inherited(self) -> bool {
        GENERATION.load(Relaxed) != self.0
    }
}

/// A [`ForkGeneration`] that a child can replace atomically, to adopt an inherited object.
#[derive(Debug)]
pub struct Owner(AtomicU32);

impl Owner {
    /// An owner that is the calling process.
    pub fn current() -> Self {
        Self(ForkGeneration::current().0.into())
    }

    /// Whether the object still belongs to an ancestor process.
    #[inline]
    pub fn is_inherited(&self) -> bool {
        ForkGeneration(self.0.load(Acquire)).is_inherited()
    }

    /// Makes the calling process the owner, and publishes its earlier changes to the object.
    pub fn take_over(&self) {
        self.0.store(ForkGeneration::current().0, Release);
    }
}

/// A descriptor that is closed in a `fork` child. Using it there panics.
#[derive(Debug)]
pub struct CloseOnFork<T: AsFd> {
    descriptor: ManuallyDrop<T>,
    fork_generation: ForkGeneration,
}

impl<T: AsFd> CloseOnFork<T> {
    /// Runs `open` and registers the descriptor, with `fork` excluded in between. `open` must not
    /// block, and its result must be the descriptor's only owner.
    pub fn open(open: impl FnOnce() -> io::Result<T>) -> io::Result<Self> {
        let fork_generation = ForkGeneration::current();
        let mut registry = registry();
        let descriptor = open()?;
        registry.insert(descriptor.as_fd().as_raw_fd());
        Ok(Self { descriptor: ManuallyDrop::new(descriptor), fork_generation })
    }
}

impl<T: AsFd> Deref for CloseOnFork<T> {
    type Target = T;

    fn deref(&self) -> &T {
        assert!(!self.fork_generation.is_inherited(), "a fork child used its parent's descriptor");
        &self.descriptor
    }
}

impl<T: AsFd> Drop for CloseOnFork<T> {
    fn drop(&mut self) {
        if !self.fork_generation.is_inherited() {
            let mut registry = registry();
            registry.remove(&self.descriptor.as_fd().as_raw_fd());
            // SAFETY: it is dropped once, here.
            unsafe { ManuallyDrop::drop(&mut self.descriptor) };
        }
    }
}
