//! The general path of the requester: turning any send WQE into fragments.

use super::{Stall, list_cause};
use crate::links::{Links, Outbound, Outstanding, SendCursor};
use crate::memory::scatter::{self, Direction};
use crate::qp::{Context, Qp};
use crate::transport::shm::{FRAGMENT_BYTES, Fragment, MAX_FRAGMENT_BYTES, Tag};
use crate::wqe::Wqe;
use bnxt_re_backend::{AsyncEvent, Cause, Key, QpState, Result, Transport, WqeFault};
use bnxt_re_hw::{
    AtomicHeader, BindHeader, Doorbell, MAX_MESSAGE, Psn, RdmaHeader, WqeFlags, WqeType,
};
use bnxt_re_os::Span;

impl Qp {
    /// Takes a send doorbell in any state.
    pub fn ring_send(&mut self, doorbell: Doorbell, links: &mut Links, cx: &mut Context) {
        let announced = self.sq.announce(doorbell.index());
        if self.sq.is_hooked && cx.common.is_observed() {
            self.observe_sends(doorbell, &cx.common);
        }
        match announced {
            Err(fault) => self.fail_fatally(self.sq.malformed(fault), cx),
            Ok(()) if self.sq.open => {
                if self.may_write_cross_memory(links) {
                    self.write_cross_memory(links, cx);
                }
                self.transmit(links, cx);
            }
            // The driver flushes the request, so a thread that waits on the CQ must wake.
            Ok(()) if self.state >= QpState::Sqe => {
                if self.state == QpState::Sqe {
                    self.sq.skip_flushed();
                }
                cx.cqs.with(self.send_cq.0, |cq| cq.wake());
            }
            Ok(()) => {}
        }
    }

    pub fn is_datagram(&self) -> bool {
        self.transport == Transport::Ud
    }

    /// The index of the link that it sends on.
    pub fn link(&self) -> Option<u32> {
        self.sq.link
    }

    /// Whether it is waiting for its link to return responses.
    pub fn awaits_link(&self) -> bool {
        self.sq.waiting
    }

    /// Resumes sending after the link that the QP waited for has returned responses.
    pub fn resume(&mut self, links: &mut Links, cx: &mut Context) {
        self.sq.waiting = false;
        self.transmit(links, cx);
    }

    fn wait_for_link(&mut self, links: &mut Links) {
        if let Some(link) = links.get(self.sq.link)
            && !std::mem::replace(&mut self.sq.waiting, true)
        {
            link.waiters.push_back(self.slot);
            link.ring.poll_for_responses();
        }
    }

    /// Sends until the send queue is empty or the requester stalls.
    #[inline(never)]
    pub(in crate::qp) fn transmit(&mut self, links: &mut Links, cx: &mut Context) {
        while self.sq.has_work() {
            let sent = match self.sq.is_hooked {
                true => self.send_hooked(links, cx),
                false => {
                    self.send_whole_message(links, cx).map_or_else(|| self.send_next(links, cx), Ok)
                }
            };
            if let Err(stall) = sent {
                self.stall(stall, links, cx);
                break;
            }
        }
        if self.sq.draining.is_some() {
            // The end of a drain is an event, even if no request is signalled.
            if self.sq.in_flight != 0 {
                self.wait_for_link(links);
            }
            self.check_drained(cx);
        }
    }

    #[cold]
    fn stall(&mut self, stall: Stall, links: &mut Links, cx: &mut Context) {
        match stall {
            Stall::Handled => {}
            Stall::Fail(cause) if self.sq.is_oldest() => self.fail_send(self.sq.next, *cause, cx),
            // Completions are in order, so a failing WQE is retried once earlier ones finish.
            Stall::Wait | Stall::Fail(_) => self.wait_for_link(links),
        }
    }

    #[cold]
    pub(super) fn check_drained(&mut self, cx: &mut Context) {
        let drained = self.sq.in_flight == 0 && self.sq.open && !self.sq.has_work();
        if drained && self.sq.draining.as_mut().is_some_and(|(_, owed)| std::mem::take(owed)) {
            cx.write_held_completions();
            cx.common.events.push(AsyncEvent::SendQueueDrained(self.number));
        }
    }

    /// Fills `target` from a WQE's data, starting `offset` bytes in.
    #[inline(always)]
    pub(in crate::qp) fn gather(
        &self,
        wqe: &Wqe<'_>,
        offset: u32,
        target: Span<'_>,
        cx: &mut Context,
    ) -> Result<(), Stall> {
        if wqe.is_inline() {
            return wqe
                .copy_inline(offset, target)
                .map_err(|fault| self.sq.malformed(fault).into());
        }
        scatter::copy(Direction::Gather, wqe.entries(), offset, target, self.pd, &mut cx.keys)
            .map_err(|fault| list_cause(self.sq.next.wqe.slot(), fault).into())
    }

    #[inline]
    pub(in crate::qp) fn send_next(
        &mut self,
        links: &mut Links,
        cx: &mut Context,
    ) -> Result<(), Stall> {
        match self.transport {
            Transport::Rc => self.send_fragment(links, cx),
            Transport::Ud => self.send_datagram(links, cx),
        }
    }

