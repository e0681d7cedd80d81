//! The NIC, and the two ways into its data path: a doorbell and a poll.

use crate::Diagnostics;
use crate::calls::objects::Objects;
use crate::common::{Common, Incident, bits};
use crate::cpu_bound_neighbour::{self, CpuBoundNeighbours};
use crate::diagnostics::observer::Receiver;
use crate::engine::Engine;
use crate::fabric::{Fabric, Member};
use crate::oversubscription::Oversubscription;
use crate::polling_mode::Watch;
use crate::port::GidEntry;
use crate::responder::Source;
use crate::transport::roce::Host;
use bnxt_re_backend::{
    AsyncEvent, Counters, CqId, DoorbellPage, Error, EventQueue, Identity, Mtu, OsContext,
    Progress, Result, SrqId,
};
use bnxt_re_hw::{Doorbell, DoorbellType, Profile};
use bnxt_re_os::pinning::Subscription;
use bnxt_re_os::sync::{Mutex, MutexGuard, lock};
use bnxt_re_os::{BiasedGuard, BiasedLock, DoorbellRegister, ForkGeneration};
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::{Acquire, Relaxed};
use std::sync::{Arc, Weak};
use std::time::Instant;

const MAX_ENGINES: usize = 8;

/// What a NIC is and where it is plugged in.
#[derive(Clone, Debug)]
pub struct NicConfig {
    /// The fabric to join.
    pub fabric: Fabric,
    /// The chip to be.
    pub profile: Profile,
    /// Who it is.
    pub identity: Identity,
    /// What it does to help with debugging.
    pub diagnostics: Diagnostics,
    /// Its address on a network, if it has one.
    pub host: Option<Arc<dyn Host>>,
}

impl NicConfig {
    /// This process's first device, with no aids.
    pub fn plain(fabric: Fabric, profile: Profile) -> Self {
        Self {
            fabric,
            profile,
            identity: Identity::here(0),
            diagnostics: Diagnostics::default(),
            host: None,
        }
    }
}

/// An engine, and what can be seen of it without its lock.
#[repr(align(128))]
pub(super) struct Cell {
    pub engine: BiasedLock<Engine>,
    /// Moves with each poll. Racing polls may lose a count, which does no harm.
    pub heartbeat: AtomicU32,
    pub oversubscription: Oversubscription,
    pub watch: Arc<Watch>,
}

/// One QP's way to its engine, which saves looking the QP up.
pub(super) struct SendPage {
    pub cell: Arc<Cell>,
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

impl Cell {
    #[inline(never)]
    fn ring_send(&self, slot: usize, doorbell: Doorbell) {
        self.engine.lock().ring_send(slot, doorbell);
    }

    #[inline(always)]
    fn beat(&self) {
        self.heartbeat.store(self.heartbeat.load(Relaxed).wrapping_add(1), Relaxed);
    }
}

/// An emulated NIC. [`crate::RunningNic`] starts one.
pub struct Nic {
    pub(super) cells: Box<[Arc<Cell>]>,
    pub(super) common: Arc<Common>,
    pub(super) fork_generation: ForkGeneration,
    pub(super) profile: Profile,
    /// How often leases have run out.
    pub(super) expiries: AtomicU32,
    pub(super) neighbours: CpuBoundNeighbours,
    pub(super) channels: Mutex<Vec<Weak<EventQueue<CqId>>>>,
    name: String,
    objects: Mutex<Objects>,
    _pinning: Vec<Subscription>,
}

impl Nic {
    pub(super) fn new(
        NicConfig { fabric, profile, identity, diagnostics, host }: NicConfig,
    ) -> Result<Self> {
        let common = Arc::new(Common::new(Member::join(fabric)?, identity, diagnostics, host)?);
        // Threads may be pinned one to a core, so this thread's own affinity says too little.
        let cores = nix::unistd::sysconf(nix::unistd::SysconfVar::_NPROCESSORS_ONLN).ok().flatten();
        let engines = (cores.unwrap_or(1) as usize).clamp(1, MAX_ENGINES);
        let cell = |index| {
            let watch = Arc::new(Watch::new()?);
            let engine =
                BiasedLock::new(Engine::new(index, common.clone(), watch.clone())?, common.barrier);
            Ok(Cell {
                engine,
                heartbeat: AtomicU32::new(0),
                oversubscription: Oversubscription::new(),
                watch,
            })
        };
        let cells =
            (0..engines).map(|index| cell(index).map(Arc::new)).collect::<Result<Box<_>>>()?;
        Ok(Self {
            _pinning: crate::pinning::subscribe(&cells),
            cells,
            common,
            fork_generation: ForkGeneration::current(),
            profile,
            expiries: AtomicU32::new(0),
            neighbours: CpuBoundNeighbours::new(Instant::now()),
            channels: Mutex::new(Vec::new()),
            name: identity.name(),
            objects: Mutex::new(Objects::new(engines)),
        })
    }

    /// Fails in a `fork` child, where locks may be held by threads that no longer exist.
    pub fn check_owner(&self) -> Result<()> {
        if self.fork_generation.is_inherited() { Err(Error::Inherited) } else { Ok(()) }
    }

    pub(super) fn objects(&self) -> Result<MutexGuard<'_, Objects>> {
        self.check_owner().map(|()| lock(&self.objects))
    }

    /// The name that verbs gives it.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// The addresses of its port.
    pub fn gids(&self) -> &[GidEntry] {
        &self.common.gids
    }

    /// Its port's MTU.
    pub fn mtu(&self) -> Mtu {
        self.common.mtu
    }

    /// The fabric that it is on.
    pub fn fabric(&self) -> &Fabric {
        self.common.member.fabric()
    }

