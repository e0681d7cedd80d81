//! Carrying out the faults that hooks ask for: on requests, receives, packets and completions.

use super::requester::Stall;
use super::responder::{Outcome, refuse};
use super::{Context, Qp};
use crate::common::PacketPath;
use crate::hooks::{InjectedError, PacketFault, SendFault};
use crate::links::{Links, Outbox};
use crate::timers::Timer;
use crate::transport::roce::Header;
use crate::transport::shm::{FRAGMENT_BYTES, Fragment, MAX_FRAGMENT_BYTES, Route, Tag};
use bnxt_re_backend::{Cause, CqId, Identity, Refusal, RuleNumber, Transport};
use bnxt_re_hw::{Cqe, RequesterStatus, WqeType};
use bnxt_re_os::{Span, Transfer};
use std::time::{Duration, Instant};

/// How long a reordered packet waits for another to overtake it.
const PACKET_REORDER_WAIT: Duration = Duration::from_millis(1);
/// How long the response to a reordered READ waits for a request to overtake it.
const READ_REORDER_WAIT: Duration = Duration::from_micros(30);
const MAX_HELD_COMPLETIONS: usize = 16;

/// An engine's CQEs that are being delayed, in order.
pub type HeldCompletions = Vec<(CqId, Cqe, bool)>;

/// The faults that a QP has yet to carry out.
#[derive(Default)]
pub struct FaultState {
    /// The index of the first WQE that the hooks have not been asked about. A resend asks no more.
    unasked: Option<u32>,
    /// For the WQE that was last asked about. No other follows it until this is used up.
    send: SendFault,
    /// Whether the fragment at the cursor has been counted against a bandwidth cap.
    is_counted: bool,
    /// The last arriving message that the hooks were asked about, and their answer.
    arrival: Option<Route>,
    receive: Option<InjectedError>,
}

impl FaultState {
    /// Called when the QP leaves RTR or SQE, and so starts sending afresh.
    pub fn restart(&mut self) {
        (self.unasked, self.send, self.arrival) = Default::default();
    }
}

/// What is left of an error after it has acted once.
fn after_one(error: InjectedError) -> Option<InjectedError> {
    match error {
        InjectedError::Rnr(times) => (times > 1).then(|| InjectedError::Rnr(times - 1)),
        status => Some(status),
    }
}

impl Qp {
    fn faults(&mut self) -> &mut FaultState {
        self.fault_state.get_or_insert_default()
    }

    /// Ends the QP's wait for a bandwidth cap or, with `any`, any injected delay.
    pub fn cancel_delay(&mut self, any: bool, links: &mut Links, cx: &mut Context) {
        if self.sq.delayed.is_some() && (std::mem::take(&mut self.faults().is_counted) || any) {
            self.end_delay(links, cx);
        }
    }

    pub(super) fn end_delay(&mut self, links: &mut Links, cx: &mut Context) {
        self.sq.delayed = None;
        self.sq.configure(&self.attributes, self.state);
        self.transmit(links, cx);
    }

    /// Sends nothing for a while.
    fn delay(&mut self, delay: Duration, cx: &mut Context) -> Result<(), Stall> {
        let id = cx.next_id(self.slot);
        (self.sq.delayed, self.sq.open) = (Some(id), false);
        cx.timers.start(delay, Timer::InjectedDelay(id));
        Err(Stall::Handled)
    }

    /// Sends the next fragment, unless a fault delays or fails its request.
    #[cold]
    pub(super) fn send_hooked(&mut self, links: &mut Links, cx: &mut Context) -> Result<(), Stall> {
        self.inject_on_send(links, cx)?;
        let before = self.sq.next.route;
        // valgrind must be told of inline bytes, which only the general path does.
        if bnxt_re_os::valgrind::is_memcheck() || self.send_whole_message(links, cx).is_none() {
            self.send_next(links, cx)?;
        }
        if let Some(faults) = self.fault_state.as_mut().filter(|_| self.sq.next.route != before) {
            faults.is_counted = false;
        }
        Ok(())
    }

