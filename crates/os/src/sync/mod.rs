//! Synchronisation primitives. The atomics and mutexes are `std`'s, or loom's under `--cfg loom`.

pub(crate) mod barrier;
pub(crate) mod biased;
pub(crate) mod ready_flag;
pub mod spin;
pub(crate) mod tagged;
pub mod tuning;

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

/// Locks a mutex and ignores poisoning, since destructors need the data even after a panic.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(std::sync::PoisonError::into_inner)
}

/// A number that no other live thread has. It is never zero.
#[inline]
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
    // An address could be reused by a later thread, and loom would not see the allocator order the
    // two.
    #[cfg(loom)]
    {
        use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
        static NEXT: AtomicUsize = AtomicUsize::new(1);
        loom::thread_local!(static NUMBER: usize = NEXT.fetch_add(1, Relaxed));
        NUMBER.with(|&number| number)
    }
    #[cfg(all(not(loom), any(not(target_arch = "x86_64"), miri)))]
    {
        // It has no destructor, so it stays valid while the thread's other destructors run.
        thread_local!(static ANCHOR: u8 = const { 0 });
        ANCHOR.with(|anchor| std::ptr::from_ref(anchor).addr())
    }
}
