//! The responder: checks fragments from either transport, carries them out and completes receives.

use super::context::count_traffic;
use super::receive_queue::{Receive, Taken};
use super::roce::PacketResponder;
use super::{Context, Qp, ReceiveReader};
use crate::hooks::Receiver;
use crate::memory::scatter::{self, Direction, ListFault};
use crate::memory::{QpAccess, Region};
use crate::transport::shm::{Fragment, Route};
use bnxt_re_backend::{
    self as backend, Access, AsyncEvent, Cause, Identity, Key, Mtu, NakKind, PdId, QpAttributes,
    QpState, Refusal, Result, SrqId, Transport,
};
use bnxt_re_hw::{
    Cqe, CqeControl, CqeType, Doorbell, MAX_MESSAGE, Psn, RcCqe, ReceiveFlags, ReceiveStatus,
    RequesterStatus, WqeType,
};
use bnxt_re_os::sync::AtomicU64;
use bnxt_re_os::{Atomic, Span, Transfer};
use std::sync::atomic::Ordering::Relaxed;

pub enum ReceiveSource {
    Own(ReceiveReader),
    Shared(SrqId),
}

/// A fragment is accepted, or refused with a NAK. The box keeps the usual result in a register.
pub type Outcome = Result<(), Box<Refusal>>;

#[cold]
pub fn refuse(refusal: Refusal) -> Outcome {
    Err(Box::new(refusal))
}

/// The receiving half of a QP.
pub struct Responder {
    /// The QP numbers and the PSN that the next fragment must have.
    pub expected: Route,
    /// The route of the QP's own next request, as it was at the last receive. A change shows that
    /// the QP has sent since.
    pub route_sent: Route,
    /// The same at the last call of [`Qp::take_has_sent`].
    route_at_ack: Route,
    /// Whether the QP's state and its peer have been checked since its attributes last changed.
    is_validated: bool,
    /// Whether a request has arrived since RESET. The first one raises COMM_EST in RTR.
    established: bool,
    pub access: QpAccess,
    pub mtu: Mtu,
    /// The opcode of the message that has begun and not ended.
    pub in_progress: Option<WqeType>,
    /// Bytes of that message so far.
    offset: u32,
    pub source: ReceiveSource,
    /// Whether `receive` has been taken and not yet completed.
    holds_receive: bool,
    receive: Receive,
    pub packets: Option<Box<PacketResponder>>,
}

impl Responder {
    pub fn new(source: backend::ReceiveSource, pd: PdId) -> Result<Self> {
        Ok(Self {
            expected: Route::new(),
            route_sent: Route::new(),
            route_at_ack: Route::new(),
            is_validated: false,
            established: false,
            access: QpAccess::default(),
            mtu: Mtu::default(),
            in_progress: None,
            offset: 0,
            source: match source {
                backend::ReceiveSource::Own(ring) => {
                    ReceiveSource::Own(ReceiveReader::new(ring, pd)?)
                }
                backend::ReceiveSource::Shared(srq) => ReceiveSource::Shared(srq),
            },
            holds_receive: false,
            receive: Receive::default(),
            packets: None,
        })
    }

    pub fn reset(&mut self) {
        (self.expected, self.established, self.in_progress, self.offset, self.holds_receive) =
            Default::default();
        self.packets = None;
        if let ReceiveSource::Own(reader) = &mut self.source {
            reader.reset();
        }
    }

    pub fn configure(&mut self, pd: PdId, attributes: &QpAttributes) {
        self.is_validated = false;
        self.access = QpAccess::new(pd, attributes);
        self.mtu = attributes.path_mtu.unwrap_or_default();
    }

    /// Whether the responder is between messages, and need check only the next fragment's route.
    #[inline]
    pub fn awaits_message(&self) -> bool {
        self.is_validated && self.in_progress.is_none()
    }

    pub fn is_shared(&self) -> bool {
        matches!(self.source, ReceiveSource::Shared(_))
    }

    /// One past the last receive that has completed, unless they are an SRQ's.
    pub fn finished(&self) -> Option<u16> {
        let ReceiveSource::Own(reader) = &self.source else { return None };
        let entries = reader.capacity() + 1;
        Some(((reader.head() + entries - u32::from(self.holds_receive)) % entries) as u16)
    }
}

/// The CQE of an RC receive that succeeded.
#[inline]
pub fn receive_cqe(handle: u64, tag: u32, flags: ReceiveFlags, length: u32, immediate: u32) -> Cqe {
    let body = RcCqe {
        length: length.into(),
        immediate: immediate.into(),
        handle: handle.into(),
        ..RcCqe::default()
    };
    Cqe {
        body: body.to_words(),
        control: CqeControl::new().with_kind(CqeType::RC_RECEIVE).with_flags(flags).with_tag(tag),
    }
}

