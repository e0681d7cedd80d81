//! Completion queues: polling, flushing, arming and resizing.

use super::cq_ring::CqRing;
use super::handle::Handle;
use super::qp::Shared;
use super::retire::{Attached, Receives, Retired};
use super::{Polled, Status, Token, doorbell};
use crate::control::{Control, CqId, CqSpec, Error, OsContext, Progress, Result, Side, within};
use crate::memory::sync::{AtomicBool, Mutex, lock};
use crate::memory::{Barrier, BiasedLock, Words};
use bnxt_re_hw::{
    Cqe, CqeType, Depths, DoorbellType, MAX_CQE, RcCqe, ReceiveStatus, RequesterCqe,
    RequesterStatus, cq_request,
};
use slab::Slab;
use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Release};

/// A completion queue. Any thread may poll it, and one that keeps doing so takes no lock.
pub struct Cq<T: Token> {
    reader: BiasedLock<Reader<T>>,
    /// Whether `to_flush` may hold something.
    flush_wanted: AtomicBool,
    /// The handles of QPs with requests to flush: sends, then receives.
    to_flush: Mutex<[VecDeque<Handle>; 2]>,
    id: CqId,
    device: Arc<dyn Control>,
}

struct Reader<T: Token> {
    ring: CqRing,
    qps: Slab<Attached<T>>,
    capacity: u32,
}

/// A ring for `capacity` completions, and whether it is doubled.
fn allocate(capacity: u32) -> Result<(Words, bool)> {
    within("the CQ's size", capacity, MAX_CQE)?;
    if capacity == 0 {
        return Err(Error::Invalid("a CQ needs room for at least 1 completion".into()));
    }
    let (request, doubled) = cq_request(capacity);
    let words = Cqe::WORDS * Depths::Exact.entries(request) as usize;
    Ok((Words::private(words).in_order_to("map a CQ")?, doubled))
}

impl<T: Token> Cq<T> {
    /// Creates a queue that holds `capacity` completions.
    pub fn create(device: Arc<dyn Control>, capacity: u32) -> Result<Self> {
        let (ring, doubled) = allocate(capacity)?;
        let spec = CqSpec { ring, registers: Arc::default() };
        let id = device.create_cq(spec.clone())?;
        let reader = Reader { ring: CqRing::new(id, spec, doubled), qps: Slab::new(), capacity };
        Ok(Self {
            reader: BiasedLock::new(reader, Barrier::new()),
            flush_wanted: AtomicBool::new(false),
            to_flush: Mutex::default(),
            id,
            device,
        })
    }

    /// The queue's number.
    pub fn id(&self) -> CqId {
        self.id
    }

    /// The device that writes to it.
    #[inline(always)]
    pub fn device(&self) -> &Arc<dyn Control> {
        &self.device
    }

    /// How many completions it holds.
    pub fn capacity(&self) -> u32 {
        self.reader.lock().capacity
    }

    /// The CQEs, and the index of the next unread one, for inspection.
    pub fn ring(&self) -> (Words, u32) {
        let reader = self.reader.lock();
        (reader.ring.words().clone(), reader.ring.doorbell(DoorbellType::CQ).index())
    }

    /// Takes the next completion.
    #[inline(always)]
    pub fn poll_one(&self) -> Result<Option<Polled<T>>> {
        self.read_or_progress(|reader| self.next(reader))
    }

    /// Gives `sink` up to `max` completions, and says how many. It must not use this CQ.
    #[inline(always)]
    pub fn poll(&self, max: usize, mut sink: impl FnMut(Polled<T>)) -> Result<usize> {
        let count = self.read_or_progress(|reader| {
            let mut count = 0;
            while count < max
                && let Some(polled) = self.next(reader)
            {
                sink(polled);
                count += 1;
            }
            (count != 0).then_some(count)
        });
        Ok(count?.unwrap_or(0))
    }

