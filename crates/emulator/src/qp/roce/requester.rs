//! Turning send WQEs into packets, within the send window and the congestion window.

use super::SendWindow;
use super::send_window::{HALF, Sent};
use crate::common::{Destination, PacketPath};
use crate::links::congestion::{Peer, Turn, WindowId, cost};
use crate::links::{ENVELOPE_BYTES, Links};
use crate::qp::requester::Stall;
use crate::qp::{Context, Qp};
use crate::timers::{RequesterId, Timer};
use crate::transport::roce::{Batch, Header, Operation};
use bnxt_re_backend::Key;
use bnxt_re_hw::{AtomicHeader, Psn, RdmaHeader, SendHeader, WqeFlags, WqeType};

/// What one READ request asks for at most. It is a multiple of every MTU, and fits a tag.
const LONGEST_READ: u32 = 60 << 10;

impl Qp {
    /// From now on sends packets.
    pub(in crate::qp) fn use_packets(
        &mut self,
        destination: &Destination,
        links: &mut Links,
        cx: &mut Context,
    ) {
        let id = cx.next_id(self.slot);
        let peer = match destination.is_remote {
            true => Peer::Host(destination.path.gid),
            false => Peer::ShmRing(links.route(self.peer(), &cx.common).ok()),
        };
        let (path, share) =
            (PacketPath::new(destination, self.number), cx.congestion.join(peer, id));
        self.sq.send_window =
            Some(Box::new(SendWindow::new(path, self.sq.next.route.psn(), id, share)));
    }

    /// Adds a packet whose payload is from the WQE at the cursor.
    pub(in crate::qp) fn post_gathered(
        &mut self,
        packet: (PacketPath, &Header, usize),
        links: &mut Links,
        cx: &mut Context,
    ) -> Result<(), Stall> {
        let outbox = &mut links.wire().outbox;
        if !outbox.has_room() {
            outbox.waiters.push(self.slot);
            return Err(Stall::Handled);
        }
        self.post_packet(packet, outbox, cx, |qp, room, cx| {
            let (at, wqe) = (qp.sq.next, qp.sq.next_wqe()?);
            if wqe.kind.fetches() { Ok(()) } else { qp.gather(&wqe, at.offset, room, cx) }
        })
    }

    /// Whether a datagram that is sent as a packet will find room in its link. Once that is half
    /// full, each waits for the one before to leave the outbox.
    pub(in crate::qp) fn fits_link(&self, link: u32, links: &mut Links) -> Result<bool, Stall> {
        let is_only_busy_qp = links.wire().outbox.batches[0].entries.is_empty();
        let ring = &links.outbound[link as usize].ring;
        if ring.is_half_full() && !is_only_busy_qp {
            links.wire().outbox.waiters.push(self.slot);
            return Err(Stall::Handled);
        }
        Ok(ring.reserve((ENVELOPE_BYTES + Batch::LARGEST) as u32).is_some())
    }

    /// The most bytes that its next packet covers.
    pub(in crate::qp) fn packet_span(&self, kind: WqeType) -> u32 {
        let mtu = 1 << self.sq.mtu_shift;
        if kind == WqeType::RDMA_READ { LONGEST_READ.min(32 * mtu) } else { mtu }
    }