/// The operation that an atomic request asks for.
#[inline]
pub fn atomic(kind: WqeType, operand: u64, compare: u64) -> Atomic {
    if kind == WqeType::FETCH_AND_ADD {
        Atomic::Add(operand)
    } else {
        Atomic::Swap { expected: compare, new: operand }
    }
}

impl Qp {
    /// Whether it has sent a request since the last call, as each end of a ping-pong has.
    pub fn take_has_sent(&mut self) -> bool {
        std::mem::replace(&mut self.rq.route_at_ack, self.sq.next.route) != self.sq.next.route
    }

    /// Takes a receive doorbell.
    pub fn ring_receive(&mut self, doorbell: Doorbell, cx: &mut Context) {
        if let ReceiveSource::Own(reader) = &mut self.rq.source {
            reader.ring(doorbell, Receiver::Qp(self.number), &cx.common);
        }
        if self.state == QpState::Error {
            // The driver flushes the receive, so a thread that waits on the CQ must wake.
            cx.cqs.with(self.recv_cq.0, |cq| cq.wake());
        }
    }

    /// The peer's rights for direct access to a region, or `None` if none can be offered now. `mtu`
    /// is that of a fragment just served, and must equal this QP's, or the two ends would count
    /// PSNs differently. Without `mtu`, the QP must be between messages.
    pub fn direct_rights(&self, region: &Region, mtu: Option<u8>) -> Option<Access> {
        let is_ready = mtu.map_or(self.rq.awaits_message(), |mtu| mtu == self.rq.mtu as u8);
        self.rq.access.rights_on(region).filter(|_| is_ready)
    }

    /// Moves the expected PSN past requests that its peer has carried out by direct access.
    pub fn skip_packets(&mut self, packets: u32) {
        self.rq.expected = self.rq.expected.plus(packets);
    }

    /// Takes a fragment from either transport.
    #[inline]
    pub fn on_fragment(
        &mut self,
        fragment: &Fragment,
        payload: Span<'_>,
        operands: &[AtomicU64; 2],
        from: Option<Identity>,
        cx: &mut Context,
    ) -> Outcome {
        match cx.is_hooked {
            true => self.respond_hooked(fragment, payload, operands, from, cx),
            false => self.respond(fragment, payload, operands, cx),
        }
    }

    /// Carries out a fragment. After [`Refusal::NotReady`] the same fragment may arrive again.
    #[inline]
    pub(super) fn respond(
        &mut self,
        fragment: &Fragment,
        payload: Span<'_>,
        operands: &[AtomicU64; 2],
        cx: &mut Context,
    ) -> Outcome {
        let (tag, kind, bytes) =
            (fragment.tag, fragment.tag.kind(), u32::from(fragment.tag.length()));
        if tag.datagram() {
            return self.receive_datagram(*fragment, payload, cx);
        }
        if !self.rq.is_validated
            || fragment.route != self.rq.expected
            || tag.mtu() != self.rq.mtu as u8
        {
            self.validate(*fragment, cx)?;
        }
        let in_sequence = self.rq.in_progress == (!tag.first()).then_some(kind)
            && if tag.last() { bytes == fragment.remaining } else { bytes < fragment.remaining }
            && fragment.remaining <= MAX_MESSAGE - self.rq.offset;
        if !in_sequence {
            return refuse(self.nak_out_of_sequence(fragment));
        }
        if kind.is_send() {
            self.accept_send(fragment, payload, cx)?;
        } else {
            self.accept_one_sided(fragment, payload, operands, cx)?;
        }
        (self.rq.in_progress, self.rq.offset) =
            if tag.last() { (None, 0) } else { (Some(kind), self.rq.offset + bytes) };
        self.rq.expected = fragment.route.plus(Psn::packets(bytes, self.rq.mtu.shift()));
        count_traffic(&mut cx.counters.served, kind, bytes, tag.last().into());
        Ok(())
    }

    /// Whether this QP accepts requests of that transport type in its current state.
    pub(super) fn check_open(&self, transport: Transport) -> Result<(), Refusal> {
        if self.transport != transport {
            return Err(Refusal::Transport(self.transport));
        }
        if !self.view().is_open() {
            return Err(Refusal::State(self.state));
        }
        Ok(())
    }

