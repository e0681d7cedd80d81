//! Completion queues: polling, flushing, arming and resizing.

use super::cq_ring::{self, CqRing};
use super::handle::{QpHandle, QpTable};
use super::raw::DeviceRef;
use super::retire::QpEntry;
use super::shared::QpShared;
use super::{Polled, Status, Token, success};
use bnxt_re_backend::{
    Attempt, Backend, CqId, CqSpec, CqUsage, Error, Progress, Result, Side, check_cq_size,
};
use bnxt_re_hw::{
    Cqe, CqeType, Depths, DoorbellType, MAX_CQE, ReceiveStatus, RequesterCqe, RequesterStatus,
    cq_request,
};
use bnxt_re_os::sync::{AtomicBool, Mutex, lock};
use bnxt_re_os::{Barrier, BiasedLock, Words};
use std::collections::VecDeque;
use std::convert::identity;
use std::hint::cold_path;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Release};

/// A completion queue. Any thread may poll it. Its lock is biased, so a thread that polls it
/// repeatedly needs no atomic read-modify-write.
pub struct Cq<T: Token> {
    reader: BiasedLock<Reader<T>>,
    /// Whether `to_flush` may hold something.
    flush_wanted: AtomicBool,
    /// The handles of QPs with requests to flush: sends, then receives.
    to_flush: Mutex<[VecDeque<QpHandle>; 2]>,
    id: CqId,
    device: DeviceRef,
}

struct Reader<T: Token> {
    ring: CqRing,
    qps: QpTable<T>,
}

/// The result of [`Cq::poll_fast`].
pub enum FastPoll<R> {
    /// A completion was delivered, and this is what the sink returned.
    Found(R),
    /// The ring is empty. [`Cq::progress`] may add to it.
    Empty,
    /// The slow path is needed: call [`Cq::poll_one_into`].
    Other,
}

/// Maps a ring for `capacity` completions, and says whether it has twice that many entries.
fn allocate(capacity: u32) -> Result<(Words, bool)> {
    check_cq_size(capacity, MAX_CQE)?;
    let (request, doubled) = cq_request(capacity);
    Ok((cq_ring::map(Depths::Exact.entries(request))?, doubled))
}

#[inline]
fn is_good_receive(Cqe { control, .. }: &Cqe) -> bool {
    control.is_successful(CqeType::RC_RECEIVE) || control.is_successful(CqeType::UD_RECEIVE)
}

