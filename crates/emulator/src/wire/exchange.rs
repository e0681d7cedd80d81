//! Moving an engine's packets in and out.

use super::Way;
use crate::datagram::{HEADER_BYTES, network_header, record_drop};
use crate::engine::Engine;
use crate::links::{Note, Sender};
use crate::qp::Qp;
use crate::source::Source;
use crate::transport::roce::{Batch, Capture, Entry, Envelope, Header, Operation, Port, icrc};
use crate::transport::shm::{Fragment, Route, Tag};
use bnxt_re_backend::{Identity, OsContext, QpNum, Refusal, Result, Transport};
use bnxt_re_hw::{NetworkType, WqeType};
use bnxt_re_os::{Span, uncancelled};

/// The room for an envelope before a packet in a lane.
pub const ENVELOPE_BYTES: usize = 64;
/// The packets of a lane that are served together.
const LINK_BATCH: usize = 64;
/// The receives that empty a socket of full windows, at eight datagrams each.
const BACKLOG_BATCHES: usize = 128;

impl Qp {
    /// The way to its peer, if a packet that came this way is from there.
    #[inline(always)]
    pub(super) fn way_back(&self, came: Way) -> Option<Way> {
        let destination = self.destination.filter(|_| self.check_open(Transport::Rc).is_ok())?;
        let way = Way::new(&destination, self.number);
        let is_peers = way.is_remote == came.is_remote
            && (!way.is_remote || way.envelope.destination == came.envelope.source);
        is_peers.then_some(way)
    }
}

impl Engine {
    /// Has the network bring a new QP's packets here, if the NIC is on one.
    pub fn listen_for(&mut self, qp: QpNum) -> Result<()> {
        self.listen()?.map_or(Ok(()), |port| port.adopt(qp))
    }

    /// The engine's port, if the NIC is on a network. It is opened when first needed.
    pub fn listen(&mut self) -> Result<Option<&mut Box<dyn Port>>> {
        let common = &self.cx.common;
        let Some(host) = &common.host else { return Ok(None) };
        let port = match &mut self.links.wire().port {
            Some(port) => port,
            none => {
                let port = host.open(&common.member, self.index as u8)?;
                let source = Source::Wire { engine: self.index as u8 };
                let registered = port.descriptor().map(|socket| source.register(socket, common));
                registered.transpose().in_order_to("watch the device's socket")?;
                self.cx.congestion.set_receive_buffer(port.receive_buffer());
                none.insert(port)
            }
        };
        Ok(Some(port))
    }

    /// Has the next packet wake the background thread.
    pub fn await_packets(&self) {
        let port = self.links.wire.as_ref().and_then(|wire| wire.port.as_ref());
        if let Some(socket) = port.and_then(|port| port.descriptor()) {
            Source::Wire { engine: self.index as u8 }.rearm(socket, &self.cx.common);
        }
    }

    /// Takes what the network has brought, and says whether there were answers, and requests.
    #[inline(never)]
    pub fn poll_wire(&mut self) -> (bool, bool) {
        let wire = self.links.wire();
        let (is_answering, is_holding) =
            (!wire.answerers.is_empty(), !wire.outbox.waiters.is_empty());
        wire.outbox.flushes = 0;
        if is_answering | is_holding {
            self.resume_answers();
            self.publish();
            self.flush_packets();
            self.settle();
        }
        let (answers, requests) = self.receive_packets();
        if let Some(now) = self.cx.common.host.as_ref().and_then(|host| host.virtual_time()) {
            self.sound_alarms(now);
        }
        (answers, requests | is_answering)
    }