    fn inject_on_send(&mut self, links: &mut Links, cx: &mut Context) -> Result<(), Stall> {
        let at = self.sq.next;
        let (true, Ok(wqe)) = (cx.common.is_injecting(), self.sq.wqe_at(at.wqe.slot())) else {
            return Ok(());
        };
        let (kind, length, is_rc) =
            (wqe.kind, wqe.header.length(), self.transport == Transport::Rc);
        let (index, after) = (at.wqe.index(), self.sq.index_after(at.wqe.index()));
        if at.offset == 0 && self.faults().unasked.is_none_or(|first| first == index) {
            let has_reads = self.sq.fetches != 0;
            let fault = cx.common.fault(|hooks| hooks.send_fault(&self.view(), kind, has_reads));
            (self.faults().unasked, self.faults().send) = (Some(after), fault.unwrap_or_default());
        }
        let is_newest = self.faults().unasked == Some(after);
        if is_newest && !self.faults().send.delay.is_zero() {
            let delay = std::mem::take(&mut self.faults().send.delay);
            return self.delay(delay, cx);
        }
        // A rule about packets moves the QP off its link, between two messages.
        if is_rc && at.offset == 0 && self.sq.link.is_some() && cx.common.wants_packets() {
            self.sq.await_responses()?;
            self.sq.link = None;
        }
        let reaches_peer = kind.is_send() || kind.is_write() || kind.fetches();
        if let Some(link) = links.get(self.sq.link).filter(|_| reaches_peer && is_rc) {
            let peer = link.channel.peer;
            if let Some(refusal) = cx.common.link_fault(|| peer) {
                self.sq.await_responses()?;
                self.on_nak(at, refusal, cx);
                return Err(Stall::Handled);
            }
        }
        if let Some(error) = self.faults().send.error.filter(|_| is_newest) {
            return self.inject_error(error, kind, links, cx);
        }
        if reaches_peer && !std::mem::replace(&mut self.faults().is_counted, true) {
            let left = length.saturating_sub(at.offset);
            let bytes = match self.sq.send_window {
                Some(_) => left.min(self.packet_span(kind)),
                None if left <= MAX_FRAGMENT_BYTES => left,
                None => FRAGMENT_BYTES,
            };
            let wait = cx.common.fault(|hooks| hooks.rate_limit(bytes)).unwrap_or_default();
            if !wait.is_zero() {
                return self.delay(wait, cx);
            }
        }
        Ok(())
    }

    /// Fails the request at the cursor in its turn. For a remote error the peer must fail too, so it
    /// is sent an empty fragment that asks for the NAK.
    fn inject_error(
        &mut self,
        error: InjectedError,
        kind: WqeType,
        links: &mut Links,
        cx: &mut Context,
    ) -> Result<(), Stall> {
        self.sq.await_responses()?;
        let (status, rule) = match error {
            InjectedError::Status(status @ RequesterStatus::FLUSHED, rule) => {
                self.fail_fatally(Cause::Injected { status, rule }, cx);
                return Err(Stall::Handled);
            }
            InjectedError::Status(status, rule) if !InjectedError::is_remote(status) => {
                return Err(Cause::Injected { status, rule }.into());
            }
            InjectedError::Status(status, rule) => (status, rule),
            InjectedError::Rnr(_) => (RequesterStatus::RNR_RETRIES_EXCEEDED, RuleNumber(0)),
        };
        if self.sq.link.is_none() && self.sq.send_window.is_none() {
            return self.connect(links, cx).and_then(|()| self.inject_on_send(links, cx));
        }
        let link = links.get(self.sq.link);
        link.as_ref().map(|link| link.ring.reserve(0).ok_or(Stall::Wait)).transpose()?;
        self.faults().send.error = after_one(error);
        let tag = Tag::new().with_kind(kind).with_mtu(self.sq.tag.mtu()).with_first(true);
        let fragment = Fragment {
            tag: tag.with_injected(true).with_after_direct(self.sq.tag.after_direct()),
            route: self.sq.next.route,
            immediate: status.0.into(),
            address: rule.0.into(),
            ..Fragment::default()
        };
        let Some(link) = link else {
            // No RoCE packet can ask for a NAK, so this side alone acts as if it had one.
            self.on_nak(self.sq.next, self.nak_out_of_sequence(&fragment), cx);
            return Err(Stall::Handled);
        };
        self.emit(link, &fragment, self.sq.next, 0);
        link.notify_responder();
        // The NAK opens the queue again, or stops it.
        (self.sq.paused, self.sq.open) = (true, false);
        link.ring.poll_for_responses();
        Err(Stall::Handled)
    }

    /// The NAK for a fragment that is out of sequence, as one that asks for a NAK always is.
    #[cold]
    pub(super) fn nak_out_of_sequence(&self, fragment: &Fragment) -> Refusal {
        match RequesterStatus(fragment.immediate as u8) {
            _ if !fragment.tag.injected() => Refusal::Malformed,
            RequesterStatus::RNR_RETRIES_EXCEEDED => self.not_ready(),
            status => Refusal::Injected { status, rule: RuleNumber(fragment.address as u32) },
        }
    }

