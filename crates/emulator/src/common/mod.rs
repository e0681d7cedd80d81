//! The state that all of a NIC's engines share.

mod address_handles;
mod connections;
mod destination;
mod epoll;
mod incidents;
mod link_failures;
mod watchdog;

pub use address_handles::{AddressHandle, CachedHandle, GRH_BYTES, HandleCache, network_header};
pub use destination::{Destination, PacketPath};
pub use epoll::EpollSource;
pub use incidents::{Incident, repeat_key};
pub use watchdog::Watchdog;

use crate::fabric::Member;
use crate::hooks::Hooks;
use crate::journal::Journal;
use crate::memory::{Keys, PeerMappings};
use crate::outputs::Outputs;
use crate::port::{GidEntry, MAX_CQ};
use crate::transport::roce::{Capture, Host};
use address_handles::AddressHandles;
use bnxt_re_backend::{
    AsyncEvent, CqId, EventQueue, Identity, Mtu, OsContext, QpNum, Refusal, Result,
};
use bnxt_re_os::sync::Mutex;
use bnxt_re_os::{Barrier, MappedBox, QueueRegisters};
use connections::Connections;
use link_failures::LinkFailures;
use nix::sys::epoll::{Epoll, EpollCreateFlags};
use std::collections::VecDeque;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64};
use std::sync::{Arc, OnceLock, PoisonError, RwLock, RwLockReadGuard, RwLockWriteGuard};

const QP_NUMBERS: usize = 1 << 20;

/// Where a QP lives.
#[derive(Clone, Copy, Debug)]
pub struct Location {
    pub engine: usize,
    /// Its index in that engine's table of QPs.
    pub slot: usize,
}

pub struct Common {
    /// By QP number: `slot << 8 | (engine + 1)`, or zero. Untouched pages take no memory.
    qp_locations: MappedBox<[AtomicU32; QP_NUMBERS]>,
    /// By CQ number: a bit for each engine that writes to it, and [`Self::STOPPED`].
    cq_engines: MappedBox<[AtomicU32; MAX_CQ]>,
    pub keys: Arc<RwLock<Keys>>,
    pub peer_mappings: Arc<PeerMappings>,
    pub address_handles: AddressHandles,
    pub events: Arc<EventQueue<AsyncEvent>>,
    incidents: Mutex<VecDeque<Incident>>,
    pub link_failures: LinkFailures,
    pub journal: Journal,
    pub member: Member,
    connections: Connections,
    /// What the progress thread waits on.
    pub epoll: Epoll,
    pub watchdog: Watchdog,
    pub barrier: Barrier,
    pub identity: Identity,
    pub outputs: Outputs,
    pub host: Option<Arc<dyn Host>>,
    /// See [`NicConfig::delays_acks`](crate::NicConfig::delays_acks).
    pub delays_acks: bool,
    pub gids: [GidEntry; 4],
    pub mtu: Mtu,
    pub capture: Option<Capture>,
    pub hooks: OnceLock<Vec<Arc<dyn Hooks>>>,
    /// Whether the hooks are asked for faults, and whether those include faults of packets.
    pub injects: AtomicBool,
    pub injects_into_packets: AtomicBool,
    /// How many QPs have been created, including destroyed ones.
    pub qps_created: AtomicU64,
}

impl Common {
    /// Set in [`Self::cq_engines`] once the CQ has overrun.
    pub const STOPPED: u32 = 1 << 31;

