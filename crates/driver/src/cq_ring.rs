//! Reading CQEs from a completion ring.

use super::doorbell;
use super::purge_index::PurgeIndex;
use super::raw::{CqeCursor, CursorPosition, DeviceRef};
use bnxt_re_backend::{CqId, CqSpec, CqUsage, OsContext, Result};
use bnxt_re_hw::{Cqe, CqeControl, CqeType, Doorbell, DoorbellType};
use bnxt_re_os::Words;
use bnxt_re_os::sync::AtomicU64;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed};

type Entry = [AtomicU64; Cqe::WORDS];

/// The reading end of a completion ring.
///
/// It reads in runs of consecutive entries. A run ends at the end of the ring or where a doorbell is
/// due, so the fast path tests for both with one comparison.
pub struct CqRing {
    cursor: CqeCursor,
    /// The phase bit of valid CQEs on this pass through the ring.
    phase: u64,
    run_start: u32,
    /// CQEs from the start of the run until the doorbell is due.
    until_doorbell: u32,
    /// Whether the ring is twice the CQ's capacity, so that one doorbell per half ring is enough.
    /// Otherwise each poll ends with a doorbell.
    doubled: bool,
    doorbell_owed: bool,
    /// If not zero, the cursor is in a copy of this many CQEs from before a resize.
    carried: u32,
    /// Built by a purge, and dropped when the cursor wraps.
    purge_index: Option<Box<PurgeIndex>>,
    pub usage: Arc<CqUsage>,
    spec: CqSpec,
    id: CqId,
    device: DeviceRef,
}

/// The oldest unread CQE's place in the ring.
pub struct Head<'a> {
    position: CursorPosition<'a>,
    usage: &'a Arc<CqUsage>,
}

impl Head<'_> {
    /// Consumes the CQE, unless it ends a run. [`CqRing::consume`] handles that case.
    #[inline]
    pub fn try_consume(self) -> bool {
        self.position.step().then(|| self.usage.count_taken(1)).is_some()
    }
}

/// Maps room for `entries` CQEs.
pub fn map(entries: u32) -> Result<Words> {
    Words::private(Cqe::WORDS * entries as usize).in_order_to("map a CQ")
}

fn entries(ring: &Words) -> &[Entry] {
    ring.all().as_chunks().0
}

/// The CQE in an entry, if it has this phase, with only the first `BODY` words of its body.
/// The copy's own phase is left clear.
#[inline]
fn read<const BODY: usize>(entry: &Entry, phase: u64) -> Option<Cqe> {
    let control = CqeControl::from_bits(u64::from_le(entry[3].load(Acquire)) ^ phase);
    if control.phase() {
        return None;
    }
    let word = |at: usize| if at < BODY { entry[at].load(Relaxed) } else { 0 };
    Some(Cqe { body: [word(0), word(1), word(2)], control })
}

impl CqRing {
    pub fn new(
        id: CqId,
        spec: CqSpec,
        doubled: bool,
        usage: Arc<CqUsage>,
        device: DeviceRef,
    ) -> Self {
        spec.registers.agree_to_doorbell_per_cqe();
        let mut ring = Self {
            cursor: CqeCursor::new(spec.ring.clone(), 0..1),
            phase: 1,
            run_start: 0,
            until_doorbell: 0,
            doubled,
            doorbell_owed: false,
            carried: 0,
            purge_index: None,
            usage,
            spec,
            id,
            device,
        };
        ring.start_run(0);
        ring
    }

    fn len(&self) -> u32 {
        entries(&self.spec.ring).len() as u32
    }

    fn start_run(&mut self, index: u32) {
        if self.until_doorbell == 0 {
            let can_wait = self.doubled && !self.spec.registers.rings_per_cqe();
            self.until_doorbell = if can_wait { self.len() / 2 } else { 1 };
        }
        self.run_start = index;
        self.cursor.seek(index..self.len().min(index + self.until_doorbell));
    }

    pub fn words(&self) -> &Words {
        &self.spec.ring
    }

    /// The next unread entry, as the doorbell that would announce it.
    pub fn head(&self) -> Doorbell {
        let index = if self.carried == 0 { self.cursor.index() } else { 0 };
        Doorbell::start(DoorbellType::CQ, self.id.0).with_index(index).with_epoch(self.phase == 0)
    }

    /// Rings a doorbell of this type for the next unread entry.
    pub fn signal(&self, kind: DoorbellType) {
        let toggle = self.spec.registers.toggle();
        doorbell::deliver(&*self.device, self.head().with_kind(kind).with_toggle(toggle));
    }

    /// The oldest unread CQE.
    #[inline]
    pub fn peek(&mut self) -> Option<Cqe> {
        read::<3>(self.cursor.position().entry(), self.phase)
    }

    /// As [`Self::peek`], without the word that only a datagram's CQE needs.
    #[inline]
    pub fn peek_connected(&mut self) -> Option<(Cqe, Head<'_>)> {
        let position = self.cursor.position();
        Some((read::<2>(position.entry(), self.phase)?, Head { position, usage: &self.usage }))
    }

