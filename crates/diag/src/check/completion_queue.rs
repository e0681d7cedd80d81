//! Tracks a CQ's unread CQEs and the completions still to come, to find overruns.

use super::Mistake;
use super::report::Findings;
use super::rings::DoorbellTracker;
use bnxt_re_backend::{CqId, QpNum};
use bnxt_re_emulator::hooks::Object;
use bnxt_re_hw::{Doorbell, DoorbellType, cq_request};
use bnxt_re_os::QueueRegisters;
use std::collections::VecDeque;
use std::sync::Arc;

/// A CQE that the CQ's consumer index has not passed yet.
#[derive(Clone, Copy)]
pub enum UnreadCqe {
    /// Completes a QP's send requests up to this sequence number.
    Send(QpNum, u64),
    /// Any other completion of a QP.
    Other(QpNum),
    /// Gives the program no work completion.
    Ignored,
}

/// The checker's copy of one CQ.
pub struct CompletionQueue {
    id: CqId,
    entries: u32,
    registers: Arc<QueueRegisters>,
    /// Signalled sends and receives that have no CQE yet.
    outstanding: u32,
    unread: VecDeque<UnreadCqe>,
    /// The unread CQEs that will give a work completion.
    unpolled: u32,
    doorbells: DoorbellTracker,
    /// Until the driver acknowledges the cut-off CQE, doorbells refer to the old ring.
    is_resizing: bool,
}

impl CompletionQueue {
    pub fn new(id: CqId, entries: u32, registers: Arc<QueueRegisters>) -> Self {
        let (outstanding, unpolled, unread, is_resizing) = Default::default();
        let doorbells = DoorbellTracker::new(Object::Cq(id));
        Self { id, entries, registers, outstanding, unread, unpolled, doorbells, is_resizing }
    }

    /// Switches to a new ring, and returns the old ring's unread CQEs.
    pub fn resize(&mut self, entries: u32) -> VecDeque<UnreadCqe> {
        (self.entries, self.unpolled, self.is_resizing) = (entries, 0, true);
        self.doorbells.reset();
        std::mem::take(&mut self.unread)
    }

    /// Whether the driver rings the doorbell for each CQE just before the program gets it.
    pub fn rings_per_cqe(&self) -> bool {
        self.registers.rings_per_cqe()
    }

    /// The size that the program asked for. Drivers double that size, which hides most overruns.
    fn capacity(&self) -> u32 {
        let (room, half) = (self.entries - 1, self.entries / 2);
        if cq_request(half) == (room, true) { half } else { room }
    }

    pub fn add_outstanding(&mut self, count: u32, findings: &mut Findings) {
        self.outstanding += count;
        let load = self.outstanding + if self.rings_per_cqe() { self.unpolled } else { 0 };
        let (id, capacity) = (self.id, self.capacity());
        if load > capacity {
            findings.warning(Mistake::CqTooSmall, Object::Cq(id), || {
                format!(
                    "CQ {id} holds {capacity}, and {load} signalled requests and receives are \
                     outstanding on it; it overruns if they all complete before a poll"
                )
            });
        }
    }

    pub fn remove_outstanding(&mut self, count: u32) {
        self.outstanding = self.outstanding.saturating_sub(count);
    }

    pub fn push(&mut self, cqe: UnreadCqe, findings: &mut Findings) {
        let (id, capacity) = (self.id, self.capacity());
        let is_full = self.unread.len() == self.entries as usize - 1;
        let is_completion = !matches!(cqe, UnreadCqe::Ignored);
        if !is_full {
            self.unread.push_back(cqe);
            self.unpolled += u32::from(is_completion);
        }
        if is_completion && (is_full || self.rings_per_cqe() && self.unpolled > capacity) {
            findings.error(Mistake::CqTooSmall, Object::Cq(id), || {
                format!(
                    "CQ {id} holds {capacity}, and more completions than that were waiting in \
                     it; poll it sooner, or make it larger"
                )
            });
        }
    }

    pub fn pop(&mut self) -> Option<UnreadCqe> {
        let cqe = self.unread.pop_front()?;
        self.unpolled -= u32::from(!matches!(cqe, UnreadCqe::Ignored));
        Some(cqe)
    }

    /// Checks a doorbell, and returns the number of CQEs that it consumes.
    pub fn doorbell(&mut self, doorbell: Doorbell, findings: &mut Findings) -> usize {
        if doorbell.kind() == DoorbellType::CQ_CUT_OFF_ACK {
            self.is_resizing = false;
        } else if !self.is_resizing {
            return self.doorbells.advance(doorbell, self.entries, findings) as usize;
        }
        0
    }

    /// Mirrors the driver, which discards the CQEs of a QP that is reset or destroyed.
    pub fn purge(&mut self, qp: QpNum) {
        for cqe in &mut self.unread {
            if matches!(*cqe, UnreadCqe::Send(owner, _) | UnreadCqe::Other(owner) if owner == qp) {
                (*cqe, self.unpolled) = (UnreadCqe::Ignored, self.unpolled - 1);
            }
        }
    }
}