    /// Sends one fragment, or carries out one local request.
    #[inline(never)]
    fn send_fragment(&mut self, links: &mut Links, cx: &mut Context) -> Result<(), Stall> {
        let at = self.sq.next;
        let wqe = self.sq.next_wqe()?;
        let (kind, flags, end, length) = (wqe.kind, wqe.flags, wqe.end, wqe.header.length());
        if flags.intersects(WqeFlags::FENCE | WqeFlags::READ_FENCE)
            && at.offset == 0
            && self.sq.in_flight != 0
        {
            return Err(Stall::Wait);
        }
        let mut budget = self.sq.slow_path_budget;
        if !kind.is_send() {
            if !kind.is_write() && !kind.fetches() {
                return self.run_local(cx);
            }
            if kind.fetches() && wqe.is_inline() {
                return Err(self.sq.malformed(WqeFault::Inline(kind)).into());
            }
            if at.offset == 0 && self.sq.in_flight != 0 && self.sq.mapping_for(&wqe).is_some() {
                // A direct request needs an empty link, which a steady stream would never leave.
                let Some(slow_path_budget) = self.sq.slow_path_budget.checked_sub(1) else {
                    return Err(Stall::Wait);
                };
                budget = slow_path_budget;
            }
            if kind.fetches() && at.offset == 0 && self.sq.fetches >= self.sq.max_rd_atomic {
                return Err(Stall::Wait);
            }
        }
        // A program can change a WQE under the cursor, so the length is checked every time.
        if length > MAX_MESSAGE || length < at.offset {
            return Err(Cause::TooLong { length, limit: MAX_MESSAGE }.into());
        }
        let Some(link) = links.get(self.sq.link) else {
            if self.sq.send_window.is_none() {
                return self.connect(links, cx);
            }
            let bytes = self.send_packet(wqe.header, length - at.offset, links, cx)?;
            self.sq.advance(bytes, at.offset + bytes == length, end);
            return Ok(());
        };

        let remaining = length - at.offset;
        let last = remaining <= MAX_FRAGMENT_BYTES;
        let bytes = if last { remaining } else { FRAGMENT_BYTES };
        let payload = link.ring.reserve(bytes).ok_or(Stall::Wait)?;
        let header = RdmaHeader::from_words(wqe.header.0);
        let mut immediate = header.immediate.get();
        let (key, start) = wqe.target();
        let address = start.wrapping_add(at.offset.into());
        if !kind.fetches() {
            self.gather(&wqe, at.offset, payload, cx)?;
        } else {
            if kind.is_atomic() {
                let atomic = AtomicHeader::from_words(wqe.header.0);
                link.ring.set_operands(atomic.operand.get(), atomic.compare.get());
            }
            self.sq.fetches += u8::from(at.offset == 0);
            immediate = Fragment::encode_rd_atomic_depth(self.sq.max_rd_atomic, self.sq.fetches);
            link.ring.poll_for_responses();
        }
        let tag = self.sq.tag_for(header.control, bytes).with_first(at.offset == 0).with_last(last);
        let fragment = Fragment { tag, route: at.route, immediate, key, address, remaining };
        self.sq.slow_path_budget = budget;
        self.emit(link, &fragment, at, Psn::packets(bytes, self.sq.mtu_shift));
        link.notify_responder();
        self.sq.advance(bytes, last, end);
        Ok(())
    }

    /// Sends the fragment whose payload is in place, and moves the cursor's PSN past it.
    #[inline(always)]
    pub(in crate::qp) fn emit(
        &mut self,
        link: &mut Outbound,
        fragment: &Fragment,
        at: SendCursor,
        packets: u32,
    ) {
        self.sq.tag = Tag::from_bits(
            self.sq.tag.into_bits() & !Tag::new().with_after_direct(true).into_bits(),
        );
        self.sq.in_flight += 1;
        self.sq.next.route = at.route.plus(packets);
        link.ring.send(fragment, Outstanding { id: self.sq.id, at });
    }

    /// Carries out a bind or a local invalidate, once all earlier requests have finished.
    #[cold]
    fn run_local(&mut self, cx: &mut Context) -> Result<(), Stall> {
        self.sq.await_responses()?;
        let wqe = self.sq.next_wqe()?;
        let Wqe { header, kind, flags, end, .. } = wqe;
        match kind {
            WqeType::BIND => {
                cx.common.keys_mut().bind(&BindHeader::from_words(header.0), self.number, self.pd)
            }
            WqeType::LOCAL_INV => {
                let key = Key(RdmaHeader::from_words(header.0).immediate.get());
                cx.common.keys_mut().invalidate(key, self.pd, None)
            }
            _ => {
                return Err(self
                    .sq
                    .malformed(WqeFault::Type { kind, transport: self.transport })
                    .into());
            }
        }
        .map_err(Cause::Window)?;
        self.finish_now(flags, end, cx);
        Ok(())
    }
}