    /// Moves past the CQE that `peek` returned. The poll must end with [`Self::finish`].
    #[inline]
    pub fn consume(&mut self, cqe: Cqe) {
        // The purge that blanked a CQE has counted it already.
        self.usage.count_taken((cqe.handle() != 0).into());
        if !self.cursor.position().step() {
            self.end_run();
        }
    }

    #[cold]
    #[inline(never)]
    fn end_run(&mut self) {
        if std::mem::take(&mut self.carried) != 0 {
            self.cursor = CqeCursor::new(self.spec.ring.clone(), 0..1);
            self.purge_index = None;
            return self.start_run(0);
        }
        let next = self.cursor.index() + 1;
        let wraps = next == self.len();
        if wraps {
            (self.phase, self.purge_index) = (self.phase ^ 1, None);
        }
        self.until_doorbell -= next - self.run_start;
        self.doorbell_owed |= self.until_doorbell == 0;
        self.start_run(if wraps { 0 } else { next });
        if self.doubled || self.spec.registers.rings_per_cqe() {
            self.finish();
        }
    }

    /// Ends a poll: rings the doorbell if one is due.
    #[inline]
    pub fn finish(&mut self) {
        if self.doorbell_owed {
            self.ring_doorbell();
        }
    }

    #[cold]
    #[inline(never)]
    fn ring_doorbell(&mut self) {
        self.doorbell_owed = false;
        doorbell::latch(&self.device, &self.spec.registers, self.head());
    }

    /// The unread CQE at a position, with its entry. Positions number the CQEs carried over a
    /// resize, then this pass through the ring, then the next pass.
    fn unread_at(&self, position: u32) -> Option<(&Entry, Cqe)> {
        let (ring, index, phase) = match position.checked_sub(self.carried) {
            _ if position < self.cursor.index() => return None,
            None => (self.cursor.ring(), position, self.phase),
            Some(at) if at < self.len() => (&self.spec.ring, at, self.phase),
            Some(at) if at - self.len() < self.head().index() => {
                (&self.spec.ring, at - self.len(), self.phase ^ 1)
            }
            Some(_) => return None,
        };
        let entry = &entries(ring)[index as usize];
        Some((entry, read::<3>(entry, phase)?))
    }

    /// The unread CQEs, oldest first.
    fn waiting(&self) -> impl Iterator<Item = Cqe> {
        (self.cursor.index()..).map_while(|position| Some(self.unread_at(position)?.1))
    }

    pub fn has_carried(&self) -> bool {
        self.carried != 0
    }

    pub fn unread(&self) -> usize {
        self.waiting().filter(|cqe| cqe.handle() != 0).count()
    }

    /// Zeroes the handle in a stopped QP's unread CQEs, so that polls skip them, and returns them.
    pub fn purge(&mut self, handle: u64) -> Vec<Cqe> {
        let mut purge_index = self.purge_index.take().unwrap_or_default();
        let mut position = purge_index.end().max(self.cursor.index());
        while let Some((_, cqe)) = self.unread_at(position)
            && purge_index.note(position, cqe.handle()).is_some()
        {
            position += 1;
        }
        let unnoted = (position..).map_while(|at| Some((at, self.unread_at(at)?.1.handle())));
        let unnoted = unnoted.filter_map(|(at, owner)| (owner == handle).then_some(at));
        let blank = |position| {
            let (entry, cqe) = self.unread_at(position)?;
            entry[cqe.handle_word()].store(0, Relaxed);
            Some(cqe)
        };
        let purged: Vec<_> =
            purge_index.take(handle).into_iter().chain(unnoted).filter_map(blank).collect();
        self.purge_index = Some(purge_index);
        self.usage.count_taken(purged.len() as u64);
        // Otherwise a CQ that nobody polls would fill with blank CQEs.
        while let Some(blank) = self.peek().filter(|cqe| cqe.handle() == 0) {
            self.consume(blank);
        }
        self.finish();
        purged
    }

    /// Has the device switch to another ring, and carries this ring's unread CQEs over in a copy.
    pub fn switch_to(&mut self, ring: Words, doubled: bool) -> Result<()> {
        let (copy, mut carried) = (map(self.carried + self.len())?, 0);
        self.device.resize_cq(self.id, ring.clone())?;
        for cqe in self.waiting().take_while(|cqe| cqe.control.kind() != CqeType::CUT_OFF) {
            let ([a, b, c], control) = (cqe.body, cqe.control.with_phase(true));
            copy.store(Cqe::WORDS * carried as usize, [a, b, c, control.into_bits().to_le()]);
            carried += 1;
        }
        let spec = CqSpec { ring, registers: self.spec.registers.clone() };
        *self = Self::new(self.id, spec, doubled, self.usage.clone(), self.device.clone());
        if carried != 0 {
            (self.cursor, self.carried) = (CqeCursor::new(copy, 0..carried), carried);
        }
        self.signal(DoorbellType::CQ_CUT_OFF_ACK);
        Ok(())
    }
}