    #[cold]
    fn validate(
        &mut self,
        Fragment { tag, route, remaining, .. }: Fragment,
        cx: &mut Context,
    ) -> Outcome {
        self.check_open(Transport::Rc)?;
        if route.from() != self.rq.expected.from() {
            return refuse(Refusal::OtherPeer(self.peer()));
        }
        if tag.after_direct() {
            self.rq.expected = route;
        }
        if route != self.rq.expected {
            return refuse(Refusal::Psn {
                expected: self.rq.expected.psn().into_bits(),
                got: route.psn().into_bits(),
            });
        }
        if !std::mem::replace(&mut self.rq.established, true) && self.state == QpState::Rtr {
            cx.common.events.push(AsyncEvent::CommunicationEstablished(self.number));
        }
        self.rq.is_validated = true;
        // As on the wire, different MTUs matter only to a message that is longer than one of them.
        let (own, senders) = (self.rq.mtu.bytes(), 128 << tag.mtu());
        if own != senders && remaining > own.min(senders) {
            return refuse(Refusal::Mtu { own, senders });
        }
        Ok(())
    }

    pub(super) fn not_ready(&self) -> Refusal {
        Refusal::NotReady { timer: self.attributes.min_rnr_timer.unwrap_or(0) }
    }

    /// Takes the next receive, for the message that is arriving.
    #[inline(always)]
    pub(super) fn take_receive(&mut self, cx: &mut Context) -> Outcome {
        let receive = &mut self.rq.receive;
        let taken = match &mut self.rq.source {
            ReceiveSource::Own(reader) => reader.take(receive),
            ReceiveSource::Shared(srq) => take_shared(*srq, receive, cx),
        };
        let Some(taken) = taken else {
            return refuse(self.not_ready());
        };
        self.rq.holds_receive = true;
        if taken { Ok(()) } else { refuse(Refusal::ReceiveMalformed) }
    }

    /// Copies part of a message of `length` bytes into the receive that is held.
    #[inline(always)]
    pub(super) fn fill_receive(
        &self,
        offset: u32,
        part: Span<'_>,
        length: u32,
        cx: &mut Context,
    ) -> Outcome {
        let receive = &self.rq.receive;
        scatter::copy(Direction::Scatter, receive.entries(), offset, part, receive.pd, &mut cx.keys)
            .map_err(|fault| match fault {
                ListFault::Key(refusal) => Box::new(Refusal::ReceiveKey(*refusal)),
                ListFault::Short(_) => {
                    Box::new(Refusal::ReceiveTooShort { length, room: receive.room() })
                }
            })
    }

    #[inline]
    fn accept_send(&mut self, fragment: &Fragment, payload: Span<'_>, cx: &mut Context) -> Outcome {
        let tag = fragment.tag;
        if tag.first() {
            self.take_receive(cx)?;
        }
        self.fill_receive(self.rq.offset, payload, self.rq.offset + fragment.remaining, cx)?;
        if tag.last() {
            let invalidates = tag.kind() == WqeType::SEND_WITH_INV;
            if invalidates {
                self.invalidate_for_peer(Key(fragment.immediate), cx)?;
            }
            let flags = ReceiveFlags::new().with_immediate(tag.kind() == WqeType::SEND_WITH_IMM);
            self.complete_message(fragment, flags.with_invalidated(invalidates), cx);
        }
        Ok(())
    }

    #[cold]
    fn invalidate_for_peer(&self, key: Key, cx: &Context) -> Outcome {
        cx.common
            .keys_mut()
            .invalidate(key, self.pd, Some(self.number))
            .or_else(|refusal| refuse(Refusal::Invalidate(refusal)))
    }

    #[inline]
    pub(super) fn accept_one_sided(
        &mut self,
        fragment: &Fragment,
        payload: Span<'_>,
        operands: &[AtomicU64; 2],
        cx: &mut Context,
    ) -> Outcome {
        let &Fragment { tag, key, address, remaining, .. } = fragment;
        let kind = tag.kind();
        if !(kind.is_write() || kind.fetches())
            || kind.is_atomic() && (remaining != 8 || !tag.last())
        {
            return refuse(Refusal::Malformed);
        }
        let consumes_receive = kind == WqeType::RDMA_WRITE_WITH_IMM && tag.last();
        if consumes_receive {
            self.take_receive(cx)?;
        }
        let claim = self.rq.access.claim(kind, (key, address), remaining)?;
        // A transfer of no bytes is not checked against its rkey. The claim covers the rest of the
        // message, so a WRITE that overruns its region writes nothing.
        if remaining != 0 {
            let [operand, compare] = operands;
            let transfer = match kind {
                _ if kind.is_write() && tag.last() => Transfer::OrderedWrite(payload),
                _ if kind.is_write() => Transfer::Write(payload),
                WqeType::RDMA_READ => Transfer::Read(payload),
                _ => Transfer::Atomic(atomic(kind, operand.load(Relaxed), compare.load(Relaxed))),
            };
            match cx.keys.transfer(claim, Some(self.number), 0, transfer) {
                Ok(Some(before)) if kind.is_atomic() => operand.store(before, Relaxed),
                Ok(Some(_)) => {}
                Ok(None) => return refuse(Refusal::Misaligned { address }),
                Err(refusal) => return refuse(Refusal::Key(*refusal)),
            }
        }
        if consumes_receive {
            self.complete_message(
                fragment,
                ReceiveFlags::new().with_immediate(true).with_rdma_write(true),
                cx,
            );
        }
        Ok(())
    }

