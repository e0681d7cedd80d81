//! Turning send WQEs into fragments.

use super::{Cursor, Stop, list_cause};
use crate::context::Context;
use crate::links::{Links, Note, Outbound};
use crate::qp::Qp;
use crate::scatter::{self, Direction};
use crate::transport::shm::{FRAGMENT_BYTES, Fragment, MAX_FRAGMENT_BYTES, Tag};
use crate::wqe::Wqe;
use bnxt_re_backend::{AsyncEvent, Cause, Key, Result, Transport, WqeFault};
use bnxt_re_hw::{AtomicHeader, BindHeader, MAX_MESSAGE, Psn, RdmaHeader, WqeFlags, WqeType};
use bnxt_re_os::Span;

impl Qp {
    /// Sends as much as it can.
    #[inline(never)]
    pub fn transmit(&mut self, links: &mut Links, cx: &mut Context) {
        while self.sq.has_work() {
            if self
                .send_short(links, |announced, stride| announced >= stride)
                .map(Outbound::announce)
                .is_none()
                && self.send_plain(links, cx).is_none()
                && (self.sq.direct_mappings.is_empty() || self.try_direct(links, cx).is_none())
                && let Err(stop) = match self.sq.is_watched {
                    true => self.send_watched(links, cx),
                    false => self.send_next(links, cx),
                }
            {
                self.stall(stop, links, cx);
                break;
            }
        }
        if self.sq.draining.is_some() {
            // The end of a drain is an event, even if no request is signalled.
            if self.sq.in_flight != 0 {
                links.enqueue(self);
            }
            self.check_drained(cx);
        }
    }

    #[cold]
    fn stall(&mut self, stop: Stop, links: &mut Links, cx: &mut Context) {
        match stop {
            Stop::Handled => {}
            Stop::Fail(cause) if self.sq.is_oldest() => self.fail_send(self.sq.next, *cause, cx),
            // A failure is met again, in its turn, when the answers have come.
            Stop::Wait | Stop::Fail(_) => links.enqueue(self),
        }
    }

    #[cold]
    pub(super) fn check_drained(&mut self, cx: &mut Context) {
        let drained = self.sq.in_flight == 0 && self.sq.open && !self.sq.has_work();
        if drained && self.sq.draining.as_mut().is_some_and(|(_, owed)| std::mem::take(owed)) {
            cx.release_held();
            cx.common.events.push(AsyncEvent::SendQueueDrained(self.number));
        }
    }

    /// Fills `target` from a WQE's data, starting `offset` bytes in.
    #[inline(always)]
    pub fn gather(
        &self,
        wqe: &Wqe<'_>,
        offset: u32,
        target: Span<'_>,
        cx: &mut Context,
    ) -> Result<(), Stop> {
        if wqe.is_inline() {
            return wqe
                .copy_inline(offset, target)
                .map_err(|fault| self.sq.malformed(fault).into());
        }
        scatter::copy(Direction::Gather, wqe.entries(), offset, target, self.pd, &mut cx.keys)
            .map_err(|fault| list_cause(self.sq.next.wqe.slot(), fault).into())
    }

    #[cold]
    fn send_watched(&mut self, links: &mut Links, cx: &mut Context) -> Result<(), Stop> {
        self.apply_faults(links, cx)?;
        let before = self.sq.next.route;
        self.send_next(links, cx)?;
        if self.sq.next.route != before {
            self.on_fragment_sent();
        }
        Ok(())
    }

    #[inline(always)]
    fn send_next(&mut self, links: &mut Links, cx: &mut Context) -> Result<(), Stop> {
        match self.transport {
            Transport::Rc => self.send_fragment(links, cx),
            Transport::Ud => self.send_datagram(links, cx),
        }
    }

