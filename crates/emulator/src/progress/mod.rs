//! Who runs each engine, and who sleeps.
//!
//! The data path has two entries, both in the program's own threads: a send doorbell, and a poll
//! that finds its CQ empty. A thread that waits for an event runs the engines too, as a [`Waiter`].
//! The [progress thread](thread) stands in when the program makes no calls.

mod messages;
mod oversubscription;
mod pinning;
mod sleep_set;
mod thread;
mod waiter;

pub use thread::ProgressThread;
pub use waiter::{Waiter, Wakeups};

use crate::common::{Common, bits};
use crate::engine::Engine;
use crate::links::{Role, Waker};
use bnxt_re_backend::{CqId, DoorbellPage, Progress, Result};
use bnxt_re_hw::{Doorbell, DoorbellType};
use bnxt_re_os::pinning::Subscription;
use bnxt_re_os::sync::spin::{is_spinning, note_ready_peers};
use bnxt_re_os::sync::tuning::{LOOKS_PER_CLOCK, STREAK, TICK};
use bnxt_re_os::{BiasedGuard, BiasedLock, DoorbellRegister, ForkGeneration};
use oversubscription::Oversubscription;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU32};
use std::time::Instant;

/// The most engines that a NIC has.
pub const MAX_ENGINES: usize = 8;

/// An engine, and what can be seen of it without its lock.
#[repr(align(128))]
pub struct EngineCell {
    pub engine: BiasedLock<Engine>,
    /// Counts polls, for the watchdog. Racing polls may lose a count, which does no harm.
    pub heartbeat: AtomicU32,
    oversubscription: Oversubscription,
    pub waker: Arc<Waker>,
    index: u8,
    /// Whether a waiter has run the engine since polling mode last expired. If so, arming a CQ leaves
    /// polling mode on, since the program will probably wait in a call that ends it.
    has_waiter: AtomicBool,
    /// The waiters that are asleep, and so need the engine in interrupt mode.
    sleepers: AtomicU32,
    /// Whether the progress thread has been asked to run the engine.
    is_handed_over: AtomicBool,
}

/// One QP's doorbell page, which knows the QP's engine and slot.
pub struct SendPage {
    pub cell: Arc<EngineCell>,
    pub slot: usize,
    pub fork_generation: ForkGeneration,
}

impl DoorbellPage for SendPage {
    fn doorbell(&self, register: &DoorbellRegister) {
        let doorbell = register.read();
        if doorbell.kind() == DoorbellType::SQ && !self.fork_generation.is_inherited() {
            match self.cell.engine.lock_as_bias_owner() {
                Some(engine) => self.cell.ring_locked(engine, self.slot, doorbell),
                None => self.cell.ring_send(self.slot, doorbell),
            }
        }
    }
}

impl EngineCell {
    #[inline(never)]
    pub fn ring_send(&self, slot: usize, doorbell: Doorbell) {
        self.ring_locked(self.engine.lock(), slot, doorbell);
    }

    #[inline(always)]
    fn ring_locked(&self, mut engine: BiasedGuard<'_, Engine>, slot: usize, doorbell: Doorbell) {
        if engine.ring_send(slot, doorbell) {
            self.poll_for_post(&mut engine);
        }
    }

    /// A program with many QPs may post for long without a poll. The progress thread would then
    /// collect its responses, and contend for the engine.
    #[inline(never)]
    fn poll_for_post(&self, engine: &mut Engine) {
        self.note_heartbeat();
        engine.poll();
    }

    #[inline]
    fn note_heartbeat(&self) {
        self.heartbeat.store(self.heartbeat.load(Relaxed).wrapping_add(1), Relaxed);
    }
}

/// A NIC's engines. Cloning it gives another handle to the same ones.
#[derive(Clone)]
pub struct Engines {
    pub cells: Arc<[Arc<EngineCell>]>,
    common: Arc<Common>,
    fork_generation: ForkGeneration,
    sleep_sets: Arc<sleep_set::SleepSets>,
    _pinning: Arc<[Subscription]>,
}

