//! Moving an engine's packets in and out, and giving its QPs their turns at the congestion windows.

use super::Engine;
use crate::common::{EpollSource, PacketPath};
use crate::links::ENVELOPE_BYTES;
use crate::links::congestion::{Turn, WindowId};
use crate::qp::record_drop;
use crate::timers::Timer;
use crate::transport::roce::{Batch, Capture, Entry, Header, Operation, Port, icrc};
use bnxt_re_backend::{Identity, OsContext, Refusal, Result};
use bnxt_re_os::sync::tuning::ACK_DELAY;
use bnxt_re_os::{Span, uncancelled};
use std::time::Instant;

/// The packets of a link that are served together.
const LINK_BATCH: usize = 64;
/// Enough receive calls, of eight datagrams each, to empty a socket that holds full windows.
const BACKLOG_BATCHES: usize = 128;

impl Engine {
    /// The engine's port, if the NIC is on a network. It is opened when first needed.
    pub fn listen(&mut self) -> Result<Option<&mut Box<dyn Port>>> {
        let common = &self.cx.common;
        let Some(host) = &common.host else { return Ok(None) };
        let port = match &mut self.links.wire().port {
            Some(port) => port,
            none => {
                let port = host.open(&common.member, self.cx.engine as u8)?;
                let source = EpollSource::Wire { engine: self.cx.engine as u8 };
                let registered = port.descriptor().map(|socket| source.register(socket, common));
                registered.transpose().in_order_to("watch the device's socket")?;
                self.cx.congestion.set_receive_buffer(port.receive_buffer());
                none.insert(port)
            }
        };
        Ok(Some(port))
    }

    /// Has the next packet wake the progress thread.
    pub fn await_packets(&self) {
        let port = self.links.wire.as_ref().and_then(|wire| wire.port.as_ref());
        if let Some(socket) = port.and_then(|port| port.descriptor()) {
            EpollSource::Wire { engine: self.cx.engine as u8 }.rearm(socket, &self.cx.common);
        }
    }

    /// Takes what the network has brought, and says whether there were responses, and requests.
    #[inline(never)]
    pub fn poll_wire(&mut self) -> (bool, bool) {
        let wire = self.links.wire();
        let (is_reading, is_holding) = (!wire.reading.is_empty(), !wire.outbox.waiters.is_empty());
        wire.outbox.flushes = 0;
        if is_reading | is_holding {
            for slot in std::mem::take(&mut wire.reading) {
                if let Some(qp) = self.qps.get_mut(slot as usize) {
                    qp.resume_read(&mut self.links, &mut self.cx);
                }
            }
            self.publish();
            self.flush_packets();
            self.finish_deferred();
        }
        self.send_overdue_ack();
        let (responses, requests) = self.receive_packets();
        if let Some(now) = self.cx.common.host.as_ref().and_then(|host| host.virtual_time()) {
            self.fire_timers(now);
        }
        (responses, requests | is_reading)
    }

    /// Drains the socket, with a bound in case packets keep arriving.
    pub fn receive_backlog(&mut self) {
        _ = (0..BACKLOG_BATCHES).find(|_| self.receive_packets() == (false, false));
    }

    pub(crate) fn receive_packets(&mut self) -> (bool, bool) {
        let Some(wire) = self.links.wire.as_deref_mut() else { return (false, false) };
        let (Some(port), Some(inbox)) = (&mut wire.port, &mut wire.inbox) else {
            return (false, false);
        };
        uncancelled(|| port.receive(inbox));
        if inbox.entries.is_empty() {
            return (false, false);
        }
        let are_recorded = self.cx.common.capture.as_ref().is_some_and(Capture::has_every_host);
        self.serve_packets(true, None, !are_recorded)
    }

