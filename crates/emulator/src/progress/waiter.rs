//! A program's thread that waits for a completion event, and runs the engines meanwhile.
//!
//! The thread first spins in polling mode. Then it sleeps in an epoll set of its own, which has each
//! engine's waker with `EPOLLEXCLUSIVE`, ahead of the progress thread's set. So a peer wakes this
//! thread alone, but only while it really is asleep there. At any other time, as in a signal handler
//! or after `longjmp`, the kernel wakes the progress thread.

use super::sleep_set::SleepSet;
use super::{EngineCell, Engines};
use crate::common::EpollSource;
use crate::cq::notification;
use crate::transport::shm::has_descriptor_headroom;
use arrayvec::ArrayVec;
use bnxt_re_backend::{CqId, EventQueue};
use bnxt_re_os::sync::spin::{last_yield, spin};
use bnxt_re_os::sync::tuning::MAX_SPIN;
use bnxt_re_os::{ForkGeneration, cancellable_epoll_wait};
use nix::errno::Errno;
use nix::sys::epoll::{Epoll, EpollCreateFlags, EpollEvent, EpollFlags};
use nix::sys::signal::SigSet;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

/// A NIC, which a waiter does not keep open.
pub type WeakNic = Weak<dyn AsRef<Engines> + Send + Sync>;

/// The epoll data of the program's descriptors. A waker's is its place in [`Waiter::each_engine`].
const PROGRAM: u64 = u64::MAX;
/// The events taken from one sleep.
const MAX_WAKEUPS: usize = 64;

/// The wakers that have ended a sleep.
#[derive(Default)]
pub struct Wakeups(ArrayVec<u64, MAX_WAKEUPS>);

/// One thread's waits. A wait is [`Self::begin`], and if that finds nothing, any number of
/// [`Self::sleep_call`] and [`Self::resume`], and then [`Self::end`]. A caller that cannot use
/// [`Self::watch`] may sleep in any other way, and is then woken through the progress thread.
pub struct Waiter {
    /// Each NIC, with a bit for each of its engines that this thread serves.
    nics: Vec<(WeakNic, u32)>,
    /// Of the channels that this thread has left to an event loop, how many have an event. Each of
    /// those channels holds a reference.
    backlog: Arc<AtomicU32>,
    /// Made at the first sleep, and again after `nics` has changed.
    set: Arc<SleepSet>,
    /// That set, during a wait.
    epoll: Option<Arc<Epoll>>,
    is_asleep: bool,
    /// When this thread last went to sleep.
    last_sleep: Option<Instant>,
    fork_generation: ForkGeneration,
}

impl Default for Waiter {
    fn default() -> Self {
        let (nics, backlog, set, epoll, is_asleep, last_sleep) = Default::default();
        let fork_generation = ForkGeneration::current();
        Self { nics, backlog, set, epoll, is_asleep, last_sleep, fork_generation }
    }
}

impl Waiter {
    /// Adds some engines to those that this thread serves, and with `alone` drops all the others.
    pub(crate) fn serve(&mut self, nic: WeakNic, engines: u32, alone: bool) {
        self.drop_stale();
        let index = self.nics.iter().position(|(known, _)| known.ptr_eq(&nic));
        let before = index.map_or(0, |index| self.nics[index].1);
        let after = if alone { engines } else { engines | before };
        if after != before || alone && self.nics.len() > 1 {
            self.nics.retain(|(known, _)| !alone && !known.ptr_eq(&nic));
            self.nics.push((nic, after));
            self.set = Arc::default();
        }
    }

    /// Forgets closed NICs, and in a `fork` child all of the parent's.
    fn drop_stale(&mut self) {
        if self.fork_generation.is_inherited() {
            *self = Self::default();
        } else if self.nics.iter().any(|(nic, _)| nic.strong_count() == 0) {
            self.nics.retain(|(nic, _)| nic.strong_count() != 0);
            self.set = Arc::default();
        }
    }

    /// Whether there is any engine for this thread to serve.
    pub fn has_engines(&mut self) -> bool {
        self.drop_stale();
        !self.nics.is_empty()
    }

