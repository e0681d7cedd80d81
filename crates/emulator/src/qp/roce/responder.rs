//! A responder's packets: their sequence, their duplicates, and the ACKs and NAKs for them.

use super::reads::ReadResponse;
use super::send_window::{HALF, distance};
use crate::common::PacketPath;
use crate::links::Links;
use crate::qp::responder::{Outcome, refuse};
use crate::qp::{Context, Qp};
use crate::transport::roce::{Header, Operation, Syndrome};
use crate::transport::shm::{Fragment, Tag};
use bnxt_re_backend::{Key, NakKind, Refusal};
use bnxt_re_hw::{Psn, RequesterStatus, WqeType};
use bnxt_re_os::Span;
use bnxt_re_os::sync::AtomicU64;
use std::collections::VecDeque;
use std::sync::atomic::Ordering::Relaxed;

/// More than any requester may have outstanding.
const REPLAYABLE_KEPT: usize = 128;

/// A READ or an atomic that the peer may retransmit.
#[derive(Clone, Copy)]
struct Replayable {
    kind: WqeType,
    psn: Psn,
    key: Key,
    address: u64,
    length: u32,
    /// An atomic's result.
    atomic_result: u64,
}

#[derive(Default)]
pub struct PacketResponder {
    messages: u32,
    /// How many PSNs it has accepted, up to half of all. Nothing older can be a duplicate.
    taken: u32,
    /// Whether the expected PSN has had a NAK. Later packets then get none.
    has_refused: bool,
    pub(super) ack_pending: bool,
    /// For a WRITE that has begun: its rkey, its next address and its remaining bytes.
    write: (Key, u64, u32),
    replayable: VecDeque<Replayable>,
    pub(super) response: Option<ReadResponse>,
}

impl Qp {
    pub(super) fn packets(&mut self) -> &mut PacketResponder {
        self.rq.packets.get_or_insert_default()
    }

    /// The header of a packet to the requester.
    pub(super) fn response(
        &mut self,
        operation: Operation,
        psn: Psn,
        syndrome: Syndrome,
    ) -> Header {
        let (to, packets) = (self.peer(), self.packets());
        Header { syndrome, msn: packets.messages, ..Header::only(operation, to, psn) }
    }

    pub(super) fn fragment(
        &self,
        kind: WqeType,
        (first, last): (bool, bool),
        bytes: usize,
    ) -> Fragment {
        let tag = Tag::new().with_kind(kind).with_first(first).with_last(last);
        let tag = tag.with_length(bytes as u16).with_mtu(self.rq.mtu as u8);
        Fragment { tag, route: self.rq.expected, remaining: bytes as u32, ..Fragment::default() }
    }

    /// Takes part of a SEND or of a WRITE.
    fn take_data(
        &mut self,
        kind: WqeType,
        header: &Header,
        payload: &mut [u8],
        cx: &mut Context,
    ) -> Outcome {
        let (bytes, own) = (payload.len() as u32, self.rq.mtu.bytes());
        if bytes > own || !header.last && bytes != own {
            return refuse(Refusal::Mtu { own, senders: bytes.next_power_of_two() });
        }
        let mut fragment = self.fragment(kind, (header.first, header.last), payload.len());
        (fragment.immediate, fragment.tag) =
            (header.immediate, fragment.tag.with_solicited(header.solicited));
        if kind.is_send() {
            // A SEND's packets do not give its length, so any but the last claims one more byte.
            fragment.remaining += u32::from(!header.last);
        } else {
            let named = (header.key, header.address, header.length);
            (fragment.key, fragment.address, fragment.remaining) =
                if header.first { named } else { self.packets().write };
        }
        // Only the last packet says whether there is an immediate.
        if let Some(in_progress) =
            self.rq.in_progress.as_mut().filter(|it| it.is_send() == kind.is_send())
        {
            *in_progress = kind;
        }
        self.on_fragment(&fragment, payload.into(), &Default::default(), None, cx)?;
        let Fragment { key, address, remaining, .. } = fragment;
        self.packets().write = (key, address.wrapping_add(bytes.into()), remaining - bytes);
        Ok(())
    }

    /// Carries out an atomic, and gives its result.
    fn take_atomic(
        &mut self,
        kind: WqeType,
        header: &Header,
        cx: &mut Context,
    ) -> Result<u64, Box<Refusal>> {
        let operands = [header.operand, header.compare].map(AtomicU64::new);
        let fragment = self.fragment(kind, (true, true), 8);
        let fragment = Fragment { key: header.key, address: header.address, ..fragment };
        self.on_fragment(&fragment, Span::from(&mut [0; 8][..]), &operands, None, cx)?;
        Ok(operands[0].load(Relaxed))
    }

    /// The request that a duplicate READ or atomic repeats. A READ may resume in mid-message.
    fn original(&mut self, kind: WqeType, header: &Header) -> Option<Replayable> {
        let mtu = u64::from(self.rq.mtu.bytes());
        self.packets().replayable.iter().rev().copied().find(|old| {
            let skipped = u64::from(distance(old.psn, header.psn)) * mtu;
            (old.kind, old.key, old.address.wrapping_add(skipped))
                == (kind, header.key, header.address)
                && (skipped == 0 || skipped < old.length.into())
                && skipped + u64::from(header.length) <= old.length.into()
        })
    }

