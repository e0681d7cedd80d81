//! Which signals the program handles, and holding those back while a waiter is awake.
#![allow(unsafe_code)]

use super::signals::{FAULTS, installed};
use nix::libc::{self, SIG_DFL, SIG_IGN, c_int, sigset_t};
use nix::sys::signal::{SigSet, SigmaskHow};
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

/// Sets of signals are bit masks here, as in the kernel. These are caches, with the stale bits.
static STALE: AtomicU64 = AtomicU64::new(u64::MAX);
static HANDLED: AtomicU64 = AtomicU64::new(0);
static NOT_RESTARTING: AtomicU64 = AtomicU64::new(0);

const FAULT_BITS: u64 = 1 << (FAULTS[0] - 1) | 1 << (FAULTS[1] - 1);

fn bits_of(set: &sigset_t) -> u64 {
    // SAFETY: a `sigset_t` is an array of words, and the kernel uses the first.
    unsafe { std::ptr::from_ref(set).cast::<u64>().read() }
}

fn set_of(bits: u64) -> SigSet {
    let mut set = *SigSet::empty().as_ref();
    // SAFETY: as above, and the set stays initialised.
    unsafe {
        (&raw mut set).cast::<u64>().write(bits);
        SigSet::from_sigset_t_unchecked(set)
    }
}

/// Runs `change`, which may set the action of `signal`.
pub fn changing_action<R>(signal: c_int, change: impl FnOnce() -> R) -> R {
    let outcome = change();
    STALE.fetch_or(1_u64.wrapping_shl((signal as u32).wrapping_sub(1)), Release);
    outcome
}

fn refresh() {
    if STALE.load(Relaxed) == 0 {
        return;
    }
    let stale = STALE.swap(0, Acquire) & !FAULT_BITS;
    for index in (0..64).filter(|index| stale >> index & 1 != 0) {
        let action = installed(index + 1);
        let is_handled = ![SIG_DFL, SIG_IGN].contains(&action.sa_sigaction);
        let interrupts = is_handled && action.sa_flags & libc::SA_RESTART == 0;
        for (cache, is_set) in [(&HANDLED, is_handled), (&NOT_RESTARTING, interrupts)] {
            match is_set {
                true => cache.fetch_or(1 << index, Relaxed),
                false => cache.fetch_and(!(1 << index), Relaxed),
            };
        }
    }
}

/// Blocks the handled signals until it is dropped. A handler that ran while a waiter was awake would go
/// unnoticed, and the call would sleep on instead of failing with EINTR. Ignored signals stay unblocked,
/// since Linux would otherwise queue them, and they would end the sleep.
pub struct BlockedSignals {
    own: SigSet,
    is_changed: bool,
    /// The mask for the sleep: the call's, or else the thread's own.
    pub mask: SigSet,
}

impl BlockedSignals {
    pub fn new(mask_of_call: Option<&sigset_t>) -> nix::Result<Self> {
        refresh();
        let given = mask_of_call.map(|mask| bits_of(mask) & !FAULT_BITS);
        let blocked = HANDLED.load(Relaxed) | given.unwrap_or(0);
        let own = set_of(blocked).thread_swap_mask(SigmaskHow::SIG_BLOCK)?;
        let is_changed = blocked & !bits_of(own.as_ref()) != 0;
        Ok(Self { own, is_changed, mask: given.map_or(own, set_of) })
    }

    /// The signals that the thread had blocked itself.
    pub fn own(&self) -> u64 {
        bits_of(self.own.as_ref())
    }

    fn unblocked(&self, cache: &AtomicU64) -> u64 {
        refresh();
        cache.load(Relaxed) & !bits_of(self.mask.as_ref())
    }

    /// Whether a handler can run during the sleep.
    pub fn admits_handler(&self) -> bool {
        self.unblocked(&HANDLED) != 0
    }

    /// Whether one without `SA_RESTART` can.
    pub fn admits_interruption(&self) -> bool {
        self.unblocked(&NOT_RESTARTING) != 0
    }

    /// Whether the signal of such a handler is pending.
    pub fn is_interruption_pending(&self) -> bool {
        let mut pending = *SigSet::empty().as_ref();
        // SAFETY: the pointer is to a whole structure.
        unsafe { libc::sigpending(&raw mut pending) };
        self.unblocked(&NOT_RESTARTING) & bits_of(&pending) != 0
    }

    /// Follows EINTR, which may be due to a handler that was set by a raw system call.
    pub fn forget_handlers(&self) {
        STALE.store(u64::MAX, Release);
    }
}

impl Drop for BlockedSignals {
    fn drop(&mut self) {
        if self.is_changed {
            _ = self.own.thread_set_mask();
        }
    }
}