    /// Takes the packets at the head of a link.
    #[cold]
    pub fn serve_packet_link(&mut self, index: usize) {
        let mut inbox = self.links.wire().inbox.take().expect("no packet is being served");
        let (link, mut capture, mut quiet) = (&mut self.links.inbound[index], 0, true);
        let mut bytes = [0; ENVELOPE_BYTES + Batch::LARGEST];
        while inbox.entries.len() < LINK_BATCH
            && let Some((fragment, payload)) = link.ring.peek().filter(|(it, _)| it.tag.is_packet())
        {
            if let Some(payload) =
                payload.filter(|it| (ENVELOPE_BYTES..=bytes.len()).contains(&it.len()))
            {
                let bytes = &mut bytes[..payload.len()];
                Span::from(&mut *bytes).copy_from(payload);
                if let Ok(envelope) = postcard::from_bytes(&bytes[..ENVELOPE_BYTES]) {
                    inbox.push_copy(envelope, &bytes[ENVELOPE_BYTES..]);
                }
            }
            (capture, quiet) = (fragment.address, quiet && fragment.tag.quiet());
            link.ring.accept();
        }
        link.ring.acknowledge();
        if !quiet {
            link.notify_requester(self.cx.common.barrier);
        }
        let from = link.channel.peer;
        self.links.wire().inbox = Some(inbox);
        // A sender that writes to the same capture has recorded them already.
        self.serve_packets(
            false,
            from,
            self.cx.common.capture.as_ref().map(Capture::id) != Some(capture),
        );
    }

    fn serve_packets(
        &mut self,
        is_remote: bool,
        from: Option<Identity>,
        are_new: bool,
    ) -> (bool, bool) {
        if self.cx.common.is_injecting() && self.delay_packets(is_remote, from, are_new) {
            // More may be waiting in the socket.
            return (false, true);
        }
        self.serve_inbox(is_remote, from, are_new)
    }

    pub(super) fn serve_inbox(
        &mut self,
        is_remote: bool,
        from: Option<Identity>,
        are_new: bool,
    ) -> (bool, bool) {
        let mut inbox = self.links.wire().inbox.take().expect("no packet is being served");
        let Batch { bytes, entries } = &mut inbox;
        if self.cx.common.link_fault(|| from).is_some() {
            entries.clear();
        }
        self.cx.counters.packets_received += entries.len() as u64;
        let is_sound =
            |entry: &mut Entry| icrc::check(&mut entry.envelope, &bytes[entry.range.clone()]);
        let damaged: Vec<_> = (0..)
            .zip(entries.iter_mut())
            .filter_map(|(at, it)| (!is_sound(it)).then_some(at))
            .collect();
        if let Some(capture) = self.cx.common.capture.as_ref().filter(|_| are_new) {
            self.capture_arrivals(capture, &inbox, &damaged, is_remote);
        }
        let (mut responses, mut requests) = (false, false);
        for (at, entry) in inbox.entries.drain(..).enumerate() {
            let packet = &mut inbox.bytes[entry.range];
            let decoded = Header::decode(packet).filter(|_| damaged.binary_search(&at).is_err());
            let Some((header, payload)) = decoded else {
                self.cx.counters.packets_rejected += 1;
                continue;
            };
            let is_request =
                matches!(header.operation, Operation::Request(_) | Operation::Datagram(_));
            (responses, requests) = (responses | !is_request, requests | is_request);
            if self.cx.is_hooked {
                self.publish();
            }
            let (size, path) = (packet.len(), PacketPath { envelope: entry.envelope, is_remote });
            if self.on_packet((&header, &mut packet[payload], size), path).is_none() {
                self.cx.counters.packets_rejected += 1;
            }
        }
        self.links.wire().inbox = Some(inbox);
        self.publish();
        self.serve_congestion_queues();
        self.finish_deferred();
        (responses, requests)
    }

    /// Sends the ACKs, and only then completes the receives, so that a receiver may exit at once. A
    /// frontend that sees the exit lets one ACK wait for its reply.
    fn publish(&mut self) {
        let is_polling = self.links.waker.is_polling_any();
        // In interrupt mode the delay needs a timer. That pays only for a WRITE, whose requester then
        // keeps polling until the reply, which so wakes no thread.
        let may_delay = self.links.wire().ack_pending.len() == 1
            && self.cx.common.delays_acks
            && !self.cx.common.is_injecting()
            && (is_polling || !self.cx.has_staged());
        while let Some(slot) = self.links.wire().ack_pending.pop() {
            self.qps[slot as usize].send_ack(may_delay, &mut self.links, &mut self.cx);
        }
        if may_delay && !is_polling && self.links.wire().outbox.delayed_ack.is_waiting() {
            self.cx.timers.start(ACK_DELAY, Timer::DelayedAck);
        }
        if self.cx.has_staged() {
            self.links.send_packets(&self.cx.common, &mut self.cx.counters);
            self.cx.commit();
        }
    }

