//! The primitives that threads race on. Under `--cfg loom`, loom's stand in for them.

#[cfg(loom)]
pub use loom::{
    sync::atomic::{AtomicBool, AtomicPtr, AtomicU32, AtomicU64, fence},
    sync::{Condvar, Mutex, MutexGuard},
    thread::yield_now,
};
#[cfg(not(loom))]
pub use std::{
    sync::atomic::{AtomicBool, AtomicPtr, AtomicU32, AtomicU64, fence},
    sync::{Condvar, Mutex, MutexGuard},
    thread::yield_now,
};

/// Locks a mutex. Destructors need the data even after another thread has panicked.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(std::sync::PoisonError::into_inner)
}

/// The free half of a lopsided barrier.
#[cfg(not(loom))]
#[inline(always)]
pub fn free_fence() {
    std::sync::atomic::compiler_fence(std::sync::atomic::Ordering::SeqCst);
}

/// The free half of a lopsided barrier. loom has no `membarrier`, so this is a whole fence,
/// unless the model has said that no heavy half will pair with it.
#[cfg(loom)]
pub fn free_fence() {
    if HEAVY_HALF_COMES.get() {
        fence(std::sync::atomic::Ordering::SeqCst);
    }
}

#[cfg(loom)]
std::thread_local! {
    /// Whether the model has a heavy barrier. All of a model's threads share one real thread.
    pub static HEAVY_HALF_COMES: std::cell::Cell<bool> = const { std::cell::Cell::new(true) };
}

/// A number that no other live thread has. It is never zero.
#[inline(always)]
pub fn thread_identity() -> usize {
    #[cfg(all(target_arch = "x86_64", not(loom), not(miri)))]
    {
        let block: usize;
        // SAFETY: the x86-64 TLS ABI keeps the thread block's own address at `fs:0`. A
        // `thread_local!` would cost a call when this crate is in a shared library.
        unsafe {
            std::arch::asm!("mov {}, fs:0", out(reg) block,
                options(nostack, nomem, pure, preserves_flags));
        }
        block
    }
    // An address could be used again, and loom does not see the allocator order the two threads.
    #[cfg(loom)]
    {
        use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
        static NEXT: AtomicUsize = AtomicUsize::new(1);
        loom::thread_local!(static NUMBER: usize = NEXT.fetch_add(1, Relaxed));
        NUMBER.with(|&number| number)
    }
    #[cfg(all(not(loom), any(not(target_arch = "x86_64"), miri)))]
    {
        // With no destructor, it is still there for the thread's other destructors.
        thread_local!(static ANCHOR: u8 = const { 0 });
        ANCHOR.with(|anchor| std::ptr::from_ref(anchor).addr())
    }
}