impl Engines {
    /// Makes `count` engines, or else one for each core, up to a limit.
    pub fn new(common: &Arc<Common>, count: Option<usize>) -> Result<Self> {
        // Threads may be pinned one to a core, so this thread's own affinity says too little.
        let cores = nix::unistd::sysconf(nix::unistd::SysconfVar::_NPROCESSORS_ONLN).ok().flatten();
        let cell = |index| {
            let waker = Arc::new(Waker::new()?);
            let engine = Engine::new(index, common.clone(), waker.clone())?;
            let (engine, heartbeat) = (BiasedLock::new(engine, common.barrier), AtomicU32::new(0));
            Ok(Arc::new(EngineCell {
                engine,
                heartbeat,
                oversubscription: Oversubscription::default(),
                waker,
                index: index as u8,
                has_waiter: false.into(),
                sleepers: 0.into(),
                is_handed_over: false.into(),
            }))
        };
        let count = count.unwrap_or(cores.unwrap_or(1) as usize).clamp(1, MAX_ENGINES);
        let cells = (0..count).map(cell).collect::<Result<Arc<_>>>()?;
        Ok(Self {
            _pinning: pinning::subscribe(&cells).into(),
            cells,
            sleep_sets: Arc::default(),
            common: common.clone(),
            fork_generation: ForkGeneration::current(),
        })
    }

    /// Runs `act` on each engine in turn, under its lock.
    pub fn each(&self, mut act: impl FnMut(&mut Engine)) {
        self.cells.iter().for_each(|cell| act(&mut cell.engine.lock()));
    }

    /// The engines that have a bit in `engines`.
    fn cells_in(&self, engines: u32) -> impl Iterator<Item = &Arc<EngineCell>> {
        bits(engines).filter_map(|index| self.cells.get(index))
    }

    pub fn engines_of(&self, cq: CqId) -> impl Iterator<Item = &Arc<EngineCell>> {
        self.cells_in(self.common.cq_engines(cq).load(Acquire))
    }

    fn is_any_polling(&self) -> bool {
        self.cells.iter().any(|cell| cell.waker.is_polling_any())
    }

    /// Makes sure that somebody runs the engines of a CQ that is being armed. The program may be
    /// about to sleep in a call that we cannot see.
    pub fn before_arming(&self, cq: CqId) {
        let is_trusted =
            |cell: &EngineCell| cell.has_waiter.load(Relaxed) && cell.sleepers.load(Relaxed) == 0;
        let others = self.engines_of(cq).filter(|cell| !is_trusted(cell));
        others.for_each(|cell| self.enter_interrupt_mode(cell));
    }

    fn enter_interrupt_mode(&self, cell: &EngineCell) {
        if cell.engine.lock().leave_polling_mode(STREAK) {
            self.request_wakeups(cell);
        }
    }

    /// Asks an engine's peers for wake-ups. If work keeps coming, the progress thread takes it.
    fn request_wakeups(&self, cell: &EngineCell) {
        let mut engine = cell.engine.lock();
        if engine.request_wakeups() && engine.request_wakeups() {
            drop(engine);
            self.hand_over(cell);
        }
    }

    fn hand_over(&self, cell: &EngineCell) {
        cell.is_handed_over.store(true, Release);
        self.common.watchdog.fire();
    }

    /// One poll by a waiter. Polling mode needs the watchdog, so it begins only with a spin.
    fn poll_for_waiter(&self, cell: &EngineCell, is_spin: bool) {
        let Some(mut engine) = cell.engine.try_lock() else { return cell.note_heartbeat() };
        // A program that sleeps when it is idle need not yield in its polls.
        engine.end_idle_time();
        let is_polling = Role::BOTH.into_iter().all(|role| cell.waker.is_polling(role));
        if is_spin && !is_polling && cell.sleepers.load(Relaxed) == 0 {
            engine.begin_polling();
        }
        if is_spin {
            engine.links.send_deferred_wakeups(self.common.barrier);
            note_ready_peers(|| {
                engine.links.inbound.iter().filter(|it| it.1.ring.has_work()).count()
            });
        }
        engine.links.deferred.is_allowed = cell.waker.is_polling_any();
        self.poll_engine(cell, engine);
    }

