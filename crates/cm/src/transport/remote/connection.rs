//! One connection's messages on a network that loses, duplicates and reorders packets.
//!
//! A connection retransmits unanswered messages, answers duplicates, and delivers each message once
//! and in order. What a message means for the program is left to the id table.

use crate::protocol::{State::*, *};
use bnxt_re_backend::{Gid, QpNum, Transport, gid_of};
use std::time::{Duration, Instant};

/// About a second between tries, and 17 s in all.
const RETRY: RetryPolicy = RetryPolicy { timeout: 18, retries: 15 };
/// The limits on a REQ's response timeout: 67 ms to 8.6 s. So a remote host can neither cause a
/// burst of retransmissions nor hold a connection for hours.
const TIMEOUTS: (u8, u8) = (14, 21);
/// The 69 s that our MRAs ask for, as in Linux, and the most that a received MRA is granted.
const SERVICE_TIMEOUT: u8 = 24;
/// How long a closed connection is remembered. It outlasts Linux's retransmissions.
const LINGER: Duration = Duration::from_secs(90);

/// The fields that are the same in all our messages.
pub fn local_fields() -> OptionalFields {
    OptionalFields { retry: RETRY, ack_delay: ACK_DELAY, ..Default::default() }
}

/// What the owner must do after one step of a connection.
#[derive(Default)]
pub struct Actions {
    pub send: Option<Mad>,
    /// The messages for the id table.
    pub deliver: Vec<Message>,
    /// Whether the retries have just run out.
    pub timed_out: bool,
}

impl Actions {
    fn send(send: Option<Mad>) -> Self {
        Self { send, ..Self::default() }
    }
}

#[derive(Clone)]
pub struct Connection {
    /// The address of the local NIC.
    pub own_address: Gid,
    pub address: Gid,
    pub local_id: u32,
    /// The remote communication ID, or zero until it is known.
    pub remote_id: u32,
    /// The number of the rdma_cm id, or zero until that id has sent a message.
    pub handle: u32,
    pub is_active: bool,
    /// From `ReqSent` to `DreqReceived`, or `Closed`.
    pub state: State,
    /// When to retransmit, or once closed when to be forgotten.
    pub deadline: Option<Instant>,
    /// When retransmission ends. It is set when a message is first sent.
    give_up_at: Option<Instant>,
    transport: Transport,
    transaction: u64,
    optional: OptionalFields,
    last_sent: Option<Message>,
    /// The local QP, which a DREQ must name.
    qp: QpNum,
    remote_qp: QpNum,
}

impl Connection {
    /// A connection that is about to send its request.
    pub fn active(own_address: Gid, address: Gid, local_id: u32) -> Self {
        // Linux rejects a QP number that it has lately seen from the same GUID, and our numbers are
        // soon reused. So each connection has its own GUID.
        let guid = 2 << 56 | u64::from(crc32fast::hash(&address.octets()) >> 8) << 32;
        Self {
            own_address,
            address,
            local_id,
            remote_id: 0,
            handle: 0,
            is_active: true,
            state: ReqSent,
            deadline: None,
            give_up_at: None,
            transport: Transport::Rc,
            transaction: local_id.into(),
            optional: OptionalFields { guid: guid | u64::from(local_id), ..local_fields() },
            last_sent: None,
            qp: QpNum(0),
            remote_qp: QpNum(0),
        }
    }

    /// A connection for a received request.
    pub fn passive(id: u32, mad: &Mad, request: &ConnectRequest) -> Self {
        let base = Self::active(gid_of(request.destination.ip()), gid_of(request.source.ip()), id);
        let OptionalFields { mut retry, service, .. } = mad.optional;
        retry.timeout = retry.timeout.clamp(TIMEOUTS.0, TIMEOUTS.1);
        Self {
            remote_id: mad.from,
            is_active: false,
            state: ReqReceived,
            transport: request.transport,
            remote_qp: request.param.qp,
            transaction: mad.transaction,
            optional: OptionalFields { retry, service, ..base.optional },
            ..base
        }
    }

    /// Whether the active side has yet to show that it receives our packets.
    pub fn is_half_open(&self) -> bool {
        matches!(self.state, ReqReceived | RepSent)
    }

    fn mad(&self, body: Body, response_to: MsgResponse) -> Mad {
        let optional = OptionalFields { response_to, ..self.optional };
        Mad {
            transaction: self.transaction,
            from: self.local_id,
            to: self.remote_id,
            body,
            optional,
        }
    }

    fn last_mad(&self, response_to: MsgResponse) -> Option<Mad> {
        Some(self.mad(Body::Message(self.last_sent.clone()?), response_to))
    }

    fn enter(&mut self, state: State, now: Instant) {
        let RetryPolicy { timeout, retries } = self.optional.retry;
        self.give_up_at = Some(now + duration(timeout) * (u32::from(retries) + 1));
        self.state = state;
        self.deadline = match state {
            ReqSent | RepSent | DreqSent => Some(now + duration(timeout)),
            Closed => Some(now + LINGER),
            _ => None,
        };
    }

    /// Sends a message from the id table.
    pub fn send(&mut self, message: Message, now: Instant) -> Actions {
        let response_to = match self.state {
            Closed => return Actions::default(),
            ReqReceived => MsgResponse::Req,
            RepReceived => MsgResponse::Rep,
            _ => MsgResponse::Other,
        };
        let next = match &message {
            Message::Req(request) => {
                (self.transport, self.qp) = (request.transport, request.param.qp);
                ReqSent
            }
            Message::Rep { param, .. } => {
                self.qp = param.qp;
                RepSent
            }
            Message::Rtu => Established,
            Message::Dreq(_) => {
                (self.transaction, self.optional.retry) = (self.local_id.into(), RETRY);
                DreqSent
            }
            Message::Rej { .. } | Message::Drep | Message::SidrRep { .. } => Closed,
        };
        self.enter(next, now);
        // The protocol has no message that withdraws a SIDR_REQ.
        let withdraws_sidr = self.is_active && matches!(message, Message::SidrRep { .. });
        self.last_sent = (!withdraws_sidr).then_some(message);
        Actions::send(self.last_mad(response_to))
    }

