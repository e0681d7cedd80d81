//! The parts of an engine that a QP may use, besides the links.

use super::injection::HeldCompletions;
use super::{Placements, ReceiveReader};
use crate::common::{Common, HandleCache, PacketPath};
use crate::cq::CqWriter;
use crate::links::Outbox;
use crate::links::congestion::Congestion;
use crate::memory::{KeyCache, Region};
use crate::timers::{RequesterId, Timers};
use crate::transport::roce::Batch;
use bnxt_re_backend::{AsyncEvent, Counters, CqId, OsContext, Result, Traffic};
use bnxt_re_hw::{Cqe, WqeType};
use bnxt_re_os::MappedBox;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

/// Work that must wait until the engine has published its responses and completions.
#[derive(Clone, Copy)]
pub enum Deferred {
    /// The QP in this slot has stopped, and must write its terminal CQEs.
    Terminate(usize),
    /// This CQ has overrun, so its QPs must stop.
    Overrun(CqId),
    /// The outbox holds RoCE packets.
    SendPackets,
}

pub struct Context {
    pub cqs: Placements<CqWriter>,
    pub srqs: Placements<ReceiveReader>,
    pub keys: KeyCache,
    pub handles: HandleCache,
    pub timers: Timers,
    pub congestion: Box<Congestion>,
    pub counters: MappedBox<Counters>,
    pub deferred: Vec<Deferred>,
    /// Receive CQEs, held until their fragments are acknowledged, since a program may exit on
    /// seeing one.
    staged: Vec<(CqId, Cqe, bool)>,
    generations: u32,
    /// Whether hooks observe the traffic or may inject faults, or valgrind is running.
    pub is_hooked: bool,
    pub(super) held: HeldCompletions,
    /// The engine's index in its NIC.
    pub engine: usize,
    pub common: Arc<Common>,
}

impl Context {
    pub fn new(engine: usize, common: Arc<Common>) -> Result<Self> {
        let hooked = common.clone();
        let on_indirect_access = Box::new(move |qp, claim, region: &Region| {
            hooked.observe(|hooks| hooks.indirect_access(qp, claim, region));
        });
        Ok(Self {
            cqs: Placements::default(),
            srqs: Placements::default(),
            keys: KeyCache::new(common.keys.clone(), on_indirect_access),
            handles: HandleCache::default(),
            timers: Timers::new(common.host.clone())?,
            congestion: Box::default(),
            counters: MappedBox::zeroed().in_order_to("map the counters")?,
            deferred: Vec::new(),
            staged: Vec::new(),
            generations: 0,
            is_hooked: bnxt_re_os::valgrind::is_memcheck(),
            engine,
            held: HeldCompletions::default(),
            common,
        })
    }

    /// A new id for the requester in a slot. Its generation is never zero.
    pub(super) fn next_id(&mut self, slot: u32) -> RequesterId {
        self.generations = self.generations.wrapping_add(1).max(1);
        RequesterId::new().with_qp(slot).with_generation(self.generations)
    }

    /// The slot of a QP, if it is in this engine.
    #[inline]
    pub fn slot_of(&self, qp: u32) -> Option<usize> {
        self.common.location(qp).filter(|it| it.engine == self.engine).map(|it| it.slot)
    }

    /// The batch to add a packet to. It is sent with the engine's deferred work.
    pub(super) fn batch<'a>(&mut self, outbox: &'a mut Outbox, path: PacketPath) -> &'a mut Batch {
        if !std::mem::replace(&mut outbox.is_due, true) {
            self.deferred.push(Deferred::SendPackets);
        }
        &mut outbox.batches[usize::from(path.is_remote)]
    }

    /// Writes a CQE now, unless a hook delays it.
    #[inline(always)]
    pub(super) fn complete(&mut self, cq: CqId, cqe: Cqe, solicited: bool) {
        if self.is_hooked {
            return self.complete_hooked(cq, cqe, solicited);
        }
        self.push_cqe(cq, cqe, solicited);
    }

    #[cold]
    fn complete_hooked(&mut self, cq: CqId, cqe: Cqe, solicited: bool) {
        if !self.hold_completion(cq, cqe, solicited) {
            self.write_cqe(cq, cqe, solicited);
        }
    }

    /// Shows a CQE to the hooks, and writes it.
    pub(super) fn write_cqe(&mut self, cq: CqId, cqe: Cqe, solicited: bool) {
        // The hooks are called under the CQ's lock, so that they see a shared CQ's CQEs in order.
        let shown = |writer: &mut CqWriter| {
            self.common.observe(|hooks| hooks.completion(cq, cqe));
            writer.push(cqe, solicited)
        };
        if let Some(Err(_)) = self.cqs.with(cq.0, shown) {
            self.overrun(cq);
        }
    }

    #[inline(always)]
    fn push_cqe(&mut self, cq: CqId, cqe: Cqe, solicited: bool) {
        if let Some(Err(_)) = self.cqs.with(
            cq.0,
            #[inline(always)]
            |writer| writer.push(cqe, solicited),
        ) {
            self.overrun(cq);
        }
    }

    #[cold]
    fn overrun(&mut self, cq: CqId) {
        if self.common.cq_engines(cq).fetch_or(Common::STOPPED, Relaxed) & Common::STOPPED == 0 {
            if let Some(Some(cause)) = self.cqs.with(cq.0, |writer| writer.failure()) {
                self.common.explain_overrun(cq, &cause);
            }
            self.common.events.push(AsyncEvent::CqError(cq));
        }
        if !self
            .deferred
            .iter()
            .any(|work| matches!(work, &Deferred::Overrun(other) if other == cq))
        {
            self.deferred.push(Deferred::Overrun(cq));
        }
    }

    /// Writes a CQE at the next [`Self::commit`].
    #[inline]
    pub(super) fn stage(&mut self, cq: CqId, cqe: Cqe, solicited: bool) {
        self.staged.push((cq, cqe, solicited));
    }

    #[inline]
    pub fn has_staged(&self) -> bool {
        !self.staged.is_empty()
    }

    #[inline]
    pub fn commit(&mut self) {
        for index in 0..self.staged.len() {
            let (cq, cqe, solicited) = self.staged[index];
            self.complete(cq, cqe, solicited);
        }
        self.staged.clear();
    }
}

/// Counts bytes that were moved, and the messages that they completed.
#[inline]
pub fn count_traffic(traffic: &mut Traffic, kind: WqeType, bytes: u32, messages: u32) {
    traffic.bytes += u64::from(bytes);
    *match kind {
        _ if kind.is_send() => &mut traffic.sends,
        _ if kind.is_write() => &mut traffic.writes,
        WqeType::RDMA_READ => &mut traffic.reads,
        _ => &mut traffic.atomics,
    } += u64::from(messages);
}