    /// Reads the ring and, if that gives nothing, lets the device run and reads it again.
    #[inline(always)]
    fn read_or_progress<R>(
        &self,
        mut read: impl FnMut(&mut Reader<T>) -> Option<R>,
    ) -> Result<Option<R>> {
        let mut device_has_run = false;
        loop {
            let mut reader = self.reader.lock();
            let found = read(&mut reader);
            reader.ring.finish(&*self.device);
            drop(reader);
            if found.is_some() || device_has_run {
                return Ok(found);
            }
            match self.device.progress(self.id) {
                Progress::Idle => return Ok(None),
                Progress::Moved => device_has_run = true,
                Progress::Stopped => return self.device.check_cq(self.id).map(|()| None),
            }
        }
    }

    #[inline(always)]
    fn next(&self, reader: &mut Reader<T>) -> Option<Polled<T>> {
        loop {
            let polled = match reader.ring.peek() {
                None if !self.flush_wanted.load(Acquire) => return None,
                None => self.flush(reader),
                Some(cqe) => match (cqe.control.kind(), cqe.control.status()) {
                    (CqeType::REQUESTER, 0) => self.on_sent(reader, cqe),
                    (CqeType::RC_RECEIVE | CqeType::UD_RECEIVE, 0) => self.on_received(reader, cqe),
                    _ => self.on_failure(reader),
                },
            };
            if polled.is_some() {
                return polled;
            }
        }
    }

    /// One CQE retires every WQE up to its index, over as many calls as that takes.
    #[inline(always)]
    fn on_sent(&self, reader: &mut Reader<T>, cqe: Cqe) -> Option<Polled<T>> {
        let body = RequesterCqe::from_words(cqe.body);
        let (polled, more) = match Handle(body.handle.get()).find(Side::Send, &mut reader.qps) {
            None => (None, false),
            Some(attached) => match attached.retire_send() {
                Retired::Nothing => (None, false),
                Retired::Silent { index } => (None, index != body.index.get().into()),
                Retired::Signalled { index, polled } => {
                    (Some(polled), index != body.index.get().into())
                }
            },
        };
        if !more {
            reader.ring.consume(&*self.device);
        }
        polled
    }

    #[inline(always)]
    fn on_received(&self, reader: &mut Reader<T>, cqe: Cqe) -> Option<Polled<T>> {
        reader.ring.consume(&*self.device);
        let handle = Handle(RcCqe::from_words(cqe.body).handle.get());
        handle.find(Side::Receive, &mut reader.qps)?.retire_receive(&cqe)
    }

    #[cold]
    fn on_failure(&self, reader: &mut Reader<T>) -> Option<Polled<T>> {
        let cqe = reader.ring.peek()?;
        let (handle, kind, status) =
            (Handle(cqe.handle()), cqe.control.kind(), cqe.control.status());
        let Some(attached) = handle.find_either(&mut reader.qps) else {
            reader.ring.consume(&*self.device);
            return None;
        };
        // Sends before the one that failed have succeeded, and are retired first.
        let index = RequesterCqe::from_words(cqe.body).index.get();
        if attached.sends.as_ref().is_some_and(|sends| match kind {
            CqeType::REQUESTER => sends.blames_later(index.into()),
            CqeType::TERMINAL => sends.finished_before(index),
            _ => false,
        }) {
            return match attached.retire_send() {
                Retired::Signalled { polled, .. } => Some(polled),
                _ => None,
            };
        }
        reader.ring.consume(&*self.device);
        match kind {
            CqeType::REQUESTER => {
                self.start_flush(attached, Side::Send);
                attached.fail_send(RequesterStatus(status).into(), status, &*self.device)
            }
            CqeType::RC_RECEIVE | CqeType::UD_RECEIVE => {
                let status = ReceiveStatus(status);
                // A datagram that is too long costs its receive, and nothing more.
                if (kind, status) != (CqeType::UD_RECEIVE, ReceiveStatus::LOCAL_LENGTH) {
                    self.start_flush(attached, Side::Receive);
                }
                attached.fail_receive(cqe.control.tag(), status, &*self.device)
            }
            CqeType::TERMINAL => {
                self.start_flush(attached, Side::Send);
                self.start_flush(attached, Side::Receive);
                None
            }
            _ => None,
        }
    }