    /// Takes all that has come, unless more keeps coming.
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
        self.serve_packets(true, None, true)
    }

    /// Takes the packets at the head of a lane.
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
            link.announce_answers(self.cx.common.barrier);
        }
        let from = link.channel.peer();
        self.links.wire().inbox = Some(inbox);
        // A sender that writes to the same capture has put them there already.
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
        let mut inbox = self.links.wire().inbox.take().expect("no packet is being served");
        let Batch { bytes, entries } = &mut inbox;
        if self.cx.common.obstacle(|| from).is_some() {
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
        let (mut answers, mut requests) = (false, false);
        for (at, entry) in inbox.entries.drain(..).enumerate() {
            let packet = &mut inbox.bytes[entry.range];
            let decoded = Header::decode(packet).filter(|_| damaged.binary_search(&at).is_err());
            let Some((header, payload)) = decoded else {
                self.cx.counters.packets_rejected += 1;
                continue;
            };
            let is_request =
                matches!(header.operation, Operation::Request(_) | Operation::Datagram(_));
            (answers, requests) = (answers | !is_request, requests | is_request);
            if self.cx.is_watched {
                self.publish();
            }
            let (size, way) = (packet.len(), Way { envelope: entry.envelope, is_remote });
            if self.on_packet(&header, &mut packet[payload], size, way).is_none() {
                self.cx.counters.packets_rejected += 1;
            }
        }
        self.links.wire().inbox = Some(inbox);
        self.publish();
        self.serve_queues();
        self.settle();
        (answers, requests)
    }

    /// The ACKs leave before the receives complete, so a receiver may exit at once.
    fn publish(&mut self) {
        self.send_acks();
        if self.cx.has_staged() {
            self.send_packets();
            self.cx.commit();
        }
    }

    /// Gives a packet that came this way to its QP, unless that has no business with it.
    fn on_packet(
        &mut self,
        header: &Header,
        payload: &mut [u8],
        size: usize,
        came: Way,
    ) -> Option<()> {
        let home = self.cx.common.home(header.to.0).filter(|home| home.engine == self.index);
        if let Operation::Datagram(kind) = header.operation {
            return self.on_datagram(
                home.map(|home| home.slot),
                kind,
                header,
                payload,
                (came, size),
            );
        }
        let (slot, cx) = (home?.slot, &mut self.cx);
        let qp = &mut self.qps[slot];
        let way = qp.way_back(came)?;
        if let Operation::Request(kind) = header.operation {
            self.on_request(slot, kind, header, payload, way);
        } else {
            qp.on_response(header, payload, cx);
            qp.go_on(&mut self.links, cx);
        }
        Some(())
    }

    fn on_datagram(
        &mut self,
        slot: Option<usize>,
        kind: WqeType,
        header: &Header,
        payload: &[u8],
        (came, size): (Way, usize),
    ) -> Option<()> {
        let Some(qp) = slot.map(|slot| &mut self.qps[slot]) else {
            // A stranger on the network must not be able to fill the journal.
            if !came.is_remote {
                record_drop(header.to, header.from, header.to, Refusal::NoSuchQp, &mut self.cx);
            }
            return None;
        };
        let network = if came.envelope.is_ipv4() { NetworkType::IPV4 } else { NetworkType::IPV6 };
        let mut bytes = [0; HEADER_BYTES as usize + Batch::LARGEST];
        let bytes = &mut bytes[..HEADER_BYTES as usize + payload.len()];
        let (front, data) = bytes.split_at_mut(HEADER_BYTES as usize);
        front.copy_from_slice(&network_header(&came.envelope, network, size));
        data.copy_from_slice(payload);
        let tag = Tag::new().with_length(bytes.len() as u16).with_kind(kind).with_datagram(true);
        let fragment = Fragment {
            tag: tag.with_solicited(header.solicited),
            route: Route::new().with_to(header.to.0).with_psn(header.psn),
            immediate: header.immediate,
            key: header.key,
            remaining: bytes.len() as u32,
            ..Fragment::default()
        };
        let fragment = fragment.sent_by(header.from, network);
        if let Err(refusal) =
            qp.offer(&fragment, bytes.into(), &Default::default(), None, &mut self.cx)
        {
            // Whoever lacks the Q_Key is a stranger, and only ever fewer of those are recorded.
            if came.is_remote && qp.attributes.qkey != Some(header.key.0) {
                let strangers = &mut self.links.wire().strangers;
                *strangers += 1;
                if !strangers.is_power_of_two() {
                    self.cx.counters.datagrams_dropped += 1;
                    return Some(());
                }
            }
            qp.on_datagram_refused(fragment, *refusal, &mut self.cx);
        }
        Some(())
    }

    pub(super) fn make_room(&mut self) {
        if !self.links.wire().outbox.has_room() {
            self.send_packets();
        }
    }

    /// Sends the outbox, and lets the QPs that waited for room go on.
    pub fn flush_packets(&mut self) {
        let outbox = &mut self.links.wire().outbox;
        (outbox.is_due, outbox.flushes) = (false, outbox.flushes.saturating_add(1));
        if self.links.outbound.iter().any(|(_, link)| link.ring.is_half_full()) {
            self.collect_all(true);
        }
        self.send_packets();
        for slot in std::mem::take(&mut self.links.wire().outbox.waiters) {
            if let Some(qp) = self.qps.get_mut(slot as usize) {
                qp.go_on(&mut self.links, &mut self.cx);
            }
        }
    }

    fn send_packets(&mut self) {
        let Some(mut wire) = self.links.wire.take() else { return };
        let [local, remote] = &mut wire.outbox.batches;
        if self.cx.common.obstacle(|| None).is_some() {
            (local.entries, remote.entries) = Default::default();
        }
        if let Some(port) = wire.port.as_mut().filter(|_| !remote.entries.is_empty()) {
            uncancelled(|| port.send(remote));
        }
        (0..local.entries.len()).for_each(|index| local.seal(index));
        // They are captured first, so that no answer comes before its request there.
        let capture = self.cx.common.capture.as_ref();
        capture.inspect(|capture| capture.record(local.packets().chain(remote.packets())));
        let capture = capture.map_or(0, Capture::id);
        local
            .packets()
            .for_each(|(envelope, packet)| _ = self.send_on_link(envelope, packet, capture));
        for batch in &mut wire.outbox.batches {
            self.cx.counters.packets_sent += batch.entries.len() as u64;
            batch.entries.clear();
        }
        self.links.wire = Some(wire);
    }

    /// Sends a packet to a QP of this fabric, or loses it.
    fn send_on_link(&mut self, envelope: &Envelope, packet: &[u8], capture: u64) -> Option<()> {
        let link = self.links.route(Header::destination(packet)?, &self.cx.common).ok()?;
        let link = &mut self.links.outbound[link as usize];
        if self.cx.common.obstacle(|| link.channel.peer()).is_some() {
            return None;
        }
        link.ring.forget_packets();
        let (length, mut front) = (ENVELOPE_BYTES + packet.len(), [0; ENVELOPE_BYTES]);
        postcard::to_slice(envelope, &mut front).expect("every envelope fits");
        let room = link.ring.reserve(length as u32)?.split(ENVELOPE_BYTES);
        room.0.copy_from_slice(&front);
        room.1.copy_from_slice(packet);
        // Answers matter only when their room is needed.
        let is_quiet = link.waiters.is_empty() && !link.ring.is_half_full();
        let tag = Tag::PACKET.with_length(length as u16).with_quiet(is_quiet);
        let fragment =
            Fragment { tag, address: capture, remaining: length as u32, ..Fragment::default() };
        link.ring.send(&fragment, Note::default());
        link.announce();
        Some(())
    }

    /// Acts on an alarm that is a flight's.
    pub fn on_send_window_timer(&mut self, alarm: Sender) {
        if let Some(qp) = alarm.find_send_window(&mut self.qps) {
            qp.on_timeout(&mut self.links, &mut self.cx);
            qp.transmit(&mut self.links, &mut self.cx);
            self.serve_queues();
        }
    }
}
