//! A responder's packets: their sequence, their duplicates, and the answers to them.

use super::Way;
use super::reads::Answer;
use super::send_window::{HALF, distance};
use crate::context::Context;
use crate::engine::Engine;
use crate::qp::Qp;
use crate::responder::{Verdict, refuse};
use crate::transport::roce::{Header, Operation, Syndrome};
use crate::transport::shm::{Fragment, Tag};
use bnxt_re_backend::Reply;
use bnxt_re_backend::{Key, Refusal};
use bnxt_re_hw::{Psn, RequesterStatus, WqeType};
use bnxt_re_os::Span;
use bnxt_re_os::sync::AtomicU64;
use std::collections::VecDeque;
use std::sync::atomic::Ordering::Relaxed;

/// More than any requester may have outstanding.
const FETCHES_KEPT: usize = 128;

/// A READ or an atomic that may be asked for again.
#[derive(Clone, Copy)]
struct Fetched {
    kind: WqeType,
    psn: Psn,
    key: Key,
    address: u64,
    length: u32,
    /// What an atomic found.
    found: u64,
}

#[derive(Default)]
pub struct Arrivals {
    messages: u32,
    /// How many PSNs it has taken, up to half of all. Nothing older can be a duplicate.
    taken: u32,
    /// Whether the expected PSN has had a NAK. What follows it then gets none.
    has_refused: bool,
    pub(super) owes_ack: bool,
    /// The key, the next address and the bytes to come of a WRITE that is part done.
    write: (Key, u64, u32),
    fetched: VecDeque<Fetched>,
    pub(super) answer: Option<Answer>,
}

impl Qp {
    pub(super) fn arrivals(&mut self) -> &mut Arrivals {
        self.rq.arrivals.get_or_insert_default()
    }

    /// A packet to the requester. It also stands for any ACK that is owed.
    pub(super) fn answer(&mut self, operation: Operation, psn: Psn, syndrome: Syndrome) -> Header {
        let (to, arrivals) = (self.peer(), self.arrivals());
        Header { syndrome, msn: arrivals.messages, ..Header::only(operation, to, psn) }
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
    ) -> Verdict {
        let (bytes, own) = (payload.len() as u32, self.rq.mtu.bytes());
        if bytes > own || !header.last && bytes != own {
            return refuse(Refusal::Mtu { own, senders: bytes.next_power_of_two() });
        }
        let mut fragment = self.fragment(kind, (header.first, header.last), payload.len());
        (fragment.immediate, fragment.tag) =
            (header.immediate, fragment.tag.with_solicited(header.solicited));
        if kind.is_send() {
            // Nothing says how much is to come.
            fragment.remaining += u32::from(!header.last);
        } else {
            let named = (header.key, header.address, header.length);
            (fragment.key, fragment.address, fragment.remaining) =
                if header.first { named } else { self.arrivals().write };
        }
        // Only the last packet says whether there is an immediate.
        if let Some(within) = self.rq.within.as_mut().filter(|it| it.is_send() == kind.is_send()) {
            *within = kind;
        }
        self.offer(&fragment, payload.into(), &Default::default(), None, cx)?;
        let Fragment { key, address, remaining, .. } = fragment;
        self.arrivals().write = (key, address.wrapping_add(bytes.into()), remaining - bytes);
        Ok(())
    }

    /// Carries out an atomic, and gives what it found.
    fn take_atomic(
        &mut self,
        kind: WqeType,
        header: &Header,
        cx: &mut Context,
    ) -> Result<u64, Box<Refusal>> {
        let operands = [header.operand, header.compare].map(AtomicU64::new);
        let fragment = self.fragment(kind, (true, true), 8);
        let fragment = Fragment { key: header.key, address: header.address, ..fragment };
        self.offer(&fragment, Span::from(&mut [0; 8][..]), &operands, None, cx)?;
        Ok(operands[0].load(Relaxed))
    }

    /// What a duplicate READ or atomic repeats. A READ may start again part of the way in.
    fn original(&mut self, kind: WqeType, header: &Header) -> Option<Fetched> {
        let mtu = u64::from(self.rq.mtu.bytes());
        self.arrivals().fetched.iter().rev().copied().find(|old| {
            let skipped = u64::from(distance(old.psn, header.psn)) * mtu;
            (old.kind, old.key, old.address.wrapping_add(skipped))
                == (kind, header.key, header.address)
                && (skipped == 0 || skipped < old.length.into())
                && skipped + u64::from(header.length) <= old.length.into()
        })
    }
}

