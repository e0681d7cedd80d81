//! The primitives that threads race on. Under `--cfg loom`, loom's stand in for them.

#[cfg(loom)]
pub use loom::{
    sync::atomic::{AtomicBool, AtomicPtr, AtomicU32, AtomicU64, fence},
    sync::{Mutex, MutexGuard},
    thread::yield_now,
};
#[cfg(not(loom))]
pub use std::{
    sync::atomic::{AtomicBool, AtomicPtr, AtomicU32, AtomicU64, fence},
    sync::{Mutex, MutexGuard},
    thread::yield_now,
};

/// Locks a mutex. Destructors need the data even after another thread has panicked.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(std::sync::PoisonError::into_inner)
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
    #[cfg(not(all(target_arch = "x86_64", not(loom), not(miri))))]
    {
        #[cfg(loom)]
        use loom::thread_local;
        thread_local!(static ANCHOR: Box<u8> = Box::new(0));
        ANCHOR.with(|anchor| std::ptr::from_ref::<u8>(anchor).addr())
    }
}