    fn each_engine(nics: &[(WeakNic, u32)], mut act: impl FnMut(&Engines, &Arc<EngineCell>, u64)) {
        for (place, (nic, bits)) in (0..).zip(nics) {
            let Some(nic) = nic.upgrade() else { continue };
            let engines = (*nic).as_ref();
            for cell in engines.cells_in(*bits) {
                act(engines, cell, place << u8::BITS | u64::from(cell.index));
            }
        }
    }

    /// Makes the descriptors show the events that this thread has raised, and says whether there were
    /// any. A `look` that takes an event itself spares those system calls.
    pub fn publish_events() -> bool {
        notification::notify_now()
    }

    /// Runs the engines once, for a call that must not block. A loop of such calls would otherwise
    /// see no event until polling mode had expired.
    pub fn poll(&mut self) {
        self.drop_stale();
        notification::deferring(|| {
            Self::each_engine(&self.nics, |engines, cell, _| engines.poll_between_waits(cell));
        });
    }

    /// Runs the engines until `look` finds something, within the spin budget. If it finds nothing,
    /// the engines are in interrupt mode. The argument of `look` is as for [`spin`].
    pub fn begin<T>(
        &mut self,
        deadline: Option<Instant>,
        mut look: impl FnMut(bool) -> Option<T>,
    ) -> Option<T> {
        let (nics, mut looks) = (&self.nics, 0_u32);
        let found = spin(deadline, |is_new_period| {
            looks += 1;
            notification::deferring(|| {
                Self::each_engine(nics, |engines, cell, _| {
                    engines.poll_for_waiter(cell, looks > 1)
                });
                look(is_new_period)
            })
        });
        let away = last_yield();
        Self::each_engine(nics, |_, cell, _| {
            cell.has_waiter.store(true, Relaxed);
            cell.oversubscription.note_yield(away);
        });
        if found.is_none() {
            self.is_asleep = true;
            // A tick wakes the progress thread. Stopping the timer is cheaper than that, unless one
            // tick would cover several sleeps.
            let now = Instant::now();
            let last_sleep = self.last_sleep.replace(now);
            let is_rare = last_sleep.is_none_or(|last| now - last > MAX_SPIN);
            Self::each_engine(nics, |engines, cell, _| {
                cell.sleepers.fetch_add(1, SeqCst);
                notification::deferring(|| engines.enter_interrupt_mode(cell));
                if is_rare {
                    engines.common.watchdog.stop_if(|| !engines.is_any_polling());
                }
            });
        }
        found
    }

    /// Follows the arming of a CQ by an event loop whose sleep this library cannot see. The thread
    /// spins here instead, unless the loop has events to handle and so will soon arm again.
    pub fn before_event_loop(&mut self, channel: &EventQueue<CqId>) {
        let backlog = self.backlog.clone();
        Self::each_engine(&self.nics, |_, cell, _| {
            // Polling mode has expired, so nobody is coming for those events.
            if !cell.has_waiter.load(Relaxed) {
                backlog.store(0, Relaxed);
            }
        });
        let has_backlog = || backlog.load(Relaxed) != 0;
        let found = self.begin(None, |_| (has_backlog() || !channel.is_empty()).then_some(()));
        self.end();
        channel.count_in(Some(&backlog));
        // The handler of the last event may await something else, while other CQs stay armed.
        if found.is_some() && !has_backlog() && Arc::strong_count(&backlog) > 2 {
            Self::each_engine(&self.nics, |engines, cell, _| engines.enter_interrupt_mode(cell));
        }
    }

    /// Has the next sleep end when `descriptor` has any of these events.
    pub fn watch(&mut self, descriptor: BorrowedFd<'_>, events: EpollFlags) -> nix::Result<()> {
        let epoll = match &mut self.epoll {
            Some(epoll) => epoll,
            none => none.insert(self.set.get_or_make(|| Self::make_epoll(&self.nics, &self.set))?),
        };
        // A one-shot entry that is left over can end at most one later sleep early.
        let mut event = EpollEvent::new(events | EpollFlags::EPOLLONESHOT, PROGRAM);
        match epoll.modify(descriptor, &mut event) {
            Err(Errno::ENOENT) => epoll.add(descriptor, event),
            outcome => outcome,
        }
    }

