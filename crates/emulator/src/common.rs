//! What all of a NIC's engines share.

use crate::Diagnostics;
use crate::diagnostics::check::{Checker, Privileges};
use crate::diagnostics::explain::Journal;
use crate::diagnostics::faults::Injector;
use crate::diagnostics::observer::Observer;
use crate::diagnostics::trace::Recorder;
use crate::fabric::Member;
use crate::handles::AddressHandles;
use crate::keys::Keys;
use crate::link_failures::LinkFailures;
use crate::port::{GidEntry, MAX_CQ};
use crate::revocation::PeerMappings;
use crate::transport::roce::{Capture, Host};
use bnxt_re_backend::{
    AsyncEvent, Cause, CqId, EventQueue, Identity, Mtu, OsContext, QpNum, Refusal, Result,
};
use bnxt_re_os::sync::{Mutex, lock};
use bnxt_re_os::{Barrier, Mirrored};
use nix::sys::epoll::{Epoll, EpollCreateFlags};
use std::collections::VecDeque;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::sync::atomic::{AtomicU32, AtomicU64};
use std::sync::{Arc, PoisonError, RwLock, RwLockReadGuard, RwLockWriteGuard};

const QP_NUMBERS: usize = 1 << 20;
const INCIDENTS_KEPT: usize = 64;

/// A failure or a drop that the device has recorded.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Incident {
    /// The local QP that it happened to.
    pub qp: QpNum,
    /// What happened.
    pub cause: Arc<Cause>,
}

impl std::fmt::Display for Incident {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "QP {}: {}", self.qp, self.cause)
    }
}

/// Where a QP lives.
#[derive(Clone, Copy, Debug)]
pub struct Home {
    pub engine: usize,
    /// Its place in that engine's table.
    pub slot: usize,
}

pub struct Common {
    /// By QP number: zero, or the slot above one more than the engine. Untouched pages are free.
    qp_homes: Mirrored<[AtomicU32; QP_NUMBERS]>,
    /// By CQ number: a bit for each engine that writes to it, and [`Self::STOPPED`].
    cq_engines: Mirrored<[AtomicU32; MAX_CQ]>,
    keys: RwLock<Keys>,
    pub peer_mappings: Arc<PeerMappings>,
    pub address_handles: AddressHandles,
    pub events: Arc<EventQueue<AsyncEvent>>,
    incidents: Mutex<VecDeque<Incident>>,
    pub link_failures: LinkFailures,
    pub journal: Journal,
    pub member: Member,
    /// What the background thread waits on.
    pub epoll: Epoll,
    pub barrier: Barrier,
    pub identity: Identity,
    pub diagnostics: Diagnostics,
    pub host: Option<Arc<dyn Host>>,
    pub gids: [GidEntry; 4],
    pub mtu: Mtu,
    pub capture: Option<Capture>,
    pub observers: Vec<Arc<dyn Observer>>,
    pub checker: Option<Arc<Checker>>,
    pub injector: Injector,
    /// How many QPs have been made.
    pub qps_made: AtomicU64,
}

impl Common {
    /// Why a fault rule lets nothing pass to or from a peer.
    #[inline]
    pub fn obstacle(&self, peer: impl FnOnce() -> Option<Identity>) -> Option<Refusal> {
        let peer = self.injector.is_used().then(peer)?;
        self.injector.lock().obstacle(self.identity, peer)
    }

    pub const STOPPED: u32 = 1 << 31;

    pub fn new(
        member: Member,
        identity: Identity,
        diagnostics: Diagnostics,
        host: Option<Arc<dyn Host>>,
    ) -> Result<Self> {
        let checker =
            diagnostics.check.then(|| Checker::start(identity, diagnostics.reports.as_deref()));
        let mut observers: Vec<_> = checker.iter().map(|checker| checker.clone() as _).collect();
        observers.extend(checker.clone().map(|checker| Arc::new(Privileges::new(checker)) as _));
        let barrier = Barrier::new();
        if let Some(path) = &diagnostics.trace {
            observers
                .push(Arc::new(Recorder::open(path, identity, member.fabric(), barrier)?) as _);
        }
        Ok(Self {
            qp_homes: Mirrored::zeroed().in_order_to("make the QP table")?,
            cq_engines: Mirrored::zeroed().in_order_to("make the CQ table")?,
            keys: RwLock::new(Keys::new(host.is_some())),
            peer_mappings: Arc::new(PeerMappings::new(barrier)),
            address_handles: AddressHandles::default(),
            events: Arc::new(EventQueue::new()?),
            incidents: Mutex::default(),
            link_failures: LinkFailures::default(),
            journal: Journal::new(identity, &diagnostics)?,
            member: member.known_as(identity),
            epoll: Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC).in_order_to("make an epoll set")?,
            barrier,
            identity,
            capture: diagnostics.pcap.as_deref().map(Capture::join).transpose()?,
            gids: GidEntry::table(host.as_ref().map(|host| host.address())),
            mtu: host.as_ref().map_or_else(Mtu::default, |host| host.mtu()),
            host,
            diagnostics,
            observers,
            checker,
            injector: Injector::default(),
            qps_made: AtomicU64::new(0),
        })
    }

    #[inline(always)]
    pub fn home(&self, qp: u32) -> Option<Home> {
        Some(self.claimed_home(qp))
            .filter(|home| (qp as usize) < QP_NUMBERS && home.engine != usize::MAX)
    }

    /// The home of a number's low 20 bits. If there is none, its engine does not exist.
    #[inline(always)]
    pub fn claimed_home(&self, qp: u32) -> Home {
        let word = self.qp_homes[qp as usize % QP_NUMBERS].load(Acquire) as usize;
        Home { engine: (word & 0xff).wrapping_sub(1), slot: word >> 8 }
    }

    pub fn set_home(&self, qp: QpNum, home: Option<Home>) {
        let word = home.map_or(0, |home| home.slot << 8 | (home.engine + 1));
        self.qp_homes[qp.0 as usize].store(word as u32, Release);
    }

    /// The engines that write to a CQ. A number out of range names some other CQ's.
    #[inline(always)]
    pub fn cq_engines(&self, cq: CqId) -> &AtomicU32 {
        &self.cq_engines[cq.0 as usize % MAX_CQ]
    }

    /// Whether requests to QPs of this fabric travel as packets too.
    pub fn wants_packets(&self) -> bool {
        self.capture.is_some() || self.injector.harms_packets()
    }

    pub fn keys(&self) -> RwLockReadGuard<'_, Keys> {
        self.keys.read().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn keys_mut(&self) -> RwLockWriteGuard<'_, Keys> {
        self.keys.write().unwrap_or_else(PoisonError::into_inner)
    }

    #[cold]
    pub fn record(&self, qp: QpNum, cause: Cause) -> Arc<Cause> {
        self.explain_incident(qp, &cause);
        let cause = Arc::new(cause);
        let mut incidents = lock(&self.incidents);
        if incidents.len() == INCIDENTS_KEPT {
            incidents.pop_front();
        }
        incidents.push_back(Incident { qp, cause: cause.clone() });
        cause
    }

    pub fn incidents(&self) -> Vec<Incident> {
        lock(&self.incidents).iter().cloned().collect()
    }
}

/// The indices of a mask's set bits.
#[inline(always)]
pub fn bits(mut mask: u32) -> impl Iterator<Item = usize> {
    std::iter::from_fn(move || {
        let lowest = (mask != 0).then(|| mask.trailing_zeros() as usize);
        mask &= mask.wrapping_sub(1);
        lowest
    })
}
