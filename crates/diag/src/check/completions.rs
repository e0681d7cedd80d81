//! What each CQ holds, and what it is owed.

use crate::check::findings::{Findings, Mistake};
use crate::check::rings::Laps;
use bnxt_re_backend::{CqId, QpNum};
use bnxt_re_emulator::hooks::Object;
use bnxt_re_hw::{Doorbell, DoorbellType, cq_request};
use bnxt_re_os::QueueRegisters;
use std::collections::VecDeque;
use std::sync::Arc;

/// A CQE that no doorbell has passed yet.
#[derive(Clone, Copy)]
pub enum Unread {
    /// It completes a QP's requests up to the one with this serial number.
    Send(QpNum, u64),
    /// Any other completion of that QP.
    Other(QpNum),
    /// The program will get no completion from it.
    Blank,
}

pub struct Completions {
    id: CqId,
    entries: u32,
    registers: Arc<QueueRegisters>,
    /// Signalled requests and receives that have no CQE yet.
    owed: u32,
    unread: VecDeque<Unread>,
    /// Those of them that are not blank.
    waiting: u32,
    laps: Laps,
    /// Until the driver has moved to a resized ring, its doorbells speak of the old one.
    is_resizing: bool,
}

impl Completions {
    pub fn new(id: CqId, entries: u32, registers: Arc<QueueRegisters>) -> Self {
        let (unread, laps) = (VecDeque::new(), Laps::new());
        Self { id, entries, registers, owed: 0, unread, waiting: 0, laps, is_resizing: false }
    }

    /// Goes on in another ring, and gives what was unread in the old one.
    pub fn resize(&mut self, entries: u32) -> VecDeque<Unread> {
        (self.entries, self.waiting, self.is_resizing) = (entries, 0, true);
        self.laps.restart();
        std::mem::take(&mut self.unread)
    }

    /// Whether a doorbell passes each CQE just before the program gets it.
    pub fn shows_polls(&self) -> bool {
        self.registers.rings_per_cqe()
    }

    /// What the program asked for. Drivers double that, which hides most overruns.
    fn capacity(&self) -> u32 {
        let (room, half) = (self.entries - 1, self.entries / 2);
        if cq_request(half) == (room, true) { half } else { room }
    }

    pub fn owe(&mut self, completions: u32, findings: &mut Findings) {
        self.owed += completions;
        let load = self.owed + if self.shows_polls() { self.waiting } else { 0 };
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

    pub fn release(&mut self, completions: u32) {
        self.owed = self.owed.saturating_sub(completions);
    }

    pub fn write(&mut self, cqe: Unread, findings: &mut Findings) {
        let (id, capacity) = (self.id, self.capacity());
        let is_full = self.unread.len() == self.entries as usize - 1;
        let is_completion = !matches!(cqe, Unread::Blank);
        if !is_full {
            self.unread.push_back(cqe);
            self.waiting += u32::from(is_completion);
        }
        if is_completion && (is_full || self.shows_polls() && self.waiting > capacity) {
            findings.error(Mistake::CqTooSmall, Object::Cq(id), || {
                format!(
                    "CQ {id} holds {capacity}, and more completions than that were waiting in \
                     it; poll it sooner, or make it larger"
                )
            });
        }
    }

    /// Takes any of the CQ's doorbells, and gives `read` each CQE that it passes.
    pub fn doorbell(
        &mut self,
        doorbell: Doorbell,
        findings: &mut Findings,
        mut read: impl FnMut(Unread, &mut Findings),
    ) {
        self.is_resizing &= doorbell.kind() != DoorbellType::CQ_CUT_OFF_ACK;
        if self.is_resizing || doorbell.kind() == DoorbellType::CQ_CUT_OFF_ACK {
            return;
        }
        for _ in 0..self.laps.follow(doorbell, self.entries, Object::Cq(self.id), findings) {
            let Some(cqe) = self.unread.pop_front() else { break };
            self.waiting -= u32::from(!matches!(cqe, Unread::Blank));
            read(cqe, findings);
        }
    }

    /// The driver blanks the CQEs of a QP that is reset or destroyed.
    pub fn purge(&mut self, qp: QpNum) {
        for cqe in &mut self.unread {
            if matches!(*cqe, Unread::Send(owner, _) | Unread::Other(owner) if owner == qp) {
                (*cqe, self.waiting) = (Unread::Blank, self.waiting - 1);
            }
        }
    }
}
