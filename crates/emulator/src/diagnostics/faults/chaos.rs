//! Being as awkward as the specification allows.
//!
//! Requests wait before their buffers are read, which also reorders QPs. Completions are held
//! and come in batches. A READ may see what later, unfenced requests have stored.

use super::injector::dice;
use crate::context::Context;
use crate::engine::Engine;
use crate::keys::Claim;
use crate::links::Sender;
use crate::qp::Qp;
use bnxt_re_backend::{Access, CqId, Identity};
use bnxt_re_hw::{Cqe, WqeType};
use bnxt_re_os::Transfer;
use std::time::{Duration, Instant};

/// The first occasions are the most often awkward, so that short programs meet it and long ones
/// still finish.
const EARLY: u64 = 64;
const LONGEST_WAIT_MICROS: u64 = 400;
const LARGEST_BATCH: usize = 16;
/// How long a READ's answer waits for a request to pass it.
const PASSING: Duration = Duration::from_micros(30);

/// A seeded series of decisions.
#[derive(Default)]
pub struct Whim(u64);

impl Whim {
    /// How long to put the next thing off, if at all. The last argument keeps series apart.
    fn next(&mut self, seed: u64, of: Identity, (series, nth): (u64, u64)) -> Option<Duration> {
        self.0 += 1;
        let mut dice = dice(of, [seed, series, nth, self.0]);
        let odds = if self.0 <= EARLY { 2 } else { 32 };
        (dice.u8(..odds) == 0).then(|| Duration::from_micros(dice.u64(20..=LONGEST_WAIT_MICROS)))
    }
}

impl Qp {
    /// How long a request waits before it is begun.
    pub(super) fn dawdle(&mut self, seed: u64, kind: WqeType, cx: &Context) -> Duration {
        let whim = &mut self.fault_state.get_or_insert_default().whim;
        let wait = whim.next(seed, cx.common.identity, (0, self.nth));
        // One that waits cannot pass the READs before it.
        wait.filter(|_| self.sq.fetches == 0 || kind.fetches()).unwrap_or_default()
    }
}

/// An engine's CQEs that have been put off, in order.
#[derive(Default)]
pub struct HeldCompletions {
    held: Vec<(CqId, Cqe, bool)>,
    whim: Whim,
    /// For the READs that the engine serves.
    read_whim: Whim,
}

impl Context {
    /// The timer that releases them. No QP has this slot.
    pub const RELEASE: Sender = Sender::new().with_qp(u32::MAX);

    /// Says whether it has taken a CQE, to write later.
    #[inline(never)]
    pub fn hold_back(&mut self, cq: CqId, cqe: Cqe, solicited: bool) -> bool {
        if !self.common.injector.is_used() {
            return false;
        }
        if self.late.held.is_empty() {
            let (chaos, identity) = (self.common.injector.lock().chaos, self.common.identity);
            match chaos.and_then(|seed| self.late.whim.next(seed, identity, (1, 0))) {
                Some(wait) => self.timers.start(wait, Self::RELEASE),
                None => return false,
            }
        }
        self.late.held.push((cq, cqe, solicited));
        // An event about a failure must not come before its completions.
        if self.late.held.len() == LARGEST_BATCH || !self.deferred.is_empty() {
            self.release_held();
        }
        true
    }

    pub fn release_held(&mut self) {
        for (cq, cqe, solicited) in std::mem::take(&mut self.late.held) {
            self.write_cqe(cq, cqe, solicited);
        }
    }

    /// After serving a READ: whether to let what follows it pass, for which this waits a moment.
    #[inline(never)]
    pub fn lets_pass(&mut self, has_more: impl Fn() -> bool) -> bool {
        let chaos = self.common.injector.is_used().then(|| self.common.injector.lock().chaos);
        let Some(Some(seed)) = chaos else { return false };
        if self.late.read_whim.next(seed, self.common.identity, (2, 0)).is_none() {
            return false;
        }
        let start = Instant::now();
        while !has_more() && start.elapsed() < PASSING {}
        true
    }
}

impl Engine {
    /// Fetches again for the READs among a lane's last fragments, which are not yet answered.
    #[cold]
    pub fn read_again(&mut self, link: usize, fragments: u32) {
        // The oldest goes first, since READs keep their order among themselves.
        for back in (1..=fragments).rev() {
            let Some((read, Some(payload))) = self.links.inbound[link].ring.peek_back(back) else {
                continue;
            };
            let home =
                self.cx.common.home(read.route.to()).filter(|home| home.engine == self.index);
            let qp = home.and_then(|home| self.qps.get(home.slot));
            let is_read = read.tag.kind() == WqeType::RDMA_READ && !read.tag.refused();
            // The peer can have changed the fragment since, so it is checked again.
            if let Some(qp) = qp.filter(|qp| is_read && qp.rq.access.contains(Access::REMOTE_READ))
            {
                let (needed, length) = (Access::REMOTE_READ, payload.len() as u64);
                let claim =
                    Claim { key: read.key, pd: qp.pd, needed, address: read.address, length };
                _ = self.cx.keys.transfer(claim, Some(qp.number), 0, Transfer::Read(payload));
            }
        }
    }
}
