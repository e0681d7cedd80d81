//! Who turns the engine: the program's calls, or a thread that stands in when there are none.

use super::engine::Engine;
use super::exit::{Exit, Stage};
use super::waiting::{Attempt, SPIN, Signal};
use super::{Message, Result};
use crate::CompletionQueue;
use bnxt_re_backend::OsContext;
use bnxt_re_os::{Barrier, BiasedGuard, BiasedLock};
use nix::poll::{PollFd, PollFlags, ppoll};
use nix::sys::eventfd::{EfdFlags, EventFd};
use std::os::fd::AsFd;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU32};
use std::time::{Duration, Instant};

/// How often the thread checks that the program still makes calls.
const TICK: Duration = Duration::from_millis(1);

/// What a job's handles and its thread share.
pub struct Core {
    engine: BiasedLock<Engine>,
    pub signal: Signal,
    pub exit: Exit,
    /// Counts of the program's turns, and of its calls that left something for a turn to do.
    /// They move under the lock, and the thread reads them without it.
    turns: AtomicU32,
    deferrals: AtomicU32,
    /// Whether a timer may have been started since the thread last looked.
    has_new_timer: AtomicBool,
    /// Whether the program has gone to sleep since then.
    handed_over: AtomicBool,
    is_stopping: AtomicBool,
    waker: EventFd,
}

/// What has come of [`Core::watch_rings`].
pub enum Watched {
    Moved,
    /// This rank's ring holds something new.
    Written(usize),
    Nothing,
}

#[inline(always)]
fn bump(count: &AtomicU32) {
    count.store(count.load(Relaxed).wrapping_add(1), Relaxed);
}

impl Core {
    pub fn new(engine: Engine, exit: Exit) -> Result<Self> {
        let waker = EventFd::from_flags(EfdFlags::EFD_CLOEXEC | EfdFlags::EFD_NONBLOCK);
        Ok(Self {
            engine: BiasedLock::new(engine, Barrier::new()),
            signal: Signal::default(),
            exit,
            turns: 0.into(),
            deferrals: 0.into(),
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
        // It fails only if it is full, and then it is readable already.
        let _ = self.waker.write(1);
    }

    /// Turns the engine for the program, and says whether anything moved.
    #[inline(always)]
    pub fn drive(&self, engine: &mut Engine) -> bool {
        bump(&self.turns);
        let moved = self.turn(engine);
        if engine.is_parked | engine.network.is_restless {
            self.rouse(engine);
        }
        moved
    }

    #[inline(always)]
    fn turn(&self, engine: &mut Engine) -> bool {
        let moved = engine.turn();
        if moved {
            self.signal.notify();
        }
        moved
    }

    /// Takes completions for a program that only sends.
    #[inline(always)]
    pub fn reap(&self, engine: &mut Engine) {
        if engine.reap() {
            self.signal.notify();
        }
    }

    /// Ends a call that made no turn, so that the thread sees to whatever it has left.
    #[inline(always)]
    pub fn leave(&self, engine: &mut Engine) {
        bump(&self.deferrals);
        if engine.network.is_restless {
            self.rouse(engine);
        }
    }

    fn rouse(&self, engine: &mut Engine) {
        engine.network.is_restless = false;
        if std::mem::take(&mut engine.network.has_new_timer) {
            self.has_new_timer.store(true, Relaxed);
        }
        if std::mem::take(&mut engine.is_parked) {
            self.wake();
        }
    }

    /// Has the thread take over at once, since the program is about to sleep.
    pub fn hand_over(&self) {
        self.handed_over.store(true, Release);
        self.wake();
    }

    /// Turns the engine, and then gives a reply some time to come through a ring, which is far
    /// quicker to look at than the rest.
    #[inline(never)]
    pub fn watch_rings(&self) -> Watched {
        let engine = &mut *self.lock();
        if self.drive(engine) {
            return Watched::Moved;
        }
        engine.network.watch_rings().map_or(Watched::Nothing, Watched::Written)
    }

    /// Takes a rank's next message from its ring, if that needs no turn.
    #[inline(always)]
    pub fn take_written(&self, rank: usize) -> Option<Message> {
        self.at_once(
            #[inline(always)]
            |engine| engine.network.take_written(rank).inspect(|_| self.signal.notify()),
        )
    }

    /// Does something that needs no progress, unless `act` declines.
    #[inline(always)]
    pub fn at_once<R>(&self, act: impl FnOnce(&mut Engine) -> Option<R>) -> Option<R> {
        let engine = &mut *self.lock();
        let result = act(engine)?;
        self.leave(engine);
        Some(result)
    }

    /// Makes progress until `check` gives a result, or until `timeout` has passed.
    #[inline(always)]
    pub fn wait_for<R>(
        &self,
        timeout: Option<Duration>,
        mut check: impl FnMut(&mut Engine) -> Option<Result<R>>,
    ) -> Option<Result<R>> {
        let mut landed = None;
        let attempt = || {
            let engine = &mut *self.lock();
            let mut moved = false;
            loop {
                if let Some(result) = check(engine) {
                    self.leave(engine);
                    return Attempt::Done(result);
                }
                if moved {
                    return Attempt::Moved;
                }
                if !self.drive(engine) {
                    // To sleep would leave the copying to the device's thread, on no free core.
                    let now =
                        engine.turns.is_multiple_of(64).then(|| engine.network.landed_bytes());
                    let is_landing =
                        now.flatten().is_some_and(|now| landed.replace(now) != Some(now));
                    return if is_landing { Attempt::Moved } else { Attempt::Idle };
                }
                moved = true;
            }
        };
        self.signal.wait(timeout, attempt, || self.hand_over())
    }

    /// As [`Self::wait_for`], for as long as it takes.
    #[inline(always)]
    pub fn wait<R>(&self, check: impl FnMut(&mut Engine) -> Option<Result<R>>) -> Result<R> {
        self.wait_for(None, check).unwrap_or_else(|| unreachable!("it has no timeout"))
    }

    /// Has [`Self::stand_in`] return.
    pub fn stop(&self) {
        self.is_stopping.store(true, Release);
        self.wake();
    }

    /// The progress thread.
    pub fn stand_in(&self) {
        let cqs = self.lock().network.rails.iter().map(|rail| rail.cq.clone()).collect();
        let mut thread = StandIn { core: self, cqs, seen: [0; 2], due: None, was_used: false };
        while !self.is_stopping.load(Acquire) {
            thread.step();
        }
        if self.exit.is_requested() {
            thread.serve_during_exit();
        }
        self.exit.reach(Stage::Ended);
    }
}

struct StandIn<'a> {
    core: &'a Core,
    cqs: Vec<CompletionQueue>,
    /// The program's turns and deferrals, at the last look.
    seen: [u32; 2],
    /// When the engine is next to be tended.
    due: Option<Instant>,
    /// Whether the program has made a call since it last was.
    was_used: bool,
}

impl StandIn<'_> {
    fn counts(&self) -> [u32; 2] {
        [&self.core.turns, &self.core.deferrals].map(|count| count.load(Relaxed))
    }

