//! Reading CQEs from a completion ring.

use super::doorbell;
use crate::control::{Control, CqId, CqSpec};
use crate::memory::Words;
use bnxt_re_hw::{Cqe, CqeControl, CqeType, Doorbell, DoorbellType};
use std::collections::VecDeque;
use std::sync::atomic::Ordering::{Acquire, Relaxed};

/// The reading end of a completion ring.
pub struct CqRing {
    spec: CqSpec,
    /// The next unread entry, as the doorbell that would announce it.
    head: Doorbell,
    entries: u32,
    /// Whether the doorbell can wait for half a ring.
    doubled: bool,
    /// CQEs to read before the doorbell is due.
    until_doorbell: u32,
    /// Unread CQEs from before a resize.
    carried: VecDeque<Cqe>,
}

impl CqRing {
    pub fn new(id: CqId, spec: CqSpec, doubled: bool) -> Self {
        let entries = (spec.ring.all().len() / Cqe::WORDS) as u32;
        let head = Doorbell::start(DoorbellType::CQ, id.0);
        let mut ring =
            Self { spec, head, entries, doubled, until_doorbell: 0, carried: VecDeque::new() };
        ring.until_doorbell = ring.doorbell_interval();
        ring
    }

    fn doorbell_interval(&self) -> u32 {
        if self.doubled { self.entries / 2 } else { u32::MAX }
    }

    pub fn words(&self) -> &Words {
        &self.spec.ring
    }

    /// The doorbell of this type for the next unread entry.
    pub fn doorbell(&self, kind: DoorbellType) -> Doorbell {
        self.head.with_kind(kind).with_toggle(self.spec.registers.toggle())
    }

    #[inline(always)]
    fn read(&self, at: Doorbell) -> Option<Cqe> {
        let [a, b, c, control] = self.spec.ring.group(Cqe::WORDS * at.index() as usize);
        let control = control.load(Acquire);
        // The phase is 1 on the first lap, when the epoch is 0.
        (CqeControl::from_bits(u64::from_le(control)).phase() != at.epoch())
            .then(|| Cqe::from_words([a.load(Relaxed), b.load(Relaxed), c.load(Relaxed), control]))
    }

    /// The oldest unread CQE.
    #[inline(always)]
    pub fn peek(&self) -> Option<Cqe> {
        if !self.carried.is_empty() {
            std::hint::cold_path();
            return self.carried.front().copied();
        }
        self.read(self.head)
    }

    /// Moves past the CQE that `peek` gave.
    #[inline(always)]
    pub fn consume(&mut self, device: &dyn Control) {
        if !self.carried.is_empty() {
            std::hint::cold_path();
            self.carried.pop_front();
            return;
        }
        self.head = self.head.advanced(1, self.entries);
        self.until_doorbell -= 1;
        if self.until_doorbell == 0 {
            self.announce(device);
        }
    }

    /// Ends a poll.
    #[inline(always)]
    pub fn finish(&mut self, device: &dyn Control) {
        if !self.doubled && self.until_doorbell != u32::MAX {
            self.announce(device);
        }
    }

    #[cold]
    fn announce(&mut self, device: &dyn Control) {
        self.until_doorbell = self.doorbell_interval();
        doorbell::latch(device, &self.spec.registers, self.head);
    }

    /// The CQEs that wait in the ring, each with its index.
    fn waiting(&self) -> impl Iterator<Item = (u32, Cqe)> {
        std::iter::successors(Some(self.head), |at| Some(at.advanced(1, self.entries)))
            .map_while(|at| Some((at.index(), self.read(at)?)))
            .take(self.entries as usize)
    }

    pub fn unread(&self) -> usize {
        self.carried.len() + self.waiting().count()
    }

    /// Blanks a stopped QP's unread CQEs, so that polls pass over them, and returns them.
    pub fn purge(&mut self, handle: u64) -> Vec<Cqe> {
        let mut purged: Vec<Cqe> =
            self.carried.iter().copied().filter(|cqe| cqe.handle() == handle).collect();
        self.carried.retain(|cqe| cqe.handle() != handle);
        for (index, cqe) in self.waiting().filter(|(_, cqe)| cqe.handle() == handle) {
            self.spec.ring.store(Cqe::WORDS * index as usize + cqe.handle_word(), [0]);
            purged.push(cqe);
        }
        purged
    }

    /// Moves to the ring that the device has just cut off to, keeping what is unread.
    pub fn switch_to(&mut self, ring: Words, doubled: bool, device: &dyn Control) {
        let mut carried = std::mem::take(&mut self.carried);
        let waiting = self.waiting().map(|(_, cqe)| cqe);
        carried.extend(waiting.take_while(|cqe| cqe.control.kind() != CqeType::CUT_OFF));
        let spec = CqSpec { ring, registers: self.spec.registers.clone() };
        *self = Self { carried, ..Self::new(CqId(self.head.id()), spec, doubled) };
        doorbell::deliver(device, self.doorbell(DoorbellType::CQ_CUT_OFF_ACK));
    }
}