    /// Sends one fragment, or does one request that needs none.
    #[inline(never)]
    fn send_fragment(&mut self, links: &mut Links, cx: &mut Context) -> Result<(), Stop> {
        let at = self.sq.next;
        let wqe = self.sq.wqe_at(at.wqe.slot()).map_err(|fault| self.sq.malformed(fault))?;
        let (kind, flags, end, length) = (wqe.kind, wqe.flags, wqe.end, wqe.header.length());
        if flags.intersects(WqeFlags::FENCE | WqeFlags::READ_FENCE)
            && at.offset == 0
            && self.sq.in_flight != 0
        {
            return Err(Stop::Wait);
        }
        let mut detours_left = self.sq.detours;
        if !kind.is_send() {
            if !kind.is_write() && !kind.fetches() {
                return self.run_local(cx);
            }
            if kind.fetches() && wqe.is_inline() {
                return Err(self.sq.malformed(WqeFault::Inline(kind)).into());
            }
            if at.offset == 0 && self.sq.in_flight != 0 && self.sq.mapping_for(wqe.header).is_some()
            {
                // A steady stream would never leave the lane empty, as a grant needs it to be.
                let Some(detours) = self.sq.detours.checked_sub(1) else { return Err(Stop::Wait) };
                detours_left = detours;
            }
            if kind.fetches() && at.offset == 0 && self.sq.fetches >= self.sq.max_fetches {
                return Err(Stop::Wait);
            }
        }
        // A program can change a WQE under the cursor, so the length is checked every time.
        if length > MAX_MESSAGE || length < at.offset {
            return Err(Cause::TooLong { length, limit: MAX_MESSAGE }.into());
        }
        let Some(link) = self.sq.link.and_then(|link| links.outbound.get_mut(link as usize)) else {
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
        let payload = link.ring.reserve(bytes).ok_or(Stop::Wait)?;
        let header = RdmaHeader::from_words(wqe.header.0);
        let mut immediate = header.immediate.get();
        let (mut key, mut address) =
            (header.rkey.get(), header.address.get().wrapping_add(at.offset.into()));
        if !kind.fetches() {
            self.gather(&wqe, at.offset, payload, cx)?;
        } else {
            if kind.is_atomic() {
                let atomic = AtomicHeader::from_words(wqe.header.0);
                (key, address) = (atomic.rkey.get(), atomic.address.get());
                link.ring.set_operands(atomic.operand.get(), atomic.compare.get());
            }
            self.sq.fetches += u8::from(at.offset == 0);
            immediate = Fragment::stating_depth(self.sq.max_fetches, self.sq.fetches);
            link.ring.expect_answers();
        }
        let tag = self.sq.tag_for(header.control, bytes).with_first(at.offset == 0).with_last(last);
        let fragment =
            Fragment { tag, route: at.route, immediate, key: Key(key), address, remaining };
        self.sq.detours = detours_left;
        self.emit(link, &fragment, at, Psn::packets(bytes, self.sq.mtu_shift));
        link.announce();
        self.sq.advance(bytes, last, end);
        Ok(())
    }

    /// Sends the fragment whose payload is in place, and moves the cursor's PSN past it.
    #[inline(always)]
    pub fn emit(&mut self, link: &mut Outbound, fragment: &Fragment, at: Cursor, packets: u32) {
        self.sq.tag = Tag::from_bits(
            self.sq.tag.into_bits() & !Tag::new().with_after_direct(true).into_bits(),
        );
        self.sq.in_flight += 1;
        self.sq.next.route = at.route.plus(packets);
        link.ring.send(fragment, Note { sender: self.sq.sender, at });
    }

    /// Carries out a bind or an invalidation, in its turn.
    #[cold]
    fn run_local(&mut self, cx: &mut Context) -> Result<(), Stop> {
        if self.sq.in_flight != 0 {
            return Err(Stop::Wait);
        }
        let wqe =
            self.sq.wqe_at(self.sq.next.wqe.slot()).map_err(|fault| self.sq.malformed(fault))?;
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