    /// Sends the next packet of a checked WQE that has `remaining` bytes to go, and gives how many
    /// of them that packet covers.
    ///
    /// A READ is requested in parts, since nothing else would keep its response within the window.
    #[inline(never)]
    pub(in crate::qp) fn send_packet(
        &mut self,
        wqe: SendHeader,
        remaining: u32,
        links: &mut Links,
        cx: &mut Context,
    ) -> Result<u32, Stall> {
        let (at, rdma) = (self.sq.next, RdmaHeader::from_words(wqe.0));
        let kind = rdma.control.kind;
        let (mtu_shift, span) = (self.sq.mtu_shift, self.packet_span(kind));
        let send_window = self.sq.send_window.as_deref_mut().expect("it sends packets");
        if !send_window.has_room() && send_window.has_asked()
            || kind.fetches() && send_window.fetches() >= self.sq.max_rd_atomic.into()
        {
            return Err(Stall::Wait);
        }
        let mtu = 1 << mtu_shift;
        let cost_of = |bytes: u32, ends_run: bool| {
            cost(bytes, Psn::packets(bytes, mtu_shift), if ends_run { bytes.min(mtu) } else { 0 })
        };
        // A retransmitted part must end where the original did, or the responder would not
        // recognise the duplicate.
        let part = |size: u32| remaining.min(size - at.offset % size);
        let mut bytes = part(span);
        if kind == WqeType::RDMA_READ {
            let is_congested = !cx.congestion.fits_a_turn(&send_window.share, cost_of(bytes, true));
            if send_window.must_read_singly(at.route.psn(), is_congested) {
                bytes = part(mtu);
            }
        }
        let room = cx.congestion.room(&send_window.share);
        // Another QP may have filled the window before this one could ask for its ACK.
        if room < cost_of(bytes, true) && send_window.has_asked() {
            cx.congestion.wait(&mut send_window.share, &mut cx.timers);
            return Err(Stall::Wait);
        }
        let (outbox, path) = (&mut links.wire().outbox, send_window.path);
        if at.offset == 0
            && path.is_remote
            && outbox.is_in_burst()
            && send_window.awaits_any_response()
        {
            // The request is sent with the rest of the burst, at the next poll or response.
            outbox
                .waiters
                .extend(Some(self.slot).filter(|slot| !outbox.waiters.ends_with(&[*slot])));
            return Err(Stall::Handled);
        }
        let needs_ack =
            send_window.needs_ack() || room < cost_of(bytes, false) + cost_of(mtu, true);
        let (first, last) = (at.offset == 0, bytes == remaining);
        let may_be_held = cx.is_hooked && cx.common.hooks().any(|hooks| hooks.is_rate_limited());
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
        self.post_gathered((path, &header, payload), links, cx)?;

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
        self.sq.send_window.as_deref_mut().expect("it sends packets")
    }

    /// Starts the ACK timer, unless it is running. Responses do not stop it, since that would cost
    /// a system call each.
    pub(super) fn start_timer(&mut self, cx: &mut Context) {
        if let Some(timeout) = self.ack_timeout()
            && !std::mem::replace(&mut self.send_window().is_timed, true)
        {
            self.send_window().has_progressed = false;
            cx.timers.start(timeout, Timer::AckTimeout(self.send_window().id));
        }
    }

    /// Whether it has the send window with this id.
    pub(in crate::qp) fn has_send_window(&self, id: RequesterId) -> bool {
        self.sq.send_window.as_ref().is_some_and(|window| window.id == id)
    }

    /// If nothing is outstanding, solicits an ACK with a duplicate zero-length WRITE. The PSN is
    /// far back, so that a responder which has been reconnected is not expecting it.
    pub fn send_marker(&mut self, id: RequesterId, links: &mut Links, cx: &mut Context) {
        if self.has_send_window(id) && self.sq.open && self.send_window().oldest().is_none() {
            let old = self.sq.next.route.psn().plus(HALF + HALF / 2);
            let header = Header::only(Operation::Request(WqeType::RDMA_WRITE), self.peer(), old);
            cx.congestion.on_marker_sent(&mut self.send_window().share);
            let path = self.send_window().path;
            self.send_header(&Header { ack_request: true, ..header }, path, links, cx);
        }
    }

    /// Sends in its turn at a congestion window, and says whether it has left any room.
    pub fn take_turn(
        &mut self,
        (id, window, turn): (RequesterId, WindowId, Turn),
        links: &mut Links,
        cx: &mut Context,
    ) -> bool {
        if self.has_send_window(id) && self.send_window().share.is_queued_for(window) {
            self.send_window().share.begin_turn(turn);
            self.resume_packets(links, cx);
            self.send_window().share.turn = None;
            return !self.send_window().share.is_queued_for(window);
        }
        true
    }
}
