//! Completion queues: polling, flushing, arming and resizing.

use super::cq_ring::{self, CqRing};
use super::handle::{Handle, Table};
use super::raw::Device;
use super::retire::Attached;
use super::shared::Shared;
use super::{Polled, Status, Token, success};
use bnxt_re_backend::{
    Attempt, Backend, CqId, CqSpec, Error, Fill, Progress, Result, Side, check_cq_size,
};
use bnxt_re_hw::{
    Cqe, CqeType, Depths, DoorbellType, ReceiveStatus, RequesterCqe, RequesterStatus, cq_request,
};
use bnxt_re_os::sync::{AtomicBool, Mutex, lock};
use bnxt_re_os::{Barrier, BiasedLock, Words};
use std::collections::VecDeque;
use std::convert::identity;
use std::hint::cold_path;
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
    device: Device,
}

struct Reader<T: Token> {
    ring: CqRing,
    qps: Table<T>,
    capacity: u32,
}

/// What the quick part of a poll came upon.
pub enum FastPoll<R> {
    /// A completion, which it has delivered.
    Found(R),
    /// Nothing, though the device may have more once it has run.
    Empty,
    /// Something that it has left for the rest.
    Other,
}

/// A ring for `capacity` completions, and whether it is doubled.
fn allocate(capacity: u32) -> Result<(Words, bool)> {
    check_cq_size(capacity)?;
    let (request, doubled) = cq_request(capacity);
    Ok((cq_ring::map(Depths::Exact.entries(request))?, doubled))
}

#[inline(always)]
fn is_good_receive(Cqe { control, .. }: &Cqe) -> bool {
    control.is_successful(CqeType::RC_RECEIVE) || control.is_successful(CqeType::UD_RECEIVE)
}

