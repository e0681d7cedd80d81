//! Who runs each engine, and who sleeps.
//!
//! The data path has two entries, both in the program's own threads: a send doorbell, and a poll
//! that finds its CQ empty. The [progress thread](thread) stands in when the program makes no calls.

mod busy_poll;
mod migration;
mod neighbours;
mod oversubscription;
mod pinning;
mod thread;

pub use thread::ProgressThread;

use crate::common::{Common, bits};
use crate::engine::Engine;
use crate::links::Waker;
use bnxt_re_backend::{CqId, DoorbellPage, Progress, Result};
use bnxt_re_hw::{Doorbell, DoorbellType};
use bnxt_re_os::pinning::Subscription;
use bnxt_re_os::{BiasedGuard, BiasedLock, DoorbellRegister, ForkGeneration};
use neighbours::CpuBoundNeighbours;
use oversubscription::Oversubscription;
use std::sync::Arc;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::{Acquire, Relaxed};
use std::time::Instant;

const MAX_ENGINES: usize = 8;

/// An engine, and what can be seen of it without its lock.
#[repr(align(128))]
pub struct EngineCell {
    pub engine: BiasedLock<Engine>,
    /// Counts polls, for the watchdog. Racing polls may lose a count, which does no harm.
    pub heartbeat: AtomicU32,
    oversubscription: Oversubscription,
    pub waker: Arc<Waker>,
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
                Some(mut engine) => engine.ring_send(self.slot, doorbell),
                None => self.cell.ring_send(self.slot, doorbell),
            }
        }
    }
}

impl EngineCell {
    #[inline(never)]
    pub fn ring_send(&self, slot: usize, doorbell: Doorbell) {
        self.engine.lock().ring_send(slot, doorbell);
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
    /// How often polling mode has expired.
    expiries: Arc<AtomicU32>,
    neighbours: Arc<CpuBoundNeighbours>,
    _pinning: Arc<[Subscription]>,
}

impl Engines {
    /// One engine for each core, up to a limit.
    pub fn new(common: &Arc<Common>) -> Result<Self> {
        // Threads may be pinned one to a core, so this thread's own affinity says too little.
        let cores = nix::unistd::sysconf(nix::unistd::SysconfVar::_NPROCESSORS_ONLN).ok().flatten();
        let cell = |index| {
            let waker = Arc::new(Waker::new()?);
            let engine = Engine::new(index, common.clone(), waker.clone())?;
            let (engine, heartbeat) = (BiasedLock::new(engine, common.barrier), AtomicU32::new(0));
            Ok(Arc::new(EngineCell {
                engine,
                heartbeat,
                oversubscription: Oversubscription::new(),
                waker,
            }))
        };
        let count = (cores.unwrap_or(1) as usize).clamp(1, MAX_ENGINES);
        let cells = (0..count).map(cell).collect::<Result<Arc<_>>>()?;
        Ok(Self {
            _pinning: pinning::subscribe(&cells).into(),
            cells,
            common: common.clone(),
            fork_generation: ForkGeneration::current(),
            expiries: Arc::default(),
            neighbours: Arc::new(CpuBoundNeighbours::new(Instant::now())),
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
                if !neighbours::skip_lock_yield() {
                    cell.oversubscription.yield_core(&self.neighbours);
                }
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
            engine.polls_left = cell.oversubscription.poll_budget();
            return Progress::Moved;
        }
        engine.polls_left -= 1;
        if engine.polls_left == 0 || engine.links.siblings != 0 {
            return self.idle(cell, engine);
        }
        Progress::Idle
    }

    /// After an empty poll: runs the engines of this NIC that this one has links with, unless
    /// another thread is running them. Once the poll budget is spent, it also yields the core.
    #[inline(never)]
    fn idle(&self, cell: &EngineCell, mut engine: BiasedGuard<'_, Engine>) -> Progress {
        let (budget_spent, siblings) = (engine.polls_left == 0, engine.links.siblings);
        let mut links = 0;
        if budget_spent {
            links = engine.links.inbound.len() + engine.links.outbound.len();
            engine.polls_left = cell.oversubscription.poll_budget();
            engine.links.outbound.iter_mut().for_each(|(_, link)| link.wake_if_stalled());
            if cell.oversubscription.is_severe() {
                // When oversubscribed, the progress thread takes all the work, so the program would
                // never enter polling mode.
                engine.count_useful_poll(true, true);
            }
        }
        drop(engine);
        let mut helped = false;
        for sibling in self.cells_in(siblings) {
            let eager = budget_spent && !sibling.engine.has_bias_owner();
            if let Some(mut engine) =
                if eager { sibling.engine.try_lock() } else { sibling.engine.try_lock_again() }
            {
                sibling.note_heartbeat();
                helped |= engine.poll();
            }
        }
        if budget_spent
            && !helped
            && cell
                .oversubscription
                .yield_to_others(links, &self.neighbours, || cell.note_heartbeat())
        {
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