    pub(super) fn send_overdue_ack(&mut self) {
        if self.links.wire().outbox.delayed_ack.is_overdue() {
            self.send_delayed_ack();
        }
    }

    /// Sends the ACK that is waiting for a reply, if there is one.
    pub fn send_delayed_ack(&mut self) {
        let outbox = self.links.wire.as_mut().map(|wire| &mut wire.outbox);
        if let Some(outbox) = outbox.filter(|outbox| outbox.delayed_ack.is_waiting()) {
            outbox.delayed_ack.release(&mut outbox.batches[1]);
            self.links.send_packets(&self.cx.common, &mut self.cx.counters);
        }
    }

    /// Gives a packet to its QP. `None` means that it was rejected.
    fn on_packet(
        &mut self,
        packet: (&Header, &mut [u8], usize),
        arrival_path: PacketPath,
    ) -> Option<()> {
        let &Header { operation, from, to, .. } = packet.0;
        let slot = self.cx.slot_of(to.0);
        // An unknown host must not be able to fill the journal.
        if slot.is_none() && matches!(operation, Operation::Datagram(_)) && !arrival_path.is_remote
        {
            record_drop(to, from, to, Refusal::NoSuchQp, &mut self.cx);
        }
        self.qps[slot?].on_packet(packet, arrival_path, &mut self.links, &mut self.cx)
    }

    /// Captures packets before they are served, so that no response comes before its request there.
    /// `damaged` has the indices of those with a wrong ICRC, in order.
    #[cold]
    fn capture_arrivals(
        &self,
        capture: &Capture,
        inbox: &Batch,
        damaged: &[usize],
        is_remote: bool,
    ) {
        let is_expected = |envelope, packet| {
            let (header, _) = Header::decode(packet)?;
            Some(self.qps[self.cx.slot_of(header.to.0)?].expects(&header, envelope))
        };
        let kept = inbox.packets().enumerate().filter(|&(at, (&envelope, packet))| {
            !is_remote
                || damaged.binary_search(&at).is_err()
                    && is_expected(envelope, packet) == Some(true)
                || capture.admits_unmatched(packet)
        });
        capture.record(kept.map(|(_, packet)| packet));
    }

    /// Sends the outbox, and resumes the QPs that waited for room in it.
    pub fn flush_packets(&mut self) {
        let outbox = &mut self.links.wire().outbox;
        (outbox.is_due, outbox.flushes) = (false, outbox.flushes.saturating_add(1));
        if self.links.is_any_half_full() {
            self.collect_all(true);
        }
        self.links.send_packets(&self.cx.common, &mut self.cx.counters);
        for slot in std::mem::take(&mut self.links.wire().outbox.waiters) {
            if let Some(qp) = self.qps.get_mut(slot as usize) {
                qp.resume_packets(&mut self.links, &mut self.cx);
            }
        }
    }

    /// Lets queued QPs fill each congestion window in which room has been made.
    pub(super) fn serve_congestion_queues(&mut self) {
        for id in self.cx.congestion.advance_epochs() {
            if let Some(qp) = self.qps.get_mut(id.qp() as usize) {
                qp.send_marker(id, &mut self.links, &mut self.cx);
            }
        }
        while let Some(window) = self.cx.congestion.next_ready() {
            while self.give_turn(window, Turn::Offered) == Some(true) {}
        }
    }

    pub(super) fn on_congestion_timer(&mut self, now: Instant) {
        for (window, probes) in self.cx.congestion.on_timer(now, &mut self.cx.timers) {
            (0..probes).for_each(|_| _ = self.give_turn(window, Turn::Probe));
        }
        self.serve_congestion_queues();
    }

    /// Lets the first QP of a window's queue send, if there is one, and says whether it left room.
    fn give_turn(&mut self, window: WindowId, turn: Turn) -> Option<bool> {
        let id = self.cx.congestion.dequeue(window)?;
        self.links.make_room(&self.cx.common, &mut self.cx.counters);
        let qp = self.qps.get_mut(id.qp() as usize);
        Some(qp.is_none_or(|qp| qp.take_turn((id, window, turn), &mut self.links, &mut self.cx)))
    }
}
