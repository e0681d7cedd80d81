//! The requester's packets.

use super::congestion::{Peer, cost};
use super::exchange::ENVELOPE_BYTES;
use super::send_window::Sent;
use super::{Outbox, SendWindow, Way};
use crate::context::Context;
use crate::links::{Links, Sender};
use crate::port::Destination;
use crate::qp::Qp;
use crate::requester::Stop;
use crate::transport::roce::{Batch, Header, Operation};
use bnxt_re_backend::Key;
use bnxt_re_hw::{AtomicHeader, Psn, RdmaHeader, SendHeader, WqeFlags, WqeType};
use bnxt_re_os::Span;
use std::time::Duration;

/// What one READ request asks for at most. It is a multiple of every MTU, and fits a tag.
const LONGEST_READ: u32 = 60 << 10;

impl Qp {
    /// From now on sends packets.
    pub fn take_off(&mut self, destination: &Destination, links: &mut Links, cx: &mut Context) {
        let alarm =
            Sender::new().with_qp(self.slot | SendWindow::ALARM).with_attempt(cx.next_attempt());
        let peer = match destination.is_remote {
            true => Peer::Host(destination.path.gid),
            false => Peer::ShmRing(links.route(self.peer(), &cx.common).ok()),
        };
        let (way, share) = (Way::new(destination, self.number), cx.congestion.join(peer, alarm));
        self.sq.send_window =
            Some(Box::new(SendWindow::new(way, self.sq.next.route.psn(), alarm, share)));
    }

