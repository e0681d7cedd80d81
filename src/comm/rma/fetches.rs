//! The gets and atomics whose results are outstanding.

use super::result::Fetched;
use crate::comm::transport::{Channel, Context, FetchId};
use crate::comm::{Error, Failure, Kinds, Result};
use slab::Slab;

const OFFSET_BITS: u32 = 42;

impl FetchId {
    /// The tag that the target returns with the bytes for this offset of the result.
    pub fn tag(self, offset: usize) -> u64 {
        (self.slot as u64) << OFFSET_BITS | offset as u64
    }
}

struct Slot {
    serial: u64,
    window: Context,
    target: usize,
    /// What counters count it as.
    kind: Kinds,
    outcome: Result<Box<dyn Fetched>>,
    /// The bytes received so far, and the total.
    received: usize,
    length: usize,
    is_pending: bool,
    is_wanted: bool,
    /// Whether its window was closed first. The result may still arrive, so the slot is never
    /// reused.
    is_orphan: bool,
}

#[derive(Default)]
pub struct Fetches {
    slots: Slab<Slot>,
    serial: u64,
}

impl Fetches {
    const MAX_PENDING: usize = 1 << (64 - OFFSET_BITS);

    pub fn begin(
        &mut self,
        window: Context,
        target: usize,
        kind: Kinds,
        value: Box<dyn Fetched>,
        length: usize,
    ) -> Result<FetchId> {
        if self.slots.len() == Self::MAX_PENDING {
            let most = Self::MAX_PENDING;
            return Err(Error::Invalid(format!("{most} fetches are outstanding; wait for some")));
        }
        self.serial += 1;
        let slot = Slot {
            serial: self.serial,
            window,
            target,
            kind,
            outcome: Ok(value),
            received: 0,
            length,
            is_pending: true,
            is_wanted: true,
            is_orphan: false,
        };
        Ok(FetchId { slot: self.slots.insert(slot), serial: self.serial })
    }

    fn find(&mut self, id: FetchId) -> Option<&mut Slot> {
        self.slots.get_mut(id.slot).filter(|slot| slot.serial == id.serial)
    }

    /// Takes the result, if it has arrived, and frees the slot.
    pub fn take(&mut self, id: FetchId) -> Option<Result<Box<dyn Fetched>>> {
        let slot = self.find(id).filter(|slot| !slot.is_pending)?;
        if slot.is_orphan {
            return slot.outcome.as_ref().err().cloned().map(Err);
        }
        Some(self.slots.remove(id.slot).outcome)
    }

    /// Forgets a fetch whose request could not be sent.
    pub fn cancel(&mut self, id: FetchId) {
        self.find(id).is_some().then(|| self.slots.remove(id.slot));
    }

    /// Discards the result, now or when it arrives. Counters still count it.
    pub fn abandon(&mut self, id: FetchId) {
        if self.take(id).is_none() {
            self.find(id).into_iter().for_each(|slot| slot.is_wanted = false);
        }
    }

    /// Stores part of a result, and says whether the result is now complete. `None` means that the
    /// bytes were not expected.
    fn store(&mut self, at: usize, offset: usize, bytes: &[u8], from: &Channel) -> Option<bool> {
        let slot = self.slots.get_mut(at).filter(|slot| slot.target == from.rank)?;
        if !slot.is_pending {
            return slot.is_orphan.then_some(false);
        }
        let is_next = offset == slot.received && bytes.len() <= slot.length - offset;
        slot.outcome.as_mut().ok().filter(|_| is_next)?.append(bytes)?;
        slot.received += bytes.len();
        let is_whole = slot.received == slot.length;
        slot.is_pending = !is_whole;
        from.counters.count(slot.kind, is_whole.into());
        if is_whole && !slot.is_wanted {
            self.slots.remove(at);
        }
        Some(is_whole)
    }

    pub fn on_reply(&mut self, body: &[u8], from: &Channel) -> Result<(), Failure> {
        let received = body.split_first_chunk().and_then(|(tag, bytes)| {
            let tag = u64::from_ne_bytes(*tag) as usize;
            self.store(tag >> OFFSET_BITS, tag % (1 << OFFSET_BITS), bytes, from)
        });
        received.map(drop).ok_or(Failure::Protocol("a result that was not asked for"))
    }

    /// Stores the data of an RDMA READ, and says whether the result is now complete.
    pub fn on_read(&mut self, id: FetchId, offset: usize, bytes: &[u8], from: &Channel) -> bool {
        self.find(id).is_some() && self.store(id.slot, offset, bytes, from) == Some(true)
    }

    /// Whether some result from these targets of a window is still to come.
    pub fn awaits(&self, window: Context, targets: &[usize]) -> bool {
        let is_theirs = |slot: &Slot| slot.window == window && targets.contains(&slot.target);
        self.slots.iter().any(|(_, slot)| slot.is_pending && is_theirs(slot))
    }

    /// Before a window is closed: arranges for its outstanding results to be ignored when they
    /// arrive.
    pub fn orphan(&mut self, window: Context) {
        for (_, slot) in &mut self.slots {
            slot.is_orphan |= slot.window == window && slot.is_pending;
        }
    }

    /// Fails a window's outstanding fetches from one target.
    pub fn fail(&mut self, window: Context, to: &Channel, error: &Error) {
        self.slots.retain(|_, slot| {
            if (slot.window, slot.target) != (window, to.rank) || !slot.is_pending {
                return true;
            }
            to.counters.count_errors(slot.kind, 1, error);
            (slot.is_pending, slot.outcome) = (false, Err(error.clone()));
            slot.is_wanted || slot.is_orphan
        });
    }
}
