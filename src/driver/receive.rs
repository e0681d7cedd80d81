//! Posting to a QP's own receive queue.

use super::qp::Shared;
use super::retire::ReceiveRecord;
use super::{Cq, Payload, Refused, Token, doorbell};
use crate::control::{Error, QpNum, QpState, ReceiveRing, Result, Side};
use bnxt_re_hw::{Doorbell, DoorbellType, HEADER_SLOTS, ReceiveHeader, Sge};
use std::sync::Arc;

/// The posting end of a QP's own receive queue. It takes no lock.
pub struct ReceiveQueue<T: Token> {
    receives: ReceiveRing,
    /// The next free entry, as the doorbell that would announce it.
    tail: Doorbell,
    max_sge: u32,
    open: bool,
    records: rtrb::Producer<ReceiveRecord<T>>,
    shared: Arc<Shared>,
    cq: Arc<Cq<T>>,
}

/// Refuses what no receive queue takes, and counts the scatter entries.
#[inline(always)]
pub(super) fn count_entries<T>(data: &impl Payload<T>, max_sge: u32) -> Result<u32> {
    if data.is_inline() {
        return Err(Error::Malformed("a receive cannot be inline"));
    }
    match data.measure().0 {
        given if given > max_sge as usize => Err(Error::TooManySges { given, limit: max_sge }),
        entries => Ok(entries as u32),
    }
}

/// Writes a receive WQE of `slots` slots in entry `index`.
#[inline(always)]
pub(super) fn write_wqe(
    receives: &ReceiveRing,
    index: u32,
    header: ReceiveHeader,
    entries: impl Iterator<Item = Sge>,
) {
    let ring = &*receives.ring;
    let at = 2 * (index * receives.geometry.entry_slots) as usize;
    ring.store(at, header.to_words());
    for (slot, sge) in (HEADER_SLOTS as usize..).zip(entries) {
        ring.store(at + 2 * slot, sge.to_words());
    }
}

impl<T: Token> ReceiveQueue<T> {
    pub(super) fn new(
        qp: QpNum,
        receives: ReceiveRing,
        max_sge: u32,
        records: rtrb::Producer<ReceiveRecord<T>>,
        shared: Arc<Shared>,
        cq: Arc<Cq<T>>,
    ) -> Self {
        let tail = Doorbell::start(DoorbellType::RQ, qp.0);
        Self { receives, tail, max_sge, open: false, records, shared, cq }
    }

    /// Follows a change of state that the device has accepted.
    pub(super) fn follow(&mut self, state: QpState) {
        self.open = state != QpState::Reset;
        if !self.open {
            self.tail = Doorbell::start(DoorbellType::RQ, self.tail.id());
        }
    }

    /// Posts one receive.
    #[inline(always)]
    pub fn post<P: Payload<T>>(&mut self, id: u64, data: P) -> Result<(), Refused<P>> {
        self.push(id, data)?;
        self.announce();
        Ok(())
    }

    /// Writes a receive that the device will not see before [`Self::announce`].
    #[inline(always)]
    pub fn push<P: Payload<T>>(&mut self, id: u64, data: P) -> Result<(), Refused<P>> {
        let entries = match count_entries(&data, self.max_sge) {
            Ok(entries) if self.open && !self.records.is_full() => entries,
            checked => return Err(Refused { error: self.why_refused(checked.err()), data }),
        };
        let index = self.tail.index();
        // The hardware wants at least one entry, so an empty receive has an empty one.
        let header = ReceiveHeader::new((HEADER_SLOTS + entries.max(1)) as u8, index);
        if entries == 0 {
            write_wqe(&self.receives, index, header, [Sge::default()].into_iter());
        } else {
            write_wqe(&self.receives, index, header, data.entries());
        }
        self.tail = self.tail.advanced(1, self.receives.geometry.entries);
        if let Err(lost) = self.records.push(ReceiveRecord { id, token: data.into_token() }) {
            std::mem::forget(lost);
            unreachable!("the queue was not full");
        }
        Ok(())
    }

    /// Rings the doorbell for all that has been pushed.
    #[inline(always)]
    pub fn announce(&self) {
        doorbell::latch(&**self.cq.device(), &self.receives.registers, self.tail);
        if self.shared.is_flushing(Side::Receive) {
            self.flush_again();
        }
    }

    #[cold]
    fn flush_again(&self) {
        self.cq.request_flush(&self.shared, Side::Receive);
        // The device wakes whoever waits on the CQ.
        if !self.receives.registers.is_watched() {
            doorbell::deliver(&**self.cq.device(), self.tail);
        }
    }

    #[cold]
    fn why_refused(&self, malformed: Option<Error>) -> Error {
        malformed.unwrap_or_else(|| match self.open {
            true => Error::ReceiveQueueFull { outstanding: self.records.buffer().capacity() },
            false => {
                let qp = QpNum(self.tail.id());
                Error::NotReady { qp, state: QpState::Reset, needed: QpState::Init }
            }
        })
    }
}