    /// Adds a packet of this QP's to an outbox that has room, unless `fill` fails.
    #[inline]
    pub fn post_packet<E>(
        &mut self,
        (way, header, length): (Way, &Header, usize),
        outbox: &mut Outbox,
        cx: &mut Context,
        fill: impl FnOnce(&mut Self, Span<'_>, &mut Context) -> Result<(), E>,
    ) -> Result<(), E> {
        let batch = outbox.batch(way, cx);
        batch.push(way.envelope, header, length, |room| fill(self, room.into(), cx))?;
        if cx.is_watched {
            self.spoil(header.operation, way, outbox, cx);
        }
        Ok(())
    }

    /// Adds a packet whose payload is from the WQE at the cursor.
    pub fn post_gathered(
        &mut self,
        packet: (Way, &Header, usize),
        links: &mut Links,
        cx: &mut Context,
    ) -> Result<(), Stop> {
        let outbox = &mut links.wire().outbox;
        if !outbox.has_room() {
            outbox.waiters.push(self.slot);
            return Err(Stop::Handled);
        }
        self.post_packet(packet, outbox, cx, |qp, room, cx| {
            let at = qp.sq.next;
            let wqe = qp.sq.wqe_at(at.wqe.slot()).map_err(|fault| qp.sq.malformed(fault))?;
            if wqe.kind.fetches() { Ok(()) } else { qp.gather(&wqe, at.offset, room, cx) }
        })
    }

    /// Whether a datagram that goes as a packet will find room in its lane. Past half of that,
    /// each waits for the one before to leave the outbox.
    pub fn fits_link(&self, link: u32, links: &mut Links) -> Result<bool, Stop> {
        let is_alone = links.wire().outbox.batches[0].entries.is_empty();
        let ring = &links.outbound[link as usize].ring;
        if ring.is_half_full() && !is_alone {
            links.wire().outbox.waiters.push(self.slot);
            return Err(Stop::Handled);
        }
        Ok(ring.reserve((ENVELOPE_BYTES + Batch::LARGEST) as u32).is_some())
    }

    /// The most bytes that its next packet covers.
    pub fn packet_span(&self, kind: WqeType) -> u32 {
        let mtu = 1 << self.sq.mtu_shift;
        if kind == WqeType::RDMA_READ { LONGEST_READ.min(32 * mtu) } else { mtu }
    }

    /// Sends the next packet of a checked WQE that has `remaining` bytes to go, and gives how
    /// many of them that covers.
    ///
    /// A READ is asked for in parts, since nothing else would keep its answer within the window.
    #[inline(never)]
    pub fn send_packet(
        &mut self,
        wqe: SendHeader,
        remaining: u32,
        links: &mut Links,
        cx: &mut Context,
    ) -> Result<u32, Stop> {
        let (at, rdma) = (self.sq.next, RdmaHeader::from_words(wqe.0));
        let kind = rdma.control.kind;
        let (mtu_shift, span) = (self.sq.mtu_shift, self.packet_span(kind));
        let send_window = self.sq.send_window.as_deref_mut().expect("it has taken off");
        if !send_window.has_room() && send_window.has_asked()
            || kind.fetches() && send_window.fetches() >= self.sq.max_fetches.into()
        {
            return Err(Stop::Wait);
        }
        let mtu = 1 << mtu_shift;
        let cost_of = |bytes: u32, ends_run: bool| {
            cost(bytes, Psn::packets(bytes, mtu_shift), if ends_run { bytes.min(mtu) } else { 0 })
        };
        // A part that is asked for again must end where it did, or the responder would not know it.
        let part = |size: u32| remaining.min(size - at.offset % size);
        let mut bytes = part(span);
        if kind == WqeType::RDMA_READ {
            let is_oversubscribed =
                !cx.congestion.fits_a_turn(&send_window.share, cost_of(bytes, true));
            if send_window.must_read_singly(at.route.psn(), is_oversubscribed) {
                bytes = part(mtu);
            }
        }
        let room = cx.congestion.room(&send_window.share);
        // Another QP may have filled the window before this one could ask for its ACK.
        if room < cost_of(bytes, true) && send_window.has_asked() {
            cx.congestion.wait(&mut send_window.share, &mut cx.timers);
            return Err(Stop::Wait);
        }
        let (outbox, way) = (&mut links.wire().outbox, send_window.way);
        if at.offset == 0 && way.is_remote && outbox.is_in_burst() && send_window.awaits_answer() {
            // It leaves with the rest of the burst, at the next poll or answer.
            outbox
                .waiters
                .extend(Some(self.slot).filter(|slot| !outbox.waiters.ends_with(&[*slot])));
            return Err(Stop::Handled);
        }
        let needs_ack =
            send_window.needs_ack() || room < cost_of(bytes, false) + cost_of(mtu, true);
        let (first, last) = (at.offset == 0, bytes == remaining);
        let may_be_held = cx.is_watched && cx.common.injector.lock().is_capped();
        let mut header = Header {
            address: rdma.address.get(),
            key: Key(rdma.rkey.get()),
            length: remaining,
            immediate: rdma.immediate.get(),
            solicited: last && rdma.control.flags.contains(WqeFlags::SOLICITED),
            ack_request: last || kind.fetches() || needs_ack || may_be_held,
            ..Header::only(Operation::Request(kind), self.peer(), at.route.psn())
        };
        if kind.is_atomic() {
            let AtomicHeader { rkey, address, operand, compare, .. } =
                AtomicHeader::from_words(wqe.0);
            (header.key, header.address, header.operand) =
                (Key(rkey.get()), address.get(), operand.get());
            header.compare = if kind == WqeType::CMP_AND_SWP { compare.get() } else { 0 };
        } else if kind.fetches() {
            (header.address, header.length) =
                (header.address.wrapping_add(at.offset.into()), bytes);
        } else {
            (header.first, header.last) = (first, last);
        }
        let payload = if kind.fetches() { 0 } else { bytes as usize };
        self.post_gathered((way, &header, payload), links, cx)?;

        let tag = self.sq.tag_for(rdma.control, bytes).with_first(first).with_last(last);
        let (packets, cost) = (Psn::packets(bytes, mtu_shift), cost_of(bytes, header.ack_request));
        (self.sq.in_flight, self.sq.next.route) = (self.sq.in_flight + 1, at.route.plus(packets));
        self.sq.fetches += u8::from(first && kind.fetches());
        let epoch = cx.congestion.epoch(&self.send_window().share);
        self.send_window().push(
            Sent { tag, at, packets, cost, epoch },
            header.ack_request,
            &mut cx.congestion,
        );
        self.start_timer(cx);
        Ok(bytes)
    }

    pub(super) fn send_window(&mut self) -> &mut SendWindow {
        self.sq.send_window.as_deref_mut().expect("it has taken off")
    }

    /// Starts the timer for a resend, unless it runs. Answers do not stop it: that would cost a
    /// system call each.
    pub(super) fn start_timer(&mut self, cx: &mut Context) {
        let timeout = self.attributes.timeout.unwrap_or(0);
        let send_window = self.send_window();
        if timeout != 0 && !std::mem::replace(&mut send_window.is_timed, true) {
            send_window.has_got_on = false;
            cx.timers.start(Duration::from_nanos(4096 << timeout), send_window.alarm);
        }
    }
}
