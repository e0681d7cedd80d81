//! A QP's own receive queue, and the receive WQEs that it shares with SRQs.

use super::raw::records::Producer;
use super::retire::ReceiveRecord;
use super::shared::QpShared;
use super::wqe::{store, store_entries};
use super::{Cq, Payload, QpControl, Refused, Token, doorbell};
use bnxt_re_backend::{Attempt, Error, QpNum, QpState, ReceiveRing, Result, Side};
use bnxt_re_hw::{Doorbell, DoorbellType, HEADER_SLOTS, ReceiveHeader, Sge};
use bnxt_re_os::sync::AtomicU64;
use std::sync::Arc;

/// The posting end of a QP's own receive queue. It takes no lock.
pub struct ReceiveQueue<T: Token> {
    receives: ReceiveRing,
    /// The next free entry, as the doorbell that would announce it.
    tail: Doorbell,
    max_sge: u32,
    /// Whether the QP's state and sizes allow a receive of one scatter entry.
    takes_single: bool,
    state: QpState,
    records: Producer<ReceiveRecord<T>>,
    shared: Arc<QpShared>,
    cq: Arc<Cq<T>>,
}

/// Counts a receive's scatter entries. Refuses inline data, and more than `max_sge` entries.
#[inline]
pub(super) fn count_entries<T>(data: &impl Payload<T>, max_sge: u32) -> Result<u32> {
    if data.is_inline() {
        return Err(Error::Malformed("a receive cannot be inline"));
    }
    match data.measure().0 {
        given if given > max_sge as usize => Err(Error::TooManySges { given, limit: max_sge }),
        entries => Ok(entries as u32),
    }
}

/// Writes a receive WQE, whose second slot is unused.
#[inline]
pub(super) fn write_wqe(
    wqe: &[AtomicU64],
    header: ReceiveHeader,
    entries: impl Iterator<Item = Sge>,
) {
    let (head, body) = wqe.split_at(2 * HEADER_SLOTS as usize);
    store(head, header.to_words());
    store_entries(body, entries);
}

impl<T: Token> ReceiveQueue<T> {
    pub(super) fn new(
        qp: &QpControl<T>,
        receives: ReceiveRing,
        records: Producer<ReceiveRecord<T>>,
    ) -> Self {
        let (shared, cq) = (qp.shared.clone(), qp.config().recv_cq.clone());
        let tail = Doorbell::start(DoorbellType::RQ, qp.number().0);
        let (state, max_sge) = (QpState::Reset, qp.config().capabilities.max_recv_sge);
        Self { receives, tail, max_sge, takes_single: false, state, records, shared, cq }
    }

    /// Applies a change of state that the device has accepted.
    pub(super) fn apply(&mut self, state: QpState) {
        self.state = state;
        self.takes_single = state != QpState::Reset && self.max_sge > 0 && self.depth() > 0;
        if state == QpState::Reset {
            self.tail = Doorbell::start(DoorbellType::RQ, self.tail.id());
        }
    }

    fn depth(&self) -> usize {
        self.receives.geometry.entries as usize - 1
    }

    /// Writes a valid receive of one scatter entry, and returns the new tail. Any other receive is
    /// returned, with the queue unchanged.
    #[inline(always)]
    pub(super) fn enqueue_fast<P: Payload<T>>(&mut self, id: u64, data: P) -> Result<Doorbell, P> {
        match self.takes_single && data.is_single() && !data.is_inline() && data.measure().0 == 1 {
            true => self.write(id, 1, data),
            false => Err(data),
        }
    }

    #[inline(never)]
    pub(super) fn enqueue_slow<P: Payload<T>>(
        &mut self,
        id: u64,
        data: P,
    ) -> Result<(), Refused<P>> {
        let (qp, outstanding) = (QpNum(self.tail.id()), self.depth());
        let (error, data) = match count_entries(&data, self.max_sge) {
            Err(error) => (error, data),
            Ok(_) if self.state == QpState::Reset => {
                (Error::NotReady { qp, state: QpState::Reset, needed: QpState::Init }, data)
            }
            Ok(_) if outstanding == 0 => (Error::ReceiveQueueFull { outstanding }, data),
            Ok(entries) => match self.write(id, entries, data) {
                Ok(_) => return Ok(()),
                Err(data) => (Error::ReceiveQueueFull { outstanding }, data),
            },
        };
        let call = Attempt::of("post_recv").on(qp).with_id(id);
        Err(Refused { error: call.refused(error, &**self.cq.device()), data })
    }

    /// Writes a receive that has passed its checks, unless the queue is full. Returns the new tail.
    #[inline(always)]
    fn write<P: Payload<T>>(&mut self, id: u64, entries: u32, data: P) -> Result<Doorbell, P> {
        let Some(vacancy) = self.records.vacancy() else {
            std::hint::cold_path();
            return Err(data);
        };
        let (ReceiveRing { ring, geometry, .. }, tail) = (&self.receives, self.tail);
        // The hardware wants at least one entry, so an empty receive has an empty one.
        let slots = HEADER_SLOTS + entries.max(1);
        let at = 2 * (tail.index() * geometry.entry_slots) as usize;
        let wqe = &ring.all()[at..at + 2 * slots as usize];
        let header = ReceiveHeader::new(slots as u8, tail.index());
        let tail = tail.advanced(1, geometry.entries);
        self.tail = tail;
        if entries == 0 {
            write_wqe(wqe, header, [Sge::default()].into_iter());
        } else {
            write_wqe(wqe, header, data.entries());
        }
        vacancy.fill(ReceiveRecord { id, token: data.into_token() });
        Ok(tail)
    }

    /// Rings the doorbell for every receive that has been pushed.
    #[inline]
    pub fn ring_doorbell(&self) {
        if self.latch(self.tail) {
            self.deliver_if_wanted();
        }
    }

    /// Stores the doorbell in its register. Returns `true` if the device may also need a call:
    /// it watches the register, or the queue may be flushing.
    #[inline]
    pub(super) fn latch(&self, tail: Doorbell) -> bool {
        let registers = &*self.receives.registers;
        registers.is_watched() || {
            registers.ring(tail);
            self.shared.may_be_flushing(Side::Receive)
        }
    }

    #[cold]
    #[inline(never)]
    fn deliver_if_wanted(&self) {
        // A flush writes no CQE, so the device must hear the doorbell to wake the CQ's waiter.
        let flushed = self.cq.flush_if_failed(&self.shared, Side::Receive);
        if flushed || self.receives.registers.is_watched() {
            doorbell::deliver(&**self.cq.device(), self.tail);
        }
    }
}