    fn step(&mut self) {
        let core = self.core;
        let handed_over = core.handed_over.swap(false, Acquire);
        let (now, before) = (self.counts(), self.seen);
        self.seen = now;
        self.was_used |= now[0] != before[0];
        if handed_over || now == before {
            return self.take_over();
        }
        if now[0] == before[0] {
            // The program only sends, or only takes what has come.
            core.turn(&mut core.lock());
        }
        let is_due = self.due.map_or(self.was_used, |due| Instant::now() >= due);
        if is_due | core.has_new_timer.swap(false, Relaxed) {
            self.tend(&mut core.lock());
        }
        self.sleep(Some(TICK), &[]);
    }

    fn tend(&mut self, engine: &mut Engine) {
        let is_awaited = std::mem::take(&mut self.was_used) || self.core.signal.has_sleepers();
        let (core, now) = (self.core, Instant::now());
        let absentees = engine.network.absentees(now);
        if !absentees.is_empty() {
            // What they sent before they went counts.
            _ = (0..1024).all(|_| core.turn(engine));
            absentees.into_iter().for_each(|(rank, cause)| _ = engine.network.fail(rank, cause));
        }
        self.due = engine.network.tend(now, is_awaited || engine.windows.is_waiting());
        if !engine.network.newly_failed.is_empty() {
            core.turn(engine);
        }
    }

    /// Serves until the program calls again, or else until it is idle, and then sleeps.
    fn take_over(&mut self) {
        let core = self.core;
        let mut last_work = None;
        loop {
            if self.counts() != self.seen || core.is_stopping.load(Relaxed) {
                return;
            }
            let engine = &mut *core.lock();
            let (moved, now) = (core.turn(engine), Instant::now());
            if self.due.is_some_and(|due| now >= due) {
                self.tend(engine);
            }
            // A sleeper that has been woken will do the rest itself.
            if moved && engine.windows.take_served() && !core.signal.has_sleepers() {
                last_work = Some(now);
            }
            if !moved && last_work.is_none_or(|last| now - last >= SPIN) {
                break;
            }
        }
        let mut engine = core.lock();
        engine.network.close_rings();
        self.tend(&mut engine);
        if let Err(error) = self.cqs.iter().try_for_each(CompletionQueue::arm) {
            engine.network.break_down(error);
        }
        if core.turn(&mut engine) {
            return;
        }
        (engine.is_parked, engine.network.is_restless) = (true, false);
        let cqs = if engine.network.is_broken() { &[] } else { &self.cqs[..] };
        let next_look = engine.network.may_miss_rings().then_some(TICK);
        drop(engine);
        let until_due = self.due.map(|due| due - Instant::now());
        self.sleep(until_due.into_iter().chain(next_look).min(), cqs);
        core.lock().is_parked = false;
    }

    /// Lets the exit go on once each peer's NIC has all that it was sent, or that peer has failed.
    /// It serves until the process ends, since a rank in another thread may have yet to deliver.
    fn serve_during_exit(&mut self) -> ! {
        let core = self.core;
        let mut ranks = core.lock().network.stop_sends();
        core.exit.reach(Stage::Delivering);
        loop {
            let mut engine = core.lock();
            let moved = core.turn(&mut engine);
            self.tend(&mut engine);
            ranks.retain(|&rank| engine.network.flush(rank).is_none());
            drop(engine);
            if ranks.is_empty() {
                core.exit.reach(Stage::Ended);
            }
            if !moved {
                self.sleep(Some(TICK), &[]);
            }
        }
    }

    fn sleep(&self, timeout: Option<Duration>, cqs: &[CompletionQueue]) {
        let descriptors = cqs.iter().flat_map(CompletionQueue::descriptor);
        let descriptors = std::iter::once(self.core.waker.as_fd()).chain(descriptors);
        let mut watched: Vec<_> =
            descriptors.map(|fd| PollFd::new(fd, PollFlags::POLLIN)).collect();
        // A signal only makes for an early look.
        let _ = ppoll(&mut watched, timeout.map(Into::into), None);
        if watched[0].any() == Some(true) {
            let _ = self.core.waker.read();
        }
    }
}