impl<T: Token> Cq<T> {
    /// Creates a CQ that holds `capacity` completions.
    pub fn create(device: Arc<dyn Backend>, capacity: u32) -> Result<Self> {
        let refused = |error| Attempt::of("create_cq").refused(error, &*device);
        let (ring, doubled) = allocate(capacity).map_err(refused)?;
        let spec = CqSpec { ring, registers: Arc::default() };
        let id = device.create_cq(spec.clone())?;
        let device = DeviceRef::new(device);
        let usage = Arc::new(CqUsage::default());
        usage.set_capacity(capacity);
        device.share_cq_usage(id, usage.clone());
        let ring = CqRing::new(id, spec, doubled, usage, device.clone());
        let reader = Reader { ring, qps: QpTable::default() };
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
    pub fn device(&self) -> &Arc<dyn Backend> {
        self.device.owner()
    }

    /// How many completions it holds.
    pub fn capacity(&self) -> u32 {
        self.reader.lock().ring.usage.capacity()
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

    /// Passes the next completion to `sink`, which must not use this CQ.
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
                // A return value would force the fast path's result into memory as well.
                let mut polled = None;
                self.poll_slow(&mut polled);
                polled.take().map(&mut sink)
            },
        )
    }

    /// The fast path of a poll alone. It makes no call, so its caller needs no stack frame.
    #[inline(always)]
    pub fn poll_fast<R>(&self, sink: &mut impl FnMut(Polled<T>) -> R) -> FastPoll<R> {
        match self.reader.lock_as_bias_owner() {
            Some(mut reader) => self.next_fast(&mut reader, sink),
            None => FastPoll::Other,
        }
    }

    /// Lets the device run, as a poll does when it finds nothing.
    #[inline]
    pub fn progress(&self) -> Progress {
        self.device.progress(self.id)
    }

    /// Passes up to `max` completions to `sink` and returns their number, as `ibv_poll_cq` does.
    /// `sink` must not use this CQ.
    #[inline(always)]
    pub fn poll_cq(&self, max: usize, mut sink: impl FnMut(Polled<T>)) -> Result<usize> {
        let count = self.read_or_progress(
            #[inline(always)]
            || {
                let (reader, mut count) = (&mut *self.reader.lock_unless_inherited()?, 0);
                while count < max {
                    match self.next_fast(reader, &mut sink) {
                        FastPoll::Found(()) => {}
                        FastPoll::Empty => break,
                        // SRQ and UD receives are common enough to handle inline.
                        FastPoll::Other => {
                            if let Some(cqe) = reader.ring.peek().filter(is_good_receive)
                                && let Some(polled) =
                                    success::receive_slow(&mut reader.qps, cqe, &mut reader.ring)
                            {
                                sink(polled);
                            } else if let Some(polled) = self.next_slow(reader) {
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
    fn poll_slow(&self, polled: &mut Option<Polled<T>>) {
        if let Some(mut reader) = self.reader.lock_unless_inherited() {
            *polled = self.next_slow(&mut reader);
            reader.ring.finish();
        }
    }

    /// Delivers the next completion if it is a successful signalled send, or a successful receive
    /// on an RC QP's own queue.
    #[inline(always)]
    fn next_fast<R>(
        &self,
        reader: &mut Reader<T>,
        deliver: &mut impl FnMut(Polled<T>) -> R,
    ) -> FastPoll<R> {
        match reader.ring.peek_connected() {
            None if !self.flush_wanted.load(Acquire) => return FastPoll::Empty,
            Some((cqe, head)) if cqe.control.is_successful(CqeType::REQUESTER) => {
                if let Some(polled) = success::send_fast(&mut reader.qps, cqe, head) {
                    return FastPoll::Found(deliver(polled));
                }
            }
            Some((cqe, head)) if cqe.control.is_successful(CqeType::RC_RECEIVE) => {
                if let Some(polled) = success::receive_fast(&mut reader.qps, cqe, head) {
                    return FastPoll::Found(deliver(polled));
                }
            }
            _ => {}
        }
        cold_path();
        FastPoll::Other
    }

    #[inline(never)]
    fn next_slow(&self, reader: &mut Reader<T>) -> Option<Polled<T>> {
        loop {
            let polled = match reader.ring.peek() {
                None if !self.flush_wanted.load(Acquire) => return None,
                None => self.flush(reader),
                Some(cqe) if cqe.control.is_successful(CqeType::REQUESTER) => {
                    success::send_slow(&mut reader.qps, cqe, &mut reader.ring)
                }
                Some(cqe) if is_good_receive(&cqe) => {
                    success::receive_slow(&mut reader.qps, cqe, &mut reader.ring)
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
            (QpHandle(cqe.handle()), cqe.control.kind(), cqe.control.status());
        let Some(entry) = reader.qps.find_either(handle) else {
            reader.ring.consume(cqe);
            return None;
        };
        // Sends before the one that failed have succeeded, and are retired first.
        let index = RequesterCqe::from_words(cqe.body).index.get();
        if kind == CqeType::REQUESTER && entry.blames_later(index)
            || kind == CqeType::TERMINAL && entry.finished_before(index)
        {
            return entry.retire_send();
        }
        reader.ring.consume(cqe);
        match kind {
            CqeType::REQUESTER => {
                self.start_flush(entry, Side::Send);
                entry.fail_send(RequesterStatus(status).into(), status, &*self.device)
            }
            CqeType::RC_RECEIVE | CqeType::UD_RECEIVE => {
                let status = ReceiveStatus(status);
                // A datagram that is too long fails its receive, but not the QP.
                if (kind, status) != (CqeType::UD_RECEIVE, ReceiveStatus::LOCAL_LENGTH) {
                    self.start_flush(entry, Side::Receive);
                }
                entry.fail_receive(cqe.control.tag(), status, &*self.device)
            }
            CqeType::TERMINAL => {
                self.start_flush(entry, Side::Send);
                self.start_flush(entry, Side::Receive);
                None
            }
            _ => None,
        }
    }

    fn start_flush(&self, entry: &QpEntry<T>, side: Side) {
        entry.shared.start_flushing(side);
        let cq = entry.other_cq[side as usize].as_deref().unwrap_or(self);
        cq.flush_if_failed(&entry.shared, side);
    }

    /// If this side of the QP has failed, schedules the flush of its requests and returns `true`.
    #[cold]
    #[inline(never)]
    pub(super) fn flush_if_failed(&self, qp: &QpShared, side: Side) -> bool {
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
                let entry = reader.qps.find(handle, side);
                let flushing = entry.filter(|entry| entry.shared.is_flushing(side));
                let polled = flushing.and_then(|entry| match (side, &entry.srq) {
                    (Side::Send, _) => entry.fail_send(Status::Flushed, 0, &*self.device),
                    (_, None) => entry.fail_receive(0, ReceiveStatus::OK, &*self.device),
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
    /// over a resize. If there are any, this returns `true` and the caller must raise the event.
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
        reader.ring.usage.set_capacity(capacity);
        Ok(())
    }

    /// Runs `change` on the table of QPs, with no poll under way.
    pub(super) fn with_qps<R>(&self, change: impl FnOnce(&mut QpTable<T>) -> R) -> R {
        change(&mut self.reader.lock().qps)
    }

    /// Discards a stopped QP's completions and requests, and collects their tokens.
    pub(super) fn purge(&self, handle: QpHandle, tokens: &mut T) {
        let reader = &mut *self.reader.lock();
        let purged = reader.ring.purge(handle.0);
        if let Some(entry) = reader.qps.find_either(handle) {
            entry.empty_into(tokens, &purged);
        }
    }
}

impl<T: Token> Drop for Cq<T> {
    fn drop(&mut self) {
        // Each QP holds a reference, so this fails only in a fork child.
        let _ = self.device.destroy_cq(self.id);
    }
}