    /// One poll by a waiter's call that does not block. In interrupt mode, peers send wake-ups.
    fn poll_between_waits(&self, cell: &EngineCell) {
        if cell.waker.is_polling_any()
            && let Some(mut engine) = cell.engine.try_lock()
        {
            engine.end_idle_time();
            engine.stop_deferring();
            self.poll_engine(cell, engine);
        }
    }

    /// Runs the engines that write to a CQ.
    #[inline]
    pub fn poll(&self, cq: CqId) -> Progress {
        let engines = self.common.cq_engines(cq).load(Relaxed);
        if engines & Common::STOPPED != 0 || self.fork_generation.is_inherited() {
            return Progress::Stopped;
        }
        let cell = self
            .cells
            .get(engines.trailing_zeros() as usize)
            .filter(|_| engines & engines.wrapping_sub(1) == 0);
        match cell.and_then(|cell| Some((cell, cell.engine.lock_as_bias_owner()?))) {
            Some((cell, engine)) => self.poll_engine(cell, engine),
            None => self.poll_each(engines),
        }
    }

    #[inline(never)]
    fn poll_each(&self, engines: u32) -> Progress {
        let poll = |cell: &EngineCell| match cell.engine.try_lock() {
            Some(engine) => self.poll_engine(cell, engine) == Progress::Moved,
            None => {
                // The lock's holder may be waiting for this core.
                cell.note_heartbeat();
                oversubscription::yield_core();
                true
            }
        };
        if self.cells_in(engines).fold(false, |moved, cell| moved | poll(cell)) {
            Progress::Moved
        } else {
            Progress::Idle
        }
    }

    #[inline]
    fn poll_engine(&self, cell: &EngineCell, mut engine: BiasedGuard<'_, Engine>) -> Progress {
        cell.note_heartbeat();
        if engine.poll() {
            engine.end_idle_time();
            return Progress::Moved;
        }
        engine.empty_looks += engine.links.inbound_end as u32 + 1;
        if engine.empty_looks >= LOOKS_PER_CLOCK || engine.links.siblings != 0 {
            return self.idle(cell, engine);
        }
        Progress::Idle
    }

    /// After an empty poll: runs the engines of this NIC that this one has links with, unless
    /// another thread is running them. From time to time it also yields the core.
    #[inline(never)]
    fn idle(&self, cell: &EngineCell, mut engine: BiasedGuard<'_, Engine>) -> Progress {
        let (mut is_due, siblings) = (false, engine.links.siblings);
        if engine.empty_looks >= LOOKS_PER_CLOCK {
            let (now, period) = (Instant::now(), cell.oversubscription.yield_period());
            is_due = now - *engine.idle_since.get_or_insert(now) >= period;
            (engine.empty_looks, engine.idle_since) = (0, engine.idle_since.filter(|_| !is_due));
            engine.links.outbound.iter_mut().for_each(|(_, link)| link.wake_if_stalled(now));
            // Beside threads that spin, the progress thread would add milliseconds to each injected
            // delay.
            if self.common.is_injecting() && engine.cx.timers.is_due(now) {
                engine.run_timers(now);
                return Progress::Moved;
            }
            // Otherwise the progress thread would take all the work while this one awaits its core,
            // and polls would never be useful enough for polling mode.
            if is_due && !is_spinning() && cell.oversubscription.tick() > TICK {
                engine.begin_polling();
            }
        }
        drop(engine);
        let mut helped = false;
        for sibling in self.cells_in(siblings) {
            let eager = is_due && !sibling.engine.has_bias_owner();
            if let Some(mut engine) =
                if eager { sibling.engine.try_lock() } else { sibling.engine.try_lock_again() }
            {
                sibling.note_heartbeat();
                helped |= engine.poll();
            }
        }
        if is_due && !helped && !is_spinning() && cell.oversubscription.yield_to_others() {
            cell.note_heartbeat();
            // Poll again, so that "empty" is not milliseconds old: libfabric would take a
            // disconnection that came meanwhile as the failure of a send that had succeeded before
            // it.
            if let Some(mut engine) = cell.engine.try_lock() {
                engine.poll();
            }
            return Progress::Moved;
        }
        Progress::Idle
    }
}