    pub fn new(
        member: Member,
        identity: Identity,
        outputs: Outputs,
        host: Option<Arc<dyn Host>>,
        delays_acks: bool,
    ) -> Result<Self> {
        let barrier = Barrier::new();
        Ok(Self {
            qp_locations: MappedBox::zeroed().in_order_to("make the QP table")?,
            cq_engines: MappedBox::zeroed().in_order_to("make the CQ table")?,
            keys: Arc::new(RwLock::new(Keys::new(host.is_some()))),
            peer_mappings: Arc::new(PeerMappings::new(barrier)),
            address_handles: AddressHandles::default(),
            events: Arc::new(EventQueue::new()?),
            incidents: Mutex::default(),
            link_failures: LinkFailures::default(),
            journal: Journal::new(identity, &outputs)?,
            member: member.with_identity(identity),
            connections: Connections::default(),
            epoll: Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC).in_order_to("make an epoll set")?,
            watchdog: Watchdog::new()?,
            barrier,
            identity,
            capture: outputs.pcap.as_deref().map(Capture::join).transpose()?,
            gids: GidEntry::table(host.as_ref().map(|host| host.address())),
            mtu: host.as_ref().map_or_else(Mtu::default, |host| host.mtu()),
            host,
            delays_acks,
            outputs,
            hooks: OnceLock::new(),
            injects: AtomicBool::new(false),
            injects_into_packets: AtomicBool::new(false),
            qps_created: AtomicU64::new(0),
        })
    }

    #[inline]
    pub fn location(&self, qp: u32) -> Option<Location> {
        Some(self.claimed_location(qp))
            .filter(|location| (qp as usize) < QP_NUMBERS && location.engine != usize::MAX)
    }

    /// The location of the QP with this number's low 20 bits. If there is no such QP, the engine's
    /// index is out of range.
    #[inline]
    pub fn claimed_location(&self, qp: u32) -> Location {
        let word = self.qp_locations[qp as usize % QP_NUMBERS].load(Acquire) as usize;
        Location { engine: (word & 0xff).wrapping_sub(1), slot: word >> 8 }
    }

    pub fn set_location(&self, qp: QpNum, location: Option<Location>) {
        let word = location.map_or(0, |location| location.slot << 8 | (location.engine + 1));
        self.qp_locations[qp.0 as usize].store(word as u32, Release);
    }

    /// The engines that write to a CQ. A number out of range wraps, and gives another CQ's.
    #[inline]
    pub fn cq_engines(&self, cq: CqId) -> &AtomicU32 {
        &self.cq_engines[cq.0 as usize % MAX_CQ]
    }

    /// Whether requests to QPs of this fabric travel as packets too.
    pub fn wants_packets(&self) -> bool {
        self.capture.is_some() || self.injects_into_packets.load(Relaxed)
    }

    pub fn keys(&self) -> RwLockReadGuard<'_, Keys> {
        self.keys.read().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn keys_mut(&self) -> RwLockWriteGuard<'_, Keys> {
        self.keys.write().unwrap_or_else(PoisonError::into_inner)
    }

    #[inline]
    pub fn hooks(&self) -> impl Iterator<Item = &dyn Hooks> {
        self.hooks.get().into_iter().flatten().map(|hooks| &**hooks)
    }

    /// Calls each attached set of hooks.
    #[inline]
    pub fn observe(&self, describe_cause: impl FnMut(&dyn Hooks)) {
        self.hooks().for_each(describe_cause);
    }

    pub fn is_observed(&self) -> bool {
        self.hooks().any(Hooks::observes_traffic)
    }

    /// Has the driver deliver each of a queue's doorbells at once, if the hooks want to see them.
    pub fn observe_doorbells(&self, registers: &QueueRegisters) {
        if self.is_observed() {
            registers.watch();
            registers.request_doorbell_per_cqe();
        }
    }

    #[inline]
    pub fn is_injecting(&self) -> bool {
        self.injects.load(Relaxed)
    }

    /// Asks the hooks for a fault, if fault injection is on.
    #[inline]
    pub fn fault<T>(&self, ask: impl FnMut(&dyn Hooks) -> Option<T>) -> Option<T> {
        self.is_injecting().then(|| self.hooks().find_map(ask))?
    }

    /// The injected fault, if any, that blocks all traffic to and from a peer.
    #[inline]
    pub fn link_fault(&self, mut peer: impl FnMut() -> Option<Identity>) -> Option<Refusal> {
        self.fault(|hooks| hooks.link_fault(peer()))
    }
}

/// The indices of a mask's set bits.
#[inline]
pub fn bits(mut mask: u32) -> impl Iterator<Item = usize> {
    std::iter::from_fn(move || {
        let lowest = (mask != 0).then(|| mask.trailing_zeros() as usize);
        mask &= mask.wrapping_sub(1);
        lowest
    })
}