impl<T: Token> Cq<T> {
    /// Creates a queue that holds `capacity` completions.
    pub fn create(device: Arc<dyn Backend>, capacity: u32) -> Result<Self> {
        let refused = |error| Attempt::of("create_cq").refused(error, &*device);
        let (ring, doubled) = allocate(capacity).map_err(refused)?;
        let spec = CqSpec { ring, registers: Arc::default() };
        let id = device.create_cq(spec.clone())?;
        let device = Device::new(device);
        let ring = CqRing::new(id, spec, doubled, device.clone());
        let reader = Reader { ring, qps: Table::default(), capacity };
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
    pub fn device(&self) -> &Arc<dyn Backend> {
        self.device.owner()
    }

    /// How many completions it holds.
    pub fn capacity(&self) -> u32 {
        self.reader.lock().capacity
    }

    /// Its unread CQEs, unless another thread has its lock.
    pub(super) fn try_fill(&self) -> Option<Fill> {
        let reader = self.reader.try_lock()?;
        Some(Fill { used: reader.ring.unread() as u32, size: reader.capacity })
    }

    /// The CQEs, and the index of the next unread one, for inspection.
    pub fn ring(&self) -> (Words, u32) {
        let reader = self.reader.lock();
        (reader.ring.words().clone(), reader.ring.head().index())
    }

    /// Takes the next completion.
    #[inline(always)]
    pub fn poll_one(&self) -> Result<Option<Polled<T>>> {
        self.poll_one_into(identity)
    }

    /// Gives `sink` the next completion. It must not use this CQ.
    #[inline(always)]
    pub fn poll_one_into<R>(&self, mut sink: impl FnMut(Polled<T>) -> R) -> Result<Option<R>> {
        self.read_or_progress(
            #[inline(always)]
            || {
                match self.poll_fast(&mut sink) {
                    FastPoll::Found(found) => return Some(found),
                    FastPoll::Empty => return None,
                    FastPoll::Other => {}
                }
                // Returning it would put the quick path's result in memory as well.
                let mut polled = None;
                self.poll_any(&mut polled);
                polled.take().map(&mut sink)
            },
        )
    }

    /// The part of a poll that makes no call, for a caller that must keep its own frame small.
    #[inline(always)]
    pub fn poll_fast<R>(&self, sink: &mut impl FnMut(Polled<T>) -> R) -> FastPoll<R> {
        match self.reader.lock_as_bias_owner() {
            Some(mut reader) => self.next_usual(&mut reader, sink),
            None => FastPoll::Other,
        }
    }

    /// Lets the device run, as a poll does when it finds nothing.
    #[inline(always)]
    pub fn progress(&self) -> Progress {
        self.device.progress(self.id)
    }

    /// Gives `sink` up to `max` completions, and says how many. It must not use this CQ.
    #[inline(always)]
    pub fn poll_cq(&self, max: usize, mut sink: impl FnMut(Polled<T>)) -> Result<usize> {
        let count = self.read_or_progress(
            #[inline(always)]
            || {
                let (reader, mut count) = (&mut *self.reader.lock_unless_inherited()?, 0);
                while count < max {
                    match self.next_usual(reader, &mut sink) {
                        FastPoll::Found(()) => {}
                        FastPoll::Empty => break,
                        // An SRQ's or a datagram's receive need not come back through a call.
                        FastPoll::Other => {
                            if let Some(cqe) = reader.ring.peek().filter(is_good_receive)
                                && let Some(polled) =
                                    success::any_receive(&mut reader.qps, cqe, &mut reader.ring)
                            {
                                sink(polled);
                            } else if let Some(polled) = self.next_of_any_kind(reader) {
                                sink(polled);
                            } else {
                                break;
                            }
                        }
                    }
                    count += 1;
                }
                reader.ring.finish();
                (count != 0).then_some(count)
            },
        );
        Ok(count?.unwrap_or(0))
    }

    /// Reads the ring and, if that gives nothing, lets the device run and reads it again.
    #[inline(always)]
    fn read_or_progress<R>(&self, mut read: impl FnMut() -> Option<R>) -> Result<Option<R>> {
        if let Some(found) = read() {
            return Ok(Some(found));
        }
        match self.progress() {
            Progress::Idle => Ok(None),
            Progress::Moved => Ok(read()),
            Progress::Stopped => {
                cold_path();
                self.device.check_cq(self.id)?;
                Ok(None)
            }
        }
    }

    #[cold]
    #[inline(never)]
    fn poll_any(&self, polled: &mut Option<Polled<T>>) {
        if let Some(mut reader) = self.reader.lock_unless_inherited() {
            *polled = self.next_of_any_kind(&mut reader);
            reader.ring.finish();
        }
    }

    /// Delivers the next completion if it is of the two commonest kinds, which need no call.
    #[inline(always)]
    fn next_usual<R>(
        &self,
        reader: &mut Reader<T>,
        deliver: &mut impl FnMut(Polled<T>) -> R,
    ) -> FastPoll<R> {
        match reader.ring.peek_connected() {
            None if !self.flush_wanted.load(Acquire) => return FastPoll::Empty,
            Some((cqe, place)) if cqe.control.is_successful(CqeType::REQUESTER) => {
                if let Some(polled) = success::quick_send(&mut reader.qps, cqe, place) {
                    return FastPoll::Found(deliver(polled));
                }
            }
            Some((cqe, place)) if cqe.control.is_successful(CqeType::RC_RECEIVE) => {
                if let Some(polled) = success::quick_receive(&mut reader.qps, cqe, place) {
                    return FastPoll::Found(deliver(polled));
                }
            }
            _ => {}
        }
        cold_path();
        FastPoll::Other
    }

    #[inline(never)]
    fn next_of_any_kind(&self, reader: &mut Reader<T>) -> Option<Polled<T>> {
        loop {
            let polled = match reader.ring.peek() {
                None if !self.flush_wanted.load(Acquire) => return None,
                None => self.flush(reader),
                Some(cqe) if cqe.control.is_successful(CqeType::REQUESTER) => {
                    success::any_send(&mut reader.qps, cqe, &mut reader.ring)
                }
                Some(cqe) if is_good_receive(&cqe) => {
                    success::any_receive(&mut reader.qps, cqe, &mut reader.ring)
                }
                Some(cqe) => self.on_failure(reader, cqe),
            };
            if polled.is_some() {
                return polled;
            }
        }
    }

    #[cold]
    fn on_failure(&self, reader: &mut Reader<T>, cqe: Cqe) -> Option<Polled<T>> {
        let (handle, kind, status) =
            (Handle(cqe.handle()), cqe.control.kind(), cqe.control.status());
        let Some(attached) = reader.qps.find_either(handle) else {
            reader.ring.consume();
            return None;
        };
        // Sends before the one that failed have succeeded, and are retired first.
        let index = RequesterCqe::from_words(cqe.body).index.get();
        if kind == CqeType::REQUESTER && attached.blames_later(index)
            || kind == CqeType::TERMINAL && attached.finished_before(index)
        {
            return attached.retire_send();
        }
        reader.ring.consume();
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
        attached.shared.start_flushing(side);
        let cq = attached.other_cq[side as usize].as_deref().unwrap_or(self);
        cq.flush_if_failed(&attached.shared, side);
    }

    /// If this side of the QP has failed, has later polls flush what it holds, and says so.
    #[cold]
    #[inline(never)]
    pub(super) fn flush_if_failed(&self, qp: &Shared, side: Side) -> bool {
        if !qp.is_flushing(side) {
            return false;
        }
        let mut to_flush = lock(&self.to_flush);
        let queue = &mut to_flush[side as usize];
        if queue.back() != Some(&qp.handle) {
            queue.push_back(qp.handle);
        }
        self.flush_wanted.store(true, Release);
        true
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
            while let Some(&handle) = queue.front() {
                let attached = reader.qps.find(handle, side);
                let flushing = attached.filter(|attached| attached.shared.is_flushing(side));
                let polled = flushing.and_then(|attached| match (side, &attached.srq) {
                    (Side::Send, _) => attached.fail_send(Status::Flushed, 0, &*self.device),
                    (_, None) => attached.fail_receive(0, ReceiveStatus::OK, &*self.device),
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

    /// Asks for one event on the next completion, or at once if one is unread. A lone
    /// completion that raised the last event raises none at the next arming.
    ///
    /// The device cannot see completions that the driver holds: flushes, and those carried
    /// over a resize. If there are any, this gives `true` and the caller must raise the event.
    pub fn arm(&self, solicited_only: bool) -> bool {
        let kind =
            if solicited_only { DoorbellType::CQ_ARM_SOLICITED } else { DoorbellType::CQ_ARM_ANY };
        // The lock keeps the index from going stale.
        let reader = self.reader.lock();
        reader.ring.signal(kind);
        self.flush_wanted.load(Acquire) || !solicited_only && reader.ring.has_carried()
    }

    /// Changes the capacity, keeping every unread completion.
    pub fn resize(&self, capacity: u32) -> Result<()> {
        let refused = |error| Attempt::of("resize_cq").on(self.id).refused(error, &*self.device);
        let (ring, doubled) = allocate(capacity).map_err(refused)?;
        let mut reader = self.reader.lock();
        let unread = reader.ring.unread();
        if unread > capacity as usize {
            let reason =
                format!("the CQ holds {unread} completions, so it cannot shrink to {capacity}");
            return Err(refused(Error::Invalid(reason)));
        }
        reader.ring.switch_to(ring, doubled)?;
        reader.capacity = capacity;
        Ok(())
    }

    /// Runs `change` on the table of QPs, with no poll under way.
    pub(super) fn with_qps<R>(&self, change: impl FnOnce(&mut Table<T>) -> R) -> R {
        change(&mut self.reader.lock().qps)
    }

    /// Forgets a stopped QP's completions and requests, and collects their tokens.
    pub(super) fn purge(&self, handle: Handle, tokens: &mut T) {
        let reader = &mut *self.reader.lock();
        let purged = reader.ring.purge(handle.0);
        if let Some(attached) = reader.qps.find_either(handle) {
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