    /// Refuses an arriving fragment, if a fault says so.
    pub(super) fn inject_on_arrival(
        &mut self,
        Fragment { tag, route, .. }: Fragment,
        from: Option<Identity>,
        cx: &mut Context,
    ) -> Outcome {
        if !cx.common.is_injecting() {
            return Ok(());
        }
        let (kind, is_ud) = (tag.kind(), tag.datagram());
        let takes_receive = InjectedError::can_hit_receive(kind)
            && (is_ud || if kind.is_send() { tag.first() } else { tag.last() })
            && (is_ud || route == self.rq.expected && !tag.injected())
            && self.check_open(if is_ud { Transport::Ud } else { Transport::Rc }).is_ok();
        // The engine writes the staged CQEs and offers the fragment again. It must count only once.
        if takes_receive && cx.has_staged() {
            return refuse(self.not_ready());
        }
        cx.common.link_fault(|| from).map_or(Ok(()), refuse)?;
        if takes_receive && (self.faults().arrival.replace(route) != Some(route) || is_ud) {
            self.faults().receive = cx.common.fault(|hooks| hooks.receive_fault(&self.view()));
        }
        let Some(error) = self.faults().receive.filter(|_| takes_receive) else { return Ok(()) };
        self.faults().receive = after_one(error);
        let InjectedError::Status(status, rule) = error else { return refuse(self.not_ready()) };
        self.take_receive(cx)?;
        let status = match status {
            RequesterStatus::LOCAL_LENGTH => RequesterStatus::REMOTE_INVALID_REQUEST,
            _ => RequesterStatus::REMOTE_OPERATION,
        };
        refuse(Refusal::Injected { status, rule })
    }

    /// Drops, damages, repeats or holds the packet that it has just put in the outbox.
    #[cold]
    pub(super) fn inject_on_packet(
        &self,
        header: &Header,
        path: PacketPath,
        outbox: &mut Outbox,
        cx: &mut Context,
    ) {
        let fault =
            cx.common.fault(|it| it.packet_fault(&self.view(), header.operation, header.psn));
        let batch = cx.batch(outbox, path);
        let last = batch.entries.last_mut().expect("it has just been added");
        let copy = fault.map(|_| batch.bytes[last.range.clone()].to_vec()).unwrap_or_default();
        match fault {
            None => {}
            Some(PacketFault::Drop) => drop(batch.entries.pop()),
            Some(PacketFault::Corrupt(bit)) => last.damage = Some(bit),
            Some(PacketFault::Duplicate) => _ = batch.push_copy(path.envelope, &copy),
            Some(PacketFault::Reorder) => {
                batch.entries.pop();
                cx.send_held_packet(outbox);
                outbox.held = Some((path, copy));
                return cx.timers.start(PACKET_REORDER_WAIT, Timer::HeldPacket);
            }
        }
        cx.send_held_packet(outbox);
    }

    /// Reads the memory again for a READ that later requests have overtaken. The peer can have
    /// changed the fragment since, so it is checked again.
    pub fn read_again(&self, read: &Fragment, payload: Span<'_>, cx: &mut Context) {
        let (kind, length) = (read.tag.kind(), payload.len() as u32);
        if kind == WqeType::RDMA_READ
            && !read.tag.refused()
            && let Ok(claim) = self.rq.access.claim(kind, (read.key, read.address), length)
        {
            _ = cx.keys.transfer(claim, Some(self.number), 0, Transfer::Read(payload));
        }
    }
}

impl Context {
    /// Sends the packet that was held back for reordering, if any.
    pub fn send_held_packet(&mut self, outbox: &mut Outbox) {
        if let Some((path, packet)) = outbox.held.take() {
            self.batch(outbox, path).push_copy(path.envelope, &packet);
        }
    }

    /// Keeps a CQE for later if the hooks delay it, and says whether they have.
    pub(super) fn hold_completion(&mut self, cq: CqId, cqe: Cqe, solicited: bool) -> bool {
        if self.held.is_empty() {
            match self.common.fault(|hooks| hooks.completion_delay(self.engine)) {
                Some(wait) => self.timers.start(wait, Timer::HeldCompletions),
                None => return false,
            }
        }
        self.held.push((cq, cqe, solicited));
        // An event about a failure must not come before its completions.
        if self.held.len() == MAX_HELD_COMPLETIONS || !self.deferred.is_empty() {
            self.write_held_completions();
        }
        true
    }

    pub fn write_held_completions(&mut self) {
        for (cq, cqe, solicited) in std::mem::take(&mut self.held) {
            self.write_cqe(cq, cqe, solicited);
        }
    }

    /// Whether later requests are to overtake the READ just served. If so, it waits briefly for one.
    #[cold]
    pub fn reorders_read(&self, has_more: impl Fn() -> bool) -> bool {
        let reorders =
            self.common.fault(|it| it.reorders_read(self.engine).then_some(())).is_some();
        let start = Instant::now();
        while reorders && !has_more() && start.elapsed() < READ_REORDER_WAIT {}
        reorders
    }
}
