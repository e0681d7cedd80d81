//! What a QP needs on a lossy network, beyond the one requester and the one responder: packets,
//! ACKs, duplicates and retransmission.

mod reads;
mod requester;
mod responder;
mod responses;
mod send_window;

pub use responder::PacketResponder;
pub use send_window::SendWindow;

use super::{Context, Qp};
use crate::common::{GRH_BYTES, PacketPath, network_header};
use crate::links::{Links, Outbox};
use crate::transport::roce::{Batch, Header, IpUdpFields, Operation};
use crate::transport::shm::{Fragment, Route, Tag};
use bnxt_re_backend::Transport;
use bnxt_re_hw::{NetworkType, WqeType};
use bnxt_re_os::Span;

impl Qp {
    /// The path to the peer, or `None` if the packet came from anywhere else.
    #[inline]
    fn return_path(&self, arrival_path: PacketPath) -> Option<PacketPath> {
        let destination = self.destination.filter(|_| self.check_open(Transport::Rc).is_ok())?;
        let path = PacketPath::new(&destination, self.number);
        let is_peers = path.is_remote == arrival_path.is_remote
            && (!path.is_remote || path.envelope.destination == arrival_path.envelope.source);
        is_peers.then_some(path)
    }

    /// Whether a packet from the network comes from its peer, or has its Q_Key.
    pub fn expects(&self, header: &Header, envelope: IpUdpFields) -> bool {
        match header.operation {
            Operation::Datagram(_) => self.attributes.qkey == Some(header.key.0),
            _ => self.return_path(PacketPath { envelope, is_remote: true }).is_some(),
        }
    }

    /// Takes a packet of `size` bytes in all. It gives `None` for one that is not from its peer.
    pub fn on_packet(
        &mut self,
        (header, payload, size): (&Header, &mut [u8], usize),
        arrival_path: PacketPath,
        links: &mut Links,
        cx: &mut Context,
    ) -> Option<()> {
        match header.operation {
            Operation::Datagram(kind) => {
                self.on_datagram(kind, (header, payload, size), arrival_path, links, cx)
            }
            Operation::Request(kind) => {
                self.on_request(kind, header, payload, self.return_path(arrival_path)?, links, cx)
            }
            _ => {
                self.return_path(arrival_path)?;
                self.on_response(header, payload, cx);
                self.resume_packets(links, cx);
            }
        }
        Some(())
    }

    fn on_datagram(
        &mut self,
        kind: WqeType,
        (header, payload, size): (&Header, &mut [u8], usize),
        arrival_path: PacketPath,
        links: &mut Links,
        cx: &mut Context,
    ) {
        let network =
            if arrival_path.envelope.is_ipv4() { NetworkType::IPV4 } else { NetworkType::IPV6 };
        let mut bytes = [0; GRH_BYTES as usize + Batch::LARGEST];
        let bytes = &mut bytes[..GRH_BYTES as usize + payload.len()];
        let (front, data) = bytes.split_at_mut(GRH_BYTES as usize);
        front.copy_from_slice(&network_header(&arrival_path.envelope, network, size));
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
            self.on_fragment(&fragment, bytes.into(), &Default::default(), None, cx)
        {
            // Drops for a wrong Q_Key are recorded ever more rarely, so that no remote host can
            // fill the journal.
            if arrival_path.is_remote && self.attributes.qkey != Some(header.key.0) {
                let strangers = &mut links.wire().strangers;
                *strangers += 1;
                if !strangers.is_power_of_two() {
                    cx.counters.datagrams_dropped += 1;
                    return;
                }
            }
            self.on_datagram_refused(fragment, *refusal, cx);
        }
    }

    /// Adds a packet to an outbox that has room for it, unless `fill` fails.
    #[inline]
    fn post_packet<E>(
        &mut self,
        (path, header, length): (PacketPath, &Header, usize),
        outbox: &mut Outbox,
        cx: &mut Context,
        fill: impl FnOnce(&mut Self, Span<'_>, &mut Context) -> Result<(), E>,
    ) -> Result<(), E> {
        if path.is_remote {
            outbox.delayed_ack.before_packet(&mut outbox.batches[1], header, length);
        }
        let batch = cx.batch(outbox, path);
        batch.push(path.envelope, header, length, |room| fill(self, room.into(), cx))?;
        if cx.is_hooked {
            self.inject_on_packet(header, path, outbox, cx);
        }
        Ok(())
    }

    /// Sends a packet that has no payload.
    fn send_header(
        &mut self,
        header: &Header,
        path: PacketPath,
        links: &mut Links,
        cx: &mut Context,
    ) {
        links.make_room(&cx.common, &mut cx.counters);
        let outbox = &mut links.wire().outbox;
        let _: Result<(), ()> = self.post_packet((path, header, 0), outbox, cx, |_, _, _| Ok(()));
    }
}
