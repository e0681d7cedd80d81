//! What a QP may touch besides itself and its lanes.

use crate::common::Common;
use crate::cq::CqWriter;
use crate::diagnostics::faults::HeldCompletions;
use crate::handles::HandleCache;
use crate::key_cache::KeyCache;
use crate::placed::Placements;
use crate::receives::ReceiveReader;
use crate::timers::Timers;
use crate::wire::Congestion;
use bnxt_re_backend::{AsyncEvent, Counters, CqId, OsContext, Result, Traffic};
use bnxt_re_hw::{Cqe, WqeType};
use bnxt_re_os::Mirrored;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

/// Work that must wait until the engine has published its answers and completions.
#[derive(Clone, Copy)]
pub enum Deferred {
    /// The QP in this slot has stopped, and owes its terminal CQEs.
    Terminate(usize),
    /// This CQ has overrun, so its QPs must stop.
    Overrun(CqId),
    /// There are packets to send.
    Flush,
}

pub struct Context {
    pub cqs: Placements<CqWriter>,
    pub srqs: Placements<ReceiveReader>,
    pub keys: KeyCache,
    pub handles: HandleCache,
    pub timers: Timers,
    pub congestion: Box<Congestion>,
    pub counters: Mirrored<Counters>,
    pub deferred: Vec<Deferred>,
    /// Receive CQEs, held until their fragments are acknowledged: a program may exit on one.
    staged: Vec<(CqId, Cqe, bool)>,
    attempts: u32,
    /// Whether any debugging aid is on, so that no short way may be taken.
    pub is_watched: bool,
    pub late: HeldCompletions,
    pub common: Arc<Common>,
}

impl Context {
    pub fn new(common: Arc<Common>) -> Result<Self> {
        Ok(Self {
            cqs: Placements::default(),
            srqs: Placements::default(),
            keys: KeyCache::new(common.clone()),
            handles: HandleCache::default(),
            timers: Timers::new(common.host.clone())?,
            congestion: Box::default(),
            counters: Mirrored::zeroed().in_order_to("map the counters")?,
            deferred: Vec::new(),
            staged: Vec::new(),
            attempts: 0,
            is_watched: common.diagnostics.watch(),
            late: HeldCompletions::default(),
            common,
        })
    }

    /// A number for a run of fragments, by which answers to older runs are known. Never zero.
    pub fn next_attempt(&mut self) -> u32 {
        self.attempts = self.attempts.wrapping_add(1).max(1);
        self.attempts
    }

    /// Writes a CQE now, unless chaos puts it off.
    #[inline(always)]
    pub fn complete(&mut self, cq: CqId, cqe: Cqe, solicited: bool) {
        if self.is_watched {
            return self.complete_watched(cq, cqe, solicited);
        }
        self.push_cqe(cq, cqe, solicited);
    }

    #[cold]
    fn complete_watched(&mut self, cq: CqId, cqe: Cqe, solicited: bool) {
        if !self.hold_back(cq, cqe, solicited) {
            self.write_cqe(cq, cqe, solicited);
        }
    }

    /// Each of a watched engine's CQEs reaches its ring through here.
    pub fn write_cqe(&mut self, cq: CqId, cqe: Cqe, solicited: bool) {
        // The CQ may be shared with another engine, and they must be shown in its order.
        let shown = |writer: &mut CqWriter| {
            self.common.observe(|observer| observer.completion(cq, cqe));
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
    #[inline(always)]
    pub fn stage(&mut self, cq: CqId, cqe: Cqe, solicited: bool) {
        self.staged.push((cq, cqe, solicited));
    }

    #[inline(always)]
    pub fn has_staged(&self) -> bool {
        !self.staged.is_empty()
    }

    #[inline(always)]
    pub fn commit(&mut self) {
        for index in 0..self.staged.len() {
            let (cq, cqe, solicited) = self.staged[index];
            self.complete(cq, cqe, solicited);
        }
        self.staged.clear();
    }
}

/// Counts bytes that were moved, and the messages that they made whole.
#[inline(always)]
pub fn count(traffic: &mut Traffic, kind: WqeType, bytes: u32, messages: u32) {
    traffic.bytes += u64::from(bytes);
    *match kind {
        _ if kind.is_send() => &mut traffic.sends,
        _ if kind.is_write() => &mut traffic.writes,
        WqeType::RDMA_READ => &mut traffic.reads,
        _ => &mut traffic.atomics,
    } += u64::from(messages);
}