    /// Takes an RC request for an open QP, from its peer.
    pub(super) fn on_request(
        &mut self,
        kind: WqeType,
        header: &Header,
        payload: &mut [u8],
        path: PacketPath,
        links: &mut Links,
        cx: &mut Context,
    ) {
        if let Some(response) = &mut self.packets().response {
            return response.keep(kind, header, payload);
        }
        let expected = self.rq.expected.psn();
        match distance(expected, header.psn) {
            0 => {}
            1..HALF if self.packets().has_refused => return,
            1..HALF => return self.send_nak(Syndrome::SEQUENCE, path, links, cx),
            // A congestion marker, which only asks for an ACK.
            _ if kind == WqeType::RDMA_WRITE && payload.is_empty() => {
                return self.schedule_ack(true, links);
            }
            _ if distance(header.psn, expected) > self.packets().taken => return,
            _ => return self.on_duplicate(kind, header, path, links, cx),
        }
        let outcome = match kind {
            WqeType::RDMA_READ => {
                return self.respond_to_read(ReadResponse::new(header, false, path), links, cx);
            }
            _ if kind.is_atomic() => self.take_atomic(kind, header, cx),
            _ => self.take_data(kind, header, payload, cx).map(|()| 0),
        };
        match outcome {
            Ok(atomic_result) => self.on_taken(kind, header, atomic_result, path, links, cx),
            Err(refusal) => self.refuse_packet(kind, *refusal, path, links, cx),
        }
    }

    /// Acknowledges a request that has been carried out. `atomic_result` is an atomic's result.
    pub(super) fn on_taken(
        &mut self,
        kind: WqeType,
        header: &Header,
        atomic_result: u64,
        path: PacketPath,
        links: &mut Links,
        cx: &mut Context,
    ) {
        let taken = distance(header.psn, self.rq.expected.psn());
        let packets = self.packets();
        (packets.has_refused, packets.taken) = (false, (packets.taken + taken).min(HALF));
        packets.messages = packets.messages.wrapping_add(header.last.into());
        if !kind.fetches() {
            return self.schedule_ack(header.ack_request, links);
        }
        if packets.replayable.len() == REPLAYABLE_KEPT {
            packets.replayable.pop_front();
        }
        let &Header { psn, key, address, length, .. } = header;
        packets.replayable.push_back(Replayable { kind, psn, key, address, length, atomic_result });
        packets.ack_pending = false;
        if kind.is_atomic() {
            self.send_atomic_ack(psn, atomic_result, path, links, cx);
        }
    }

    /// Responds to a duplicate again, without carrying out a SEND, a WRITE or an atomic twice.
    fn on_duplicate(
        &mut self,
        kind: WqeType,
        header: &Header,
        path: PacketPath,
        links: &mut Links,
        cx: &mut Context,
    ) {
        if !kind.fetches() {
            return self.schedule_ack(true, links);
        }
        match self.original(kind, header) {
            Some(original) if kind.is_atomic() => {
                self.send_atomic_ack(header.psn, original.atomic_result, path, links, cx)
            }
            Some(_) => self.respond_to_read(ReadResponse::new(header, true, path), links, cx),
            None => {}
        }
    }

    fn schedule_ack(&mut self, is_asked: bool, links: &mut Links) {
        if is_asked && !std::mem::replace(&mut self.packets().ack_pending, true) {
            links.wire().ack_pending.push(self.slot);
        }
    }

    /// Sends one ACK for all the requests that have asked for one since the last. With `may_delay`, the
    /// ACK of a QP that seems to be in a ping-pong waits for the reply.
    pub fn send_ack(&mut self, may_delay: bool, links: &mut Links, cx: &mut Context) {
        if let (true, Some(destination)) =
            (std::mem::take(&mut self.packets().ack_pending), self.destination)
        {
            let last = self.rq.expected.psn().plus(u32::MAX);
            let ack = self.response(Operation::Ack, last, Syndrome::ACK);
            let path = PacketPath::new(&destination, self.number);
            let will_reply = self.take_has_sent() && self.sq.in_flight == 0 && path.is_remote;
            if !(may_delay
                && will_reply
                && links.wire().outbox.delayed_ack.keep(path.envelope, ack))
            {
                self.send_header(&ack, path, links, cx);
            }
        }
    }

    fn send_atomic_ack(
        &mut self,
        psn: Psn,
        operand: u64,
        path: PacketPath,
        links: &mut Links,
        cx: &mut Context,
    ) {
        let ack = self.response(Operation::AtomicAck, psn, Syndrome::ACK);
        self.send_header(&Header { operand, ..ack }, path, links, cx);
    }

    fn send_nak(
        &mut self,
        syndrome: Syndrome,
        path: PacketPath,
        links: &mut Links,
        cx: &mut Context,
    ) {
        let nak = self.response(Operation::Ack, self.rq.expected.psn(), syndrome);
        let packets = self.packets();
        packets.has_refused = true;
        // A sequence NAK for a stray packet names a PSN that was never sent, so it does not replace
        // the ACK.
        packets.ack_pending &= syndrome == Syndrome::SEQUENCE;
        self.send_header(&nak, path, links, cx);
    }

    pub(super) fn refuse_packet(
        &mut self,
        kind: WqeType,
        refusal: Refusal,
        path: PacketPath,
        links: &mut Links,
        cx: &mut Context,
    ) {
        self.on_nak_sent(self.fragment(kind, (true, true), 0), refusal, cx);
        let syndrome = match NakKind::from(&refusal) {
            NakKind::None => return,
            NakKind::Rnr { timer } => Syndrome::not_ready(timer),
            NakKind::Fatal(RequesterStatus::REMOTE_ACCESS) => Syndrome::ACCESS,
            NakKind::Fatal(RequesterStatus::REMOTE_OPERATION) => Syndrome::OPERATION,
            NakKind::Fatal(_) => Syndrome::INVALID_REQUEST,
        };
        self.send_nak(syndrome, path, links, cx);
    }
}