    #[inline]
    fn complete_message(&mut self, last: &Fragment, flags: ReceiveFlags, cx: &mut Context) {
        self.rq.holds_receive = false;
        let (flags, length) =
            (flags.with_shared(self.rq.is_shared()), self.rq.offset + last.remaining);
        let cqe = receive_cqe(self.handle, self.rq.receive.tag, flags, length, last.immediate);
        cx.stage(self.recv_cq, cqe, last.tag.solicited());
    }

    /// Gives up the receive that is held, and builds the control word of its CQE.
    #[inline]
    pub(super) fn release_receive(&mut self, kind: CqeType, flags: ReceiveFlags) -> CqeControl {
        self.rq.holds_receive = false;
        let flags = flags.with_shared(self.rq.is_shared());
        CqeControl::new().with_kind(kind).with_flags(flags).with_tag(self.rq.receive.tag)
    }

    /// The CQE that fails the receive that is held.
    pub(super) fn fail_receive(&mut self, status: ReceiveStatus) -> Cqe {
        let kind =
            if self.transport == Transport::Rc { CqeType::RC_RECEIVE } else { CqeType::UD_RECEIVE };
        let body = RcCqe { handle: self.handle.into(), ..RcCqe::default() };
        Cqe {
            body: body.to_words(),
            control: self.release_receive(kind, ReceiveFlags::new()).with_status(status.0),
        }
    }

    /// An SRQ is never flushed, so a QP that stops in mid-message must flush the receive that it
    /// holds.
    pub(super) fn return_shared_receive(&mut self, cx: &mut Context) {
        if self.rq.holds_receive && self.rq.is_shared() {
            let cqe = self.fail_receive(ReceiveStatus::FLUSHED);
            cx.complete(self.recv_cq, cqe, true);
        }
    }

    /// Acts on having refused a fragment.
    #[cold]
    pub fn on_refused(&mut self, fragment: Fragment, refusal: Refusal, cx: &mut Context) {
        match fragment.tag.datagram() {
            true => self.on_datagram_refused(fragment, refusal, cx),
            false => self.on_nak_sent(fragment, refusal, cx),
        }
    }

    /// A fatal NAK stops the responder too, and fails the receive that it holds.
    pub(super) fn on_nak_sent(&mut self, fragment: Fragment, refusal: Refusal, cx: &mut Context) {
        let NakKind::Fatal(status) = NakKind::from(&refusal) else {
            cx.counters.rnr_naks_sent += u64::from(matches!(refusal, Refusal::NotReady { .. }));
            return;
        };
        if self.check_open(self.transport).is_err() {
            return;
        }
        let (peer, request) =
            (self.attributes.dest_qp.unwrap_or(fragment.sender().0), fragment.tag.kind());
        let cause = self.record_failure(Cause::RefusedRequest { peer, request, refusal }, cx);
        self.stop(cause.clone(), cx);
        if self.rq.holds_receive {
            let status = match refusal {
                _ if refusal.is_length_error() => ReceiveStatus::LOCAL_LENGTH,
                Refusal::ReceiveKey(_) | Refusal::Injected { .. } => {
                    ReceiveStatus::LOCAL_PROTECTION
                }
                Refusal::ReceiveMalformed => ReceiveStatus::LOCAL_QP_OPERATION,
                Refusal::Invalidate(_) => ReceiveStatus::MEMORY_MANAGEMENT,
                Refusal::Key(_) | Refusal::QpAccess(_) => ReceiveStatus::LOCAL_ACCESS,
                _ => ReceiveStatus::REMOTE_INVALID_REQUEST,
            };
            self.explain_receive(status.into(), &cause, &cx.common);
            let cqe = self.fail_receive(status);
            cx.stage(self.recv_cq, cqe, true);
        } else if status == RequesterStatus::REMOTE_ACCESS {
            self.explain_event("QP_ACCESS_ERR", &cause, &cx.common);
            cx.common.events.push(AsyncEvent::QpAccessError(self.number));
        } else {
            self.explain_event("QP_REQ_ERR", &cause, &cx.common);
            cx.common.events.push(AsyncEvent::QpRequestError(self.number));
        }
    }
}

#[inline(never)]
fn take_shared(srq: SrqId, receive: &mut Receive, cx: &mut Context) -> Taken {
    let (taken, passed_limit) = cx.srqs.with(srq.0, |reader| {
        let taken = reader.take(receive);
        (taken, taken.is_some() && reader.passed_limit())
    })?;
    if passed_limit {
        cx.common.events.push(AsyncEvent::SrqLimitReached(srq));
    }
    taken
}
