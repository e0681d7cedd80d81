//! The engine under its lock, as the program's calls and the progress thread share it.

use super::{Engine, Exit};
use crate::OsContext;
use crate::comm::{Message, Result, WaitQueue, WaitStep};
use bnxt_re_os::{AtExit, Barrier, BiasedGuard, BiasedLock};
use nix::sys::eventfd::{EfdFlags, EventFd};
use std::sync::atomic::Ordering::{Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU32};
use std::time::Duration;

/// What a job's handles share with its progress thread.
pub struct SharedEngine {
    engine: BiasedLock<Engine>,
    pub waiters: WaitQueue,
    pub exit: Exit,
    /// Counts of the program's progress passes, and of its calls that ran no pass. They change
    /// under the lock, and the progress thread reads them without it.
    pub(super) passes: AtomicU32,
    pub(super) deferred_calls: AtomicU32,
    /// Whether a timer may have been started since the progress thread last checked.
    pub(super) has_new_timer: AtomicBool,
    /// Whether a thread of the program has gone to sleep since then.
    pub(super) handed_over: AtomicBool,
    pub(super) is_stopping: AtomicBool,
    pub(super) waker: EventFd,
}

/// The result of [`SharedEngine::spin_on_rings`].
pub enum RingPoll {
    Progressed,
    /// This rank's ring holds a new fragment.
    Written(usize),
    Nothing,
}

#[inline]
fn bump(count: &AtomicU32) {
    count.store(count.load(Relaxed).wrapping_add(1), Relaxed);
}

impl SharedEngine {
    pub fn new(engine: Engine, exit: Exit) -> Result<Self> {
        let waker = EventFd::from_flags(EfdFlags::EFD_CLOEXEC | EfdFlags::EFD_NONBLOCK);
        Ok(Self {
            engine: BiasedLock::new(engine, Barrier::new()),
            waiters: WaitQueue::default(),
            exit,
            passes: 0.into(),
            deferred_calls: 0.into(),
            has_new_timer: false.into(),
            handed_over: false.into(),
            is_stopping: false.into(),
            waker: waker.in_order_to("make the progress thread's waker")?,
        })
    }

    #[inline(always)]
    pub fn lock(&self) -> BiasedGuard<'_, Engine> {
        self.engine.lock()
    }

    #[cold]
    fn wake(&self) {
        // The write fails only if the eventfd is full, and then it is already readable.
        let _ = self.waker.write(1);
    }

    /// Runs a progress pass for the program, and says whether there was any work.
    #[inline(always)]
    pub fn drive(&self, engine: &mut Engine) -> bool {
        bump(&self.passes);
        let progressed = self.progress(engine);
        if engine.is_parked | engine.network.needs_progress {
            self.unpark(engine);
        }
        progressed
    }

    #[inline]
    pub(super) fn progress(&self, engine: &mut Engine) -> bool {
        let progressed = engine.progress();
        if progressed {
            self.waiters.notify();
        }
        progressed
    }

    /// Ends a call that ran no progress pass, so that the progress thread finishes its work.
    #[inline]
    pub fn end_call(&self, engine: &mut Engine) {
        bump(&self.deferred_calls);
        if engine.network.needs_progress {
            self.unpark(engine);
        }
    }

    fn unpark(&self, engine: &mut Engine) {
        engine.network.needs_progress = false;
        if std::mem::take(&mut engine.network.has_new_timer) {
            self.has_new_timer.store(true, Relaxed);
        }
        if std::mem::take(&mut engine.is_parked) {
            self.wake();
        }
    }

    /// Makes the progress thread take over at once, because the caller is about to sleep.
    pub fn hand_over(&self) {
        self.handed_over.store(true, Release);
        self.wake();
    }

    /// Runs a progress pass and, if that found no work, spins briefly on the rings for a reply. A
    /// ring is much cheaper to poll than a CQ.
    #[inline(never)]
    pub fn spin_on_rings(&self) -> RingPoll {
        let engine = &mut *self.lock();
        if self.drive(engine) {
            return RingPoll::Progressed;
        }
        engine.network.spin_on_rings().map_or(RingPoll::Nothing, RingPoll::Written)
    }

    /// Takes a rank's next message straight from its ring, if the fast path applies.
    #[inline(always)]
    pub fn take_from_ring(&self, rank: usize) -> Option<Message> {
        self.without_progress(
            #[inline(always)]
            |engine| engine.network.take_from_ring(rank).inspect(|_| self.waiters.notify()),
        )
    }

    /// Runs `act` under the lock, with no progress pass. `act` returns `None` if it cannot finish.
    #[inline(always)]
    pub fn without_progress<R>(&self, act: impl FnOnce(&mut Engine) -> Option<R>) -> Option<R> {
        let engine = &mut *self.lock();
        let result = act(engine)?;
        self.end_call(engine);
        Some(result)
    }

    /// Makes progress until `check` gives a result, or until `timeout` has passed.
    #[inline(always)]
    pub fn wait_for<R>(
        &self,
        timeout: Option<Duration>,
        mut check: impl FnMut(&mut Engine) -> Option<Result<R>>,
    ) -> Option<Result<R>> {
        let mut received = None;
        let step = || {
            let engine = &mut *self.lock();
            let mut progressed = false;
            loop {
                if let Some(result) = check(engine) {
                    self.end_call(engine);
                    return WaitStep::Done(result);
                }
                if progressed {
                    return WaitStep::Progressed;
                }
                if !self.drive(engine) {
                    // Keep polling while a large message arrives. Sleeping would leave the copying
                    // to the device's progress thread, which may have no free core.
                    let now =
                        engine.passes.is_multiple_of(64).then(|| engine.network.rendezvous_bytes());
                    let is_arriving =
                        now.flatten().is_some_and(|now| received.replace(now) != Some(now));
                    return if is_arriving { WaitStep::Progressed } else { WaitStep::Idle };
                }
                progressed = true;
            }
        };
        self.waiters.wait(timeout, step, || self.hand_over())
    }

    /// As [`Self::wait_for`], with no timeout.
    pub fn wait<R>(&self, check: impl FnMut(&mut Engine) -> Option<Result<R>>) -> Result<R> {
        self.wait_for(None, check).unwrap_or_else(|| unreachable!("it has no timeout"))
    }

    /// Makes the progress thread stop.
    pub fn stop(&self) {
        self.is_stopping.store(true, Release);
        self.wake();
    }
}

impl AtExit for SharedEngine {
    fn at_exit(&self) {
        self.exit.deliver(|| self.stop());
    }
}