    /// How many other NICs are open on that fabric.
    pub fn neighbours(&self) -> Result<usize> {
        self.check_owner()?;
        Ok(self.common.member.others().in_order_to("list the fabric")?.len())
    }

    /// Its asynchronous events.
    pub fn events(&self) -> &Arc<EventQueue<AsyncEvent>> {
        &self.common.events
    }

    /// Its totals so far.
    pub fn counters(&self) -> Result<Counters> {
        self.check_owner()?;
        let mut total = Counters::default();
        self.cells.iter().for_each(|cell| {
            let mut engine = cell.engine.lock();
            engine.update_counters();
            total += *engine.cx.counters;
        });
        Ok(total)
    }

    /// Its most recent failures and drops, oldest first.
    pub fn incidents(&self) -> Result<Vec<Incident>> {
        self.check_owner().map(|()| self.common.incidents())
    }

    /// Acts on a doorbell word. As on a card, one that names no queue is ignored.
    pub fn ring(&self, doorbell: Doorbell) {
        if self.fork_generation.is_inherited() {
            return;
        }
        if doorbell.kind() != DoorbellType::SQ {
            return self.ring_other(doorbell);
        }
        if let Some(home) = self.common.home(doorbell.id()) {
            self.cells[home.engine].ring_send(home.slot, doorbell);
        }
    }

    fn ring_other(&self, doorbell: Doorbell) {
        let (cq, srq) = (CqId(doorbell.id()), SrqId(doorbell.id()));
        let common = &*self.common;
        common.observe(|observer| observer.doorbell(doorbell));
        let _ = match doorbell.kind() {
            DoorbellType::RQ => {
                self.with_qp(bnxt_re_backend::QpNum(doorbell.id()), |engine, slot| {
                    let qp = &mut engine.qps[slot];
                    if let Source::Own(reader) = &mut qp.rq.source {
                        reader.ring(doorbell, Receiver::Qp(qp.number), common);
                    }
                    if qp.state == bnxt_re_backend::QpState::Error {
                        // The driver flushes the receive, and a waiter must hear of that.
                        engine.cx.cqs.with(qp.recv_cq.0, |cq| cq.wake());
                    }
                })
            }
            DoorbellType::SRQ => {
                self.with_srq(srq, |reader| reader.ring(doorbell, Receiver::Srq(srq), common))
            }
            // A limit whose event has been raised stays spent.
            DoorbellType::SRQ_ARM => self.with_srq(srq, |reader| {
                if reader.limit != 0 {
                    reader.limit = doorbell.index();
                }
            }),
            DoorbellType::CQ | DoorbellType::CQ_CUT_OFF_ACK => {
                self.with_cq(cq, |writer| writer.doorbell(doorbell))
            }
            DoorbellType::CQ_ARM_ANY | DoorbellType::CQ_ARM_SOLICITED => {
                self.before_arming(cq);
                self.with_cq(cq, |writer| writer.doorbell(doorbell))
            }
            _ => Ok(()),
        };
    }

    /// The engines that have a bit in `engines`.
    pub(super) fn cells_in(&self, engines: u32) -> impl Iterator<Item = &Arc<Cell>> {
        bits(engines).filter_map(|index| self.cells.get(index))
    }

    pub(super) fn engines_of(&self, cq: CqId) -> impl Iterator<Item = &Arc<Cell>> {
        self.cells_in(self.common.cq_engines(cq).load(Acquire))
    }

    /// Runs the engines that write to a CQ.
    #[inline(always)]
    pub(super) fn poll(&self, cq: CqId) -> Progress {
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
    pub(super) fn poll_each(&self, engines: u32) -> Progress {
        let poll = |cell: &Cell| match cell.engine.try_lock() {
            Some(engine) => self.poll_engine(cell, engine) == Progress::Moved,
            None => {
                // Its holder may be waiting for this core.
                cell.beat();
                if !cpu_bound_neighbour::spare_wait() {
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

    #[inline(always)]
    fn poll_engine(&self, cell: &Cell, mut engine: BiasedGuard<'_, Engine>) -> Progress {
        cell.beat();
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

    /// Spends an empty poll on others: the engines that this one talks to in this process,
    /// unless another thread is running them, and now and then the rest of the machine.
    #[inline(never)]
    fn idle(&self, cell: &Cell, mut engine: BiasedGuard<'_, Engine>) -> Progress {
        let (budget_spent, siblings) = (engine.polls_left == 0, engine.links.siblings);
        let mut links = 0;
        if budget_spent {
            links = engine.links.inbound.len() + engine.links.outbound.len();
            engine.polls_left = cell.oversubscription.poll_budget();
            engine.links.outbound.iter_mut().for_each(|(_, link)| link.chase());
            if cell.oversubscription.is_severe() {
                // The background thread would come first to all that could earn a lease.
                engine.credit(true, true);
            }
        }
        drop(engine);
        let mut helped = false;
        for sibling in self.cells_in(siblings) {
            let eager = budget_spent && !sibling.engine.has_bias_owner();
            if let Some(mut engine) =
                if eager { sibling.engine.try_lock() } else { sibling.engine.try_lock_again() }
            {
                sibling.beat();
                helped |= engine.poll();
            }
        }
        if budget_spent
            && !helped
            && cell.oversubscription.give_way(links, &self.neighbours, || cell.beat())
        {
            // "Empty" must not be milliseconds old: libfabric would take a disconnection
            // that came meanwhile as the failure of a send that had succeeded before it.
            if let Some(mut engine) = cell.engine.try_lock() {
                engine.poll();
            }
            return Progress::Moved;
        }
        Progress::Idle
    }
}