    /// The MAD that Linux would send if the process died now.
    pub fn exit_mad(&self, now: Instant) -> Option<Mad> {
        let reject = |reason| Message::empty_rejection(self.transport, reason);
        let message = match self.state {
            ReqSent => reject(RejectReason::TIMEOUT),
            ReqReceived | RepSent | RepReceived => reject(RejectReason::CONSUMER),
            Established => Message::Dreq(self.remote_qp),
            DreqReceived => Message::Drep,
            _ => return None,
        };
        self.clone().send(message, now).send
    }

    /// Stops retransmitting the REP, because the QP has received a packet.
    pub fn skip_rtu(&mut self) -> Actions {
        if self.state == RepSent {
            (self.state, self.deadline) = (Established, None);
        }
        Actions::default()
    }

    /// Whether a MAD that was looked up by one of the two IDs belongs to this connection.
    pub fn matches(&self, source: Gid, at: Gid, mad: &Mad) -> bool {
        // A duplicate of a rejected request may since have been accepted. That REP is stale.
        let is_stale = self.state == Closed
            && matches!(mad.body, Body::Message(Message::Rep { .. }))
            && !matches!(self.last_sent, Some(Message::Rej { .. }));
        (source, at) == (self.address, self.own_address)
            && (self.remote_id == 0 || self.remote_id == mad.from)
            && !is_stale
    }

    /// Answers a duplicate REQ or REP: with an MRA while the program has not answered it.
    fn answer_duplicate(&self, duplicate: MsgResponse) -> Actions {
        Actions::send(match (self.state, &self.last_sent, duplicate) {
            (ReqReceived, _, MsgResponse::Req) | (RepReceived, _, MsgResponse::Rep) => {
                let mra = self.mad(Body::Mra(SERVICE_TIMEOUT), duplicate);
                (self.transport == Transport::Rc).then_some(mra)
            }
            (Established | DreqSent, _, MsgResponse::Rep) if self.is_active => {
                Some(self.mad(Body::Message(Message::Rtu), duplicate))
            }
            (RepSent, _, MsgResponse::Req)
            | (Closed, Some(Message::Rej { .. } | Message::SidrRep { .. }), _) => {
                self.last_mad(duplicate)
            }
            _ => None,
        })
    }

    /// Handles a MAD from the peer.
    pub fn receive(&mut self, mad: Mad, now: Instant) -> Actions {
        use Message::*;
        let mut actions = Actions::default();
        let message = match (mad.body, self.state, mad.optional.response_to) {
            (Body::Message(message), ..) => message,
            (Body::Mra(time), ReqSent, MsgResponse::Req)
            | (Body::Mra(time), RepSent, MsgResponse::Rep) => {
                // Retransmission goes on, since only a duplicate makes the peer resend a lost REJ.
                let granted = now + duration(time.min(SERVICE_TIMEOUT));
                self.give_up_at = self.give_up_at.max(Some(granted));
                return actions;
            }
            _ => return actions,
        };
        let is_rc = self.transport == Transport::Rc;
        let next = match (self.state, &message) {
            (_, Req(_)) => return self.answer_duplicate(MsgResponse::Req),
            // The remote ID may be easy to guess, so alone it can only withdraw a request.
            (_, Rej { .. }) if mad.to == 0 && is_rc && self.is_half_open() => Closed,
            _ if mad.to == 0 => return actions,
            (ReqSent, SidrRep { .. }) if !is_rc => Closed,
            _ if !is_rc => return actions,
            (ReqSent, Rep { param, .. }) if mad.from != 0 => {
                (self.remote_id, self.remote_qp) = (mad.from, param.qp);
                RepReceived
            }
            (_, Rep { .. }) => return self.answer_duplicate(MsgResponse::Rep),
            (RepSent, Rtu) => Established,
            (state, Rej { .. }) if state <= DreqSent => Closed,
            (DreqSent, Drep) => Closed,
            (RepSent | Established, &Dreq(qp)) if qp == self.qp => {
                if self.state == RepSent {
                    // The peer sends a DREQ only after its RTU, so that RTU was lost.
                    actions.deliver.push(Rtu);
                }
                self.transaction = mad.transaction;
                DreqReceived
            }
            (DreqSent | Closed, Dreq(_)) => {
                let drep = self.mad(Body::Message(Drep), MsgResponse::Other);
                actions.send = Some(Mad { transaction: mad.transaction, to: mad.from, ..drep });
                if self.state == Closed {
                    return actions;
                }
                Closed
            }
            _ => return actions,
        };
        self.enter(next, now);
        actions.deliver.push(message);
        actions
    }

    /// Retransmits, or gives up. The connection is not closed, and its deadline has come.
    pub fn on_timeout(&mut self, now: Instant) -> Actions {
        if self.give_up_at.is_some_and(|end| now < end) {
            self.deadline = Some(now + duration(self.optional.retry.timeout));
            return Actions::send(self.last_mad(MsgResponse::Other));
        }
        // Perhaps only the answers were lost, so the peer is sent a REJ.
        let rejection = Message::empty_rejection(self.transport, RejectReason::TIMEOUT);
        Actions { timed_out: true, ..self.send(rejection, now) }
    }
}