impl Engine {
    /// Takes an RC request for an open QP, from its peer.
    pub(super) fn on_request(
        &mut self,
        slot: usize,
        kind: WqeType,
        header: &Header,
        payload: &mut [u8],
        way: Way,
    ) {
        let (qp, cx) = (&mut self.qps[slot], &mut self.cx);
        if let Some(answer) = &mut qp.arrivals().answer {
            return answer.keep(kind, header, payload);
        }
        let expected = qp.rq.expected.psn();
        match distance(expected, header.psn) {
            0 => {}
            1..HALF if qp.arrivals().has_refused => return,
            1..HALF => return self.send_nak(slot, Syndrome::SEQUENCE, way),
            // A requester's marker, which only asks for an ACK.
            _ if kind == WqeType::RDMA_WRITE && payload.is_empty() => {
                return self.owe_ack(slot, true);
            }
            _ if distance(header.psn, expected) > qp.arrivals().taken => return,
            _ => return self.on_duplicate(slot, kind, header, way),
        }
        let outcome = match kind {
            WqeType::RDMA_READ => return self.answer_read(slot, Answer::new(header, false, way)),
            _ if kind.is_atomic() => qp.take_atomic(kind, header, cx),
            _ => qp.take_data(kind, header, payload, cx).map(|()| 0),
        };
        match outcome {
            Ok(found) => self.on_taken(slot, kind, header, found, way),
            Err(refusal) => self.refuse_packet(slot, kind, *refusal, way),
        }
    }

    /// Follows a request that has been carried out. `found` is an atomic's result.
    pub(super) fn on_taken(
        &mut self,
        slot: usize,
        kind: WqeType,
        header: &Header,
        found: u64,
        way: Way,
    ) {
        let qp = &mut self.qps[slot];
        let taken = distance(header.psn, qp.rq.expected.psn());
        let arrivals = qp.arrivals();
        (arrivals.has_refused, arrivals.taken) = (false, (arrivals.taken + taken).min(HALF));
        arrivals.messages = arrivals.messages.wrapping_add(header.last.into());
        if !kind.fetches() {
            return self.owe_ack(slot, header.ack_request);
        }
        if arrivals.fetched.len() == FETCHES_KEPT {
            arrivals.fetched.pop_front();
        }
        let &Header { psn, key, address, length, .. } = header;
        arrivals.fetched.push_back(Fetched { kind, psn, key, address, length, found });
        arrivals.owes_ack = false;
        if kind.is_atomic() {
            self.send_found(slot, psn, found, way);
        }
    }

    /// Answers again, and does nothing twice.
    fn on_duplicate(&mut self, slot: usize, kind: WqeType, header: &Header, way: Way) {
        if !kind.fetches() {
            return self.owe_ack(slot, true);
        }
        match self.qps[slot].original(kind, header) {
            Some(original) if kind.is_atomic() => {
                self.send_found(slot, header.psn, original.found, way)
            }
            Some(_) => self.answer_read(slot, Answer::new(header, true, way)),
            None => {}
        }
    }

    fn owe_ack(&mut self, slot: usize, is_asked: bool) {
        let owes = &mut self.qps[slot].arrivals().owes_ack;
        if is_asked && !std::mem::replace(owes, true) {
            self.links.wire().debtors.push(slot as u32);
        }
    }

    /// Sends one ACK to each QP that has been asked for any.
    pub(super) fn send_acks(&mut self) {
        while let Some(slot) = self.links.wire().debtors.pop() {
            let qp = &mut self.qps[slot as usize];
            if let (true, Some(destination)) =
                (std::mem::take(&mut qp.arrivals().owes_ack), qp.destination)
            {
                let (last, way) =
                    (qp.rq.expected.psn().plus(u32::MAX), Way::new(&destination, qp.number));
                let ack = qp.answer(Operation::Ack, last, Syndrome::ACK);
                self.send_bare(slot as usize, &ack, way);
            }
        }
    }

    pub(super) fn send_bare(&mut self, slot: usize, header: &Header, way: Way) {
        self.make_room();
        let (outbox, nothing) =
            (&mut self.links.wire().outbox, |_: &mut _, _: Span<'_>, _: &mut _| Ok(()));
        let _: Result<(), ()> =
            self.qps[slot].post_packet((way, header, 0), outbox, &mut self.cx, nothing);
    }

    fn send_found(&mut self, slot: usize, psn: Psn, operand: u64, way: Way) {
        let ack = self.qps[slot].answer(Operation::AtomicAck, psn, Syndrome::ACK);
        self.send_bare(slot, &Header { operand, ..ack }, way);
    }

    fn send_nak(&mut self, slot: usize, syndrome: Syndrome, way: Way) {
        let qp = &mut self.qps[slot];
        let nak = qp.answer(Operation::Ack, qp.rq.expected.psn(), syndrome);
        let arrivals = qp.arrivals();
        arrivals.has_refused = true;
        // One for a stray packet names a PSN that was never sent, and acknowledges nothing.
        arrivals.owes_ack &= syndrome == Syndrome::SEQUENCE;
        self.send_bare(slot, &nak, way);
    }

    pub(super) fn refuse_packet(&mut self, slot: usize, kind: WqeType, refusal: Refusal, way: Way) {
        let qp = &mut self.qps[slot];
        qp.on_refused(qp.fragment(kind, (true, true), 0), refusal, &mut self.cx);
        let syndrome = match Reply::from(&refusal) {
            Reply::Silence => return,
            Reply::NotReady { timer } => Syndrome::not_ready(timer),
            Reply::Fatal(RequesterStatus::REMOTE_ACCESS) => Syndrome::ACCESS,
            Reply::Fatal(RequesterStatus::REMOTE_OPERATION) => Syndrome::OPERATION,
            Reply::Fatal(_) => Syndrome::INVALID_REQUEST,
        };
        self.send_nak(slot, syndrome, way);
    }
}