    fn make_epoll(nics: &[(WeakNic, u32)], set: &Arc<SleepSet>) -> nix::Result<Epoll> {
        let (epoll, mut outcome) = (Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC)?, Ok(()));
        if !has_descriptor_headroom(&epoll.0) {
            return Err(Errno::EMFILE);
        }
        let flags = EpollFlags::EPOLLIN | EpollFlags::EPOLLET | EpollFlags::EPOLLEXCLUSIVE;
        Self::each_engine(nics, |engines, cell, place| {
            outcome = outcome.and(epoll.add(&*cell.waker, EpollEvent::new(flags, place)));
            engines.note_sleep_set(set);
            // The kernel tries exclusive waiters in the order in which they were added.
            EpollSource::unregister(&*cell.waker, &engines.common);
            _ = EpollSource::Waker { engine: cell.index }.register(&*cell.waker, &engines.common);
        });
        outcome.map(|()| epoll)
    }

    /// The timeout for [`Self::sleep_call`]. It is rounded down, so at zero the caller must sleep for the
    /// rest in some other way.
    pub fn millis(left: Option<Duration>) -> i32 {
        left.map_or(-1, |left| left.as_millis().try_into().unwrap_or(i32::MAX))
    }

    /// The call that sleeps after [`Self::watch`], for some milliseconds unless they are negative. It
    /// is a cancellation point. It owns and borrows nothing, so a signal handler may jump out of it.
    pub fn sleep_call(&self) -> impl FnOnce(i32, Option<&SigSet>) -> nix::Result<Wakeups> + use<> {
        let epoll = self.epoll.as_ref().map_or(-1, |epoll| epoll.0.as_raw_fd());
        move |millis, mask| {
            let mut events = [EpollEvent::empty(); MAX_WAKEUPS];
            let events = cancellable_epoll_wait(epoll, &mut events, millis, mask)?;
            Ok(Wakeups(events.iter().map(EpollEvent::data).collect()))
        }
    }

    /// Serves the engines that ended a sleep, and calls `look`. If it finds nothing, the caller may
    /// sleep again.
    pub fn resume<T>(&mut self, woken_by: &Wakeups, look: impl FnOnce() -> Option<T>) -> Option<T> {
        let nics = &self.nics;
        let each_woken = |act: &mut dyn FnMut(&Engines, &EngineCell)| {
            Self::each_engine(nics, |engines, cell, place| {
                if woken_by.0.contains(&place) {
                    act(engines, cell);
                }
            });
        };
        // After a short sleep, more work is likely before the next wait.
        let is_busy = self.last_sleep.is_some_and(|last| last.elapsed() < MAX_SPIN);
        let mut has_served = false;
        let found = notification::deferring(|| {
            each_woken(&mut |_, cell| {
                cell.waker.take_wakes();
                has_served |= cell.engine.lock().run_for_waiter(is_busy);
            });
            look()
        });
        each_woken(&mut |engines, cell| {
            if found.is_some() && is_busy && cell.sleepers.load(Relaxed) == 1 {
                return cell.engine.lock().begin_polling();
            }
            cell.engine.lock().stop_deferring();
            // Requests that raise no event are one-sided, or parts of a long message.
            if found.is_none() && has_served {
                return engines.hand_over(cell);
            }
            notification::deferring(|| engines.request_wakeups(cell));
        });
        found
    }

    /// Ends a wait, if there is one.
    pub fn end(&mut self) {
        self.epoll = None;
        if std::mem::take(&mut self.is_asleep) && !self.fork_generation.is_inherited() {
            Self::each_engine(&self.nics, |_, cell, _| _ = cell.sleepers.fetch_sub(1, SeqCst));
        }
    }
}

impl Drop for Waiter {
    fn drop(&mut self) {
        self.end();
    }
}
