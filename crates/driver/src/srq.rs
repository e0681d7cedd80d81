//! Shared receive queues.

use super::raw::DeviceRef;
use super::receive::{count_entries, write_wqe};
use super::retire::ReceiveRecord;
use super::{Payload, Refused, Token, doorbell};
use bnxt_re_backend::{
    Attempt, Backend, Error, Limits, OsContext, PdId, ReceiveRing, Result, SrqId, SrqSpec,
    check_srq_size,
};
use bnxt_re_hw::{
    Depths, Doorbell, DoorbellType, HEADER_SLOTS, ReceiveGeometry, ReceiveHeader, STATIC_SLOTS,
};
use bnxt_re_os::{Barrier, BiasedGuard, BiasedLock, Words, check_address_space};
use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

const WQE_WORDS: usize = 2 * STATIC_SLOTS as usize;

/// A receive queue that several QPs share. Any thread may post to it.
pub struct Srq<T: Token> {
    id: SrqId,
    receives: ReceiveRing,
    max_sge: u32,
    posted: BiasedLock<Posted<T>>,
    device: DeviceRef,
}

struct Posted<T> {
    /// The next free entry, as the doorbell that would announce it.
    tail: Doorbell,
    /// Indexed by the tag in each WQE, since receives complete in any order.
    records: Vec<Option<ReceiveRecord<T>>>,
    free_tags: VecDeque<u32>,
    /// A limit to arm once the queue holds more receives than that.
    limit_to_arm: Option<u32>,
}

impl<T: Token> Srq<T> {
    /// Creates a queue for `max_wr` receives of up to `max_sge` entries.
    pub fn create(device: Arc<dyn Backend>, pd: PdId, max_wr: u32, max_sge: u32) -> Result<Self> {
        Self::create_with_limit(device, pd, max_wr, max_sge, 0)
    }

    /// As [`Self::create`], with an initial [limit](SrqSpec::limit).
    pub fn create_with_limit(
        device: Arc<dyn Backend>,
        pd: PdId,
        max_wr: u32,
        max_sge: u32,
        limit: u32,
    ) -> Result<Self> {
        let refused = |error| Attempt::of("create_srq").refused(error, &*device);
        check_srq_size(max_wr, max_sge, &Limits::of(device.profile())).map_err(refused)?;
        let geometry = ReceiveGeometry::shared(Depths::Exact, max_wr);
        let ring = Words::private(geometry.words()).in_order_to("map an SRQ").map_err(refused)?;
        let per_entry = size_of::<(Option<ReceiveRecord<T>>, u32)>();
        let room = check_address_space(|| geometry.entries as usize * per_entry);
        room.in_order_to("keep an SRQ's records").map_err(refused)?;
        let receives = ReceiveRing { ring, geometry, registers: Arc::default() };
        let id = device.create_srq(SrqSpec { pd, receives: receives.clone(), limit })?;
        let posted = Posted {
            tail: Doorbell::start(DoorbellType::SRQ, id.0),
            records: (0..geometry.entries).map(|_| None).collect(),
            free_tags: (0..geometry.entries).collect(),
            limit_to_arm: None,
        };
        let device = DeviceRef::new(device);
        Ok(Self { id, receives, max_sge, posted: BiasedLock::new(posted, Barrier::new()), device })
    }

    /// The queue's number.
    pub fn id(&self) -> SrqId {
        self.id
    }

    /// How many receives it holds.
    pub fn capacity(&self) -> u32 {
        self.receives.geometry.entries - 1
    }

    pub(super) fn device(&self) -> &Arc<dyn Backend> {
        self.device.owner()
    }

    /// Asks for one event when fewer than `limit` receives remain.
    pub fn set_limit(&self, limit: u32) -> Result<()> {
        self.device.set_srq_limit(self.id, limit)?;
        self.posted.lock().limit_to_arm = Some(limit);
        Ok(())
    }

    /// The limit, which is 0 once its event has been raised.
    pub fn limit(&self) -> Result<u32> {
        self.device.srq_limit(self.id)
    }

    /// Starts a chain of receives that share a doorbell. It holds the queue's lock.
    #[inline]
    pub fn chain(&self) -> SrqChain<'_, T> {
        SrqChain { srq: self, posted: self.posted.lock(), needs_doorbell: false }
    }

    #[cold]
    fn refuse(&self, id: u64, error: Error) -> Error {
        Attempt::of("post_srq_recv").on(self.id).with_id(id).refused(error, &*self.device)
    }

    /// Takes back the receive that a CQE names.
    #[inline(never)]
    pub(super) fn release(&self, tag: u32) -> Option<ReceiveRecord<T>> {
        let mut posted = self.posted.lock();
        let record = posted.records.get_mut(tag as usize)?.take()?;
        posted.free_tags.push_back(tag);
        Some(record)
    }
}

impl<T: Token> Drop for Srq<T> {
    fn drop(&mut self) {
        // Each QP holds a reference, so this fails only in a fork child.
        let _ = self.device.destroy_srq(self.id);
    }
}

/// SRQ receives that share one doorbell, which rings when the chain is dropped.
pub struct SrqChain<'a, T: Token> {
    srq: &'a Srq<T>,
    posted: BiasedGuard<'a, Posted<T>>,
    needs_doorbell: bool,
}

impl<T: Token> SrqChain<'_, T> {
    #[inline]
    pub(super) fn enqueue<P: Payload<T>>(&mut self, id: u64, data: P) -> Result<(), Refused<P>> {
        let (receives, posted) = (&self.srq.receives, &mut *self.posted);
        let outstanding = posted.records.len() - posted.free_tags.len();
        let checked = count_entries(&data, self.srq.max_sge).and_then(|entries| {
            let tag = (posted.free_tags.len() > 1).then(|| posted.free_tags.pop_front()).flatten();
            tag.map(|tag| (entries, tag)).ok_or(Error::ReceiveQueueFull { outstanding })
        });
        let (entries, tag) = match checked {
            Ok(checked) => checked,
            Err(error) => return Err(Refused { error: self.srq.refuse(id, error), data }),
        };
        let index = posted.tail.index();
        let wqe = receives.ring.group::<WQE_WORDS>(WQE_WORDS * index as usize);
        wqe.iter().for_each(|word| word.store(0, Relaxed));
        write_wqe(wqe, ReceiveHeader::new((HEADER_SLOTS + entries) as u8, tag), data.entries());
        posted.records[tag as usize] = Some(ReceiveRecord { id, token: data.into_token() });
        posted.tail = posted.tail.advanced(1, receives.geometry.entries);
        self.needs_doorbell = true;
        if let Some(limit) = posted.limit_to_arm.take_if(|limit| outstanding >= *limit as usize) {
            self.arm(limit);
        }
        Ok(())
    }

    #[cold]
    fn arm(&mut self, limit: u32) {
        self.ring_doorbell();
        let arm = Doorbell::start(DoorbellType::SRQ_ARM, self.srq.id.0).with_index(limit);
        doorbell::deliver(&*self.srq.device, arm.with_toggle(self.srq.receives.registers.toggle()));
    }

    #[inline]
    fn ring_doorbell(&mut self) {
        if std::mem::take(&mut self.needs_doorbell) {
            doorbell::latch(&self.srq.device, &self.srq.receives.registers, self.posted.tail);
        }
    }
}

impl<T: Token> Drop for SrqChain<'_, T> {
    #[inline]
    fn drop(&mut self) {
        self.ring_doorbell();
    }
}