    fn start_flush(&self, attached: &Attached<T>, side: Side) {
        let here = match side {
            Side::Send => attached.sends.is_some(),
            Side::Receive => !matches!(attached.receives, Receives::Elsewhere),
        };
        attached.shared.start_flushing(side);
        let cq = if here { self } else { attached.other_cq.as_deref().unwrap_or(self) };
        cq.request_flush(&attached.shared, side);
    }

    /// Has later polls flush what a failed QP's queue holds.
    #[cold]
    pub(super) fn request_flush(&self, qp: &Shared, side: Side) {
        let mut to_flush = lock(&self.to_flush);
        let queue = &mut to_flush[side as usize];
        if queue.back() != Some(&qp.handle) {
            queue.push_back(qp.handle);
        }
        self.flush_wanted.store(true, Release);
    }

    /// Flushes one request, once the real CQEs are used up: sends first, then receives.
    #[cold]
    fn flush(&self, reader: &mut Reader<T>) -> Option<Polled<T>> {
        let mut to_flush = lock(&self.to_flush);
        // The failure may have been seen on another CQ after this ring was found empty.
        if reader.ring.peek().is_some() {
            return None;
        }
        for side in [Side::Send, Side::Receive] {
            let queue = &mut to_flush[side as usize];
            while let Some(handle) = queue.front() {
                let attached = handle.find(side, &mut reader.qps);
                let flushing = attached.filter(|attached| attached.shared.is_flushing(side));
                let polled = flushing.and_then(|attached| match (side, &attached.receives) {
                    (Side::Send, _) => attached.fail_send(Status::Flushed, 0, &*self.device),
                    (_, Receives::Own(_)) => {
                        attached.fail_receive(0, ReceiveStatus::OK, &*self.device)
                    }
                    _ => None,
                });
                if polled.is_some() {
                    return polled;
                }
                queue.pop_front();
            }
        }
        self.flush_wanted.store(false, Release);
        None
    }

    /// Asks for one event on the next completion, or at once if one is unread.
    pub fn arm(&self, solicited_only: bool) {
        let kind =
            if solicited_only { DoorbellType::CQ_ARM_SOLICITED } else { DoorbellType::CQ_ARM_ANY };
        // The lock keeps the index from going stale.
        let reader = self.reader.lock();
        doorbell::deliver(&*self.device, reader.ring.doorbell(kind));
    }

    /// Changes the capacity, keeping every unread completion.
    pub fn resize(&self, capacity: u32) -> Result<()> {
        let (ring, doubled) = allocate(capacity)?;
        let mut reader = self.reader.lock();
        let unread = reader.ring.unread();
        if unread > capacity as usize {
            let reason =
                format!("the CQ holds {unread} completions, so it cannot shrink to {capacity}");
            return Err(Error::Invalid(reason));
        }
        self.device.resize_cq(self.id, ring.clone())?;
        reader.ring.switch_to(ring, doubled, &*self.device);
        reader.capacity = capacity;
        Ok(())
    }

    /// Runs `change` on the table of QPs, with no poll under way.
    pub(super) fn with_qps<R>(&self, change: impl FnOnce(&mut Slab<Attached<T>>) -> R) -> R {
        change(&mut self.reader.lock().qps)
    }

    /// Forgets a stopped QP's completions and requests, and collects their tokens.
    pub(super) fn purge(&self, handle: Handle, tokens: &mut T) {
        let reader = &mut *self.reader.lock();
        let purged = reader.ring.purge(handle.0);
        if let Some(attached) = handle.find_either(&mut reader.qps) {
            attached.empty_into(tokens, &purged);
        }
    }
}

impl<T: Token> Drop for Cq<T> {
    fn drop(&mut self) {
        // Each QP holds a reference, so this fails only in a fork child.
        let _ = self.device.destroy_cq(self.id);
    }
}
