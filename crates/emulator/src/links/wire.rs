//! An engine's end of the network, and its packets that wait to be sent.
//!
//! Packets go to another host through a [`Port`]. Those that exist only to be captured or damaged go
//! to a QP of this fabric inside a link.

use super::delayed_ack::DelayedAck;
use super::{Links, Outstanding};
use crate::common::{Common, PacketPath};
use crate::transport::roce::{Batch, Capture, Header, IpUdpFields, Port};
use crate::transport::shm::{Fragment, Tag};
use bnxt_re_backend::{Counters, Identity};
use bnxt_re_os::uncancelled;
use std::collections::VecDeque;

/// The room for an envelope before a packet in a link.
pub const ENVELOPE_BYTES: usize = 64;

/// Enough for two of the kernel's largest segmented sends.
const OUTGOING_BYTES: usize = 144 << 10;
/// Together with that size, this is sure to fit in half of a link.
const MOST_PACKETS: usize = 192;
/// This many flushes with no poll between them show a burst of posts.
const BURST: u32 = 4;
/// Enough for eight of the kernel's largest coalesced receives.
const INCOMING_BYTES: usize = 512 << 10;

pub struct Outbox {
    /// For this fabric, and for the network.
    pub batches: [Batch; 2],
    /// Whether a flush has been scheduled.
    pub is_due: bool,
    /// The slots of QPs that resume after the flush.
    pub waiters: Vec<u32>,
    /// The flushes since the network was last polled.
    pub flushes: u32,
    /// A packet that a fault has held back, to follow the next one.
    pub held: Option<(PacketPath, Vec<u8>)>,
    pub delayed_ack: DelayedAck,
}

impl Outbox {
    /// Whether there is room for a packet, and for what a fault rule may add to it.
    pub fn has_room(&self) -> bool {
        self.batches.iter().all(|batch| {
            batch.used() + 3 * Batch::LARGEST <= OUTGOING_BYTES
                && batch.entries.len() < MOST_PACKETS
        })
    }

    /// Whether a new request would cost a system call of its own, with more likely to follow.
    pub fn is_in_burst(&self) -> bool {
        self.flushes >= BURST && !self.is_due
    }
}

/// Packets that arrived together, and how.
pub struct DelayedPackets {
    pub packets: Vec<(IpUdpFields, Vec<u8>)>,
    pub is_remote: bool,
    pub from: Option<Identity>,
    /// Whether the capture lacks them.
    pub are_new: bool,
}

/// The packets that a fault is delaying, oldest first.
#[derive(Default)]
pub struct DelayLine {
    pub batches: VecDeque<DelayedPackets>,
    pub bytes: usize,
    /// How many batches have left.
    pub released: u64,
}

pub struct Wire {
    pub port: Option<Box<dyn Port>>,
    pub outbox: Outbox,
    /// The received packets. It is `None` while they are being served.
    pub inbox: Option<Batch>,
    pub delay_line: DelayLine,
    /// The slots of QPs that may have an ACK to send.
    pub ack_pending: Vec<u32>,
    /// The slots of QPs that may have a READ response to continue.
    pub reading: Vec<u32>,
    /// How many datagrams have come from the network without their QP's Q_Key.
    pub strangers: u64,
}

impl Links {
    /// The engine's packet state, which is allocated when first needed.
    pub fn wire(&mut self) -> &mut Wire {
        self.wire.get_or_insert_with(|| {
            let batches = [(); 2].map(|()| Batch::new(OUTGOING_BYTES));
            Box::new(Wire {
                port: None,
                outbox: Outbox {
                    batches,
                    is_due: false,
                    waiters: Vec::new(),
                    flushes: 0,
                    held: None,
                    delayed_ack: DelayedAck::default(),
                },
                inbox: Some(Batch::new(INCOMING_BYTES)),
                delay_line: DelayLine::default(),
                ack_pending: Vec::new(),
                reading: Vec::new(),
                strangers: 0,
            })
        })
    }

    /// Sends the outbox, if it has no room for another packet.
    pub fn make_room(&mut self, common: &Common, counters: &mut Counters) {
        if !self.wire().outbox.has_room() {
            self.send_packets(common, counters);
        }
    }

    /// Sends the outbox.
    pub fn send_packets(&mut self, common: &Common, counters: &mut Counters) {
        let Some(mut wire) = self.wire.take() else { return };
        let [local, remote] = &mut wire.outbox.batches;
        if !remote.entries.is_empty() {
            wire.outbox.delayed_ack.release(remote);
        }
        if common.link_fault(|| None).is_some() {
            (local.entries, remote.entries) = Default::default();
        }
        if let Some(port) = wire.port.as_mut().filter(|_| !remote.entries.is_empty()) {
            uncancelled(|| port.send(remote));
        }
        (0..local.entries.len()).for_each(|index| local.seal(index));
        // Packets are captured before they are sent, so that no response precedes its request in
        // the file.
        let capture = common.capture.as_ref();
        capture.inspect(|capture| capture.record(local.packets().chain(remote.packets())));
        let capture = capture.map_or(0, Capture::id);
        local.packets().for_each(|(envelope, packet)| {
            _ = self.send_on_link(envelope, packet, capture, common)
        });
        for batch in &mut wire.outbox.batches {
            counters.packets_sent += batch.entries.len() as u64;
            batch.entries.clear();
        }
        self.wire = Some(wire);
    }

    /// Sends a packet to a QP of this fabric, or loses it.
    fn send_on_link(
        &mut self,
        envelope: &IpUdpFields,
        packet: &[u8],
        capture: u64,
        common: &Common,
    ) -> Option<()> {
        let link = self.route(Header::destination(packet)?, common).ok()?;
        let link = &mut self.outbound[link as usize];
        if common.link_fault(|| link.channel.peer).is_some() {
            return None;
        }
        link.ring.discard_packet_responses();
        let (length, mut front) = (ENVELOPE_BYTES + packet.len(), [0; ENVELOPE_BYTES]);
        postcard::to_slice(envelope, &mut front).expect("every envelope fits");
        let room = link.ring.reserve(length as u32)?.split(ENVELOPE_BYTES);
        room.0.copy_from_slice(&front);
        room.1.copy_from_slice(packet);
        // The response is needed only when its room in the ring is.
        let is_quiet = link.waiters.is_empty() && !link.ring.is_half_full();
        let tag = Tag::PACKET.with_length(length as u16).with_quiet(is_quiet);
        let fragment =
            Fragment { tag, address: capture, remaining: length as u32, ..Fragment::default() };
        link.ring.send(&fragment, Outstanding::default());
        link.notify_responder();
        Some(())
    }
}
