//! One connection's messages on a network that loses, repeats and reorders them.
//!
//! A conversation repeats what has no answer, answers what is repeated, and passes each message
//! on once and in order. What a message means is left to the rules.

use super::attributes::ACK_DELAY;
use super::mad::{Body, Extras, Mad, Patience, Subject, duration};
use super::message::{Message, RejectReason};
use bnxt_re_backend::{Gid, QpNum, Transport};
use std::time::{Duration, Instant};

/// About a second between tries, and 17 s in all.
const PATIENCE: Patience = Patience { timeout: 18, retries: 15 };
/// What a caller may ask for: 67 ms to 8.6 s. It can neither draw a burst nor hold us for hours.
const TIMEOUTS: (u8, u8) = (14, 21);
/// The 69 s that an MRA asks for, as in Linux, and the most that it is granted.
const SERVICE_TIMEOUT: u8 = 24;
/// How long one that is over is remembered. It outlasts Linux's repeats.
const LINGER: Duration = Duration::from_secs(90);

/// What all of our messages say of this end.
pub fn own_extras() -> Extras {
    Extras { patience: PATIENCE, ack_delay: ACK_DELAY, ..Extras::default() }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stage {
    /// Our REQ has no answer.
    Calling,
    /// The program has not answered a REQ.
    Called,
    /// Our REP has no answer.
    Accepting,
    /// The program has not answered a REP.
    Accepted,
    Open,
    /// Our DREQ has no answer.
    Parting,
    /// The program has not answered a DREQ.
    Left,
    Over,
}

/// What a step leads to.
#[derive(Default)]
pub struct Effects {
    pub to_peer: Option<Mad>,
    pub to_rules: Vec<Message>,
    /// Whether the peer has just been given up on.
    pub is_silent: bool,
}

pub struct Conversation {
    pub address: Gid,
    /// Our communication id, and the other end's or zero.
    pub own: u32,
    pub remote: u32,
    /// The id that the rules use for it, once they have said.
    pub id: u32,
    pub is_caller: bool,
    pub stage: Stage,
    /// When to repeat the last message, or to be forgotten.
    pub deadline: Option<Instant>,
    give_up_at: Instant,
    transport: Transport,
    transaction: u64,
    extras: Extras,
    last_said: Option<Message>,
    /// Our QP, which a DREQ must name.
    qp: QpNum,
}

impl Conversation {
    /// One that is about to send its request.
    pub fn outgoing(address: Gid, own: u32, now: Instant) -> Self {
        // Linux refuses a QP number that it has lately seen from the same GUID, and ours are soon
        // used again. So each connection has a GUID to itself.
        let guid = 2 << 56 | u64::from(crc32fast::hash(&address.octets()) >> 8) << 32;
        Self {
            address,
            own,
            remote: 0,
            id: 0,
            is_caller: true,
            stage: Stage::Calling,
            deadline: None,
            give_up_at: now,
            transport: Transport::Rc,
            transaction: own.into(),
            extras: Extras { guid: guid | u64::from(own), ..own_extras() },
            last_said: None,
            qp: QpNum(0),
        }
    }

    /// One that a request has begun.
    pub fn incoming(address: Gid, own: u32, now: Instant, mad: &Mad, transport: Transport) -> Self {
        let fresh = Self::outgoing(address, own, now);
        let Extras { mut patience, service, .. } = mad.extras;
        patience.timeout = patience.timeout.clamp(TIMEOUTS.0, TIMEOUTS.1);
        Self {
            remote: mad.from,
            is_caller: false,
            stage: Stage::Called,
            transport,
            transaction: mad.transaction,
            extras: Extras { patience, service, ..fresh.extras },
            ..fresh
        }
    }

    /// Whether a caller has begun it, and has yet to show that it hears us.
    pub fn is_half_open(&self) -> bool {
        matches!(self.stage, Stage::Called | Stage::Accepting)
    }

    fn mad(&self, body: Body, subject: Subject) -> Option<Mad> {
        let (transaction, extras) = (self.transaction, Extras { subject, ..self.extras });
        Some(Mad { transaction, from: self.own, to: self.remote, body, extras })
    }

    fn repeat(&self, subject: Subject) -> Option<Mad> {
        self.mad(Body::Message(self.last_said.clone()?), subject)
    }

    fn enter(&mut self, stage: Stage, now: Instant) {
        let Patience { timeout, retries } = self.extras.patience;
        self.give_up_at = now + duration(timeout) * (u32::from(retries) + 1);
        self.stage = stage;
        self.deadline = match stage {
            Stage::Calling | Stage::Accepting | Stage::Parting => Some(now + duration(timeout)),
            Stage::Over => Some(now + LINGER),
            _ => None,
        };
    }

    /// The rules have a message for the peer.
    pub fn say(&mut self, message: Message, now: Instant) -> Effects {
        let subject = match self.stage {
            Stage::Over => return Effects::default(),
            Stage::Called => Subject::Req,
            Stage::Accepted => Subject::Rep,
            _ => Subject::Other,
        };
        let next = match &message {
            Message::Req(request) => {
                (self.transport, self.qp) = (request.transport, request.offer.qp);
                Stage::Calling
            }
            Message::Rep { offer, .. } => {
                self.qp = offer.qp;
                Stage::Accepting
            }
            Message::Rtu => Stage::Open,
            Message::Dreq(_) => {
                (self.transaction, self.extras.patience) = (self.own.into(), PATIENCE);
                Stage::Parting
            }
            Message::Rej { .. } | Message::Drep | Message::SidrRep { .. } => Stage::Over,
        };
        self.enter(next, now);
        // Nothing withdraws a SIDR_REQ.
        let is_said = !(self.is_caller && matches!(message, Message::SidrRep { .. }));
        self.last_said = is_said.then_some(message);
        Effects { to_peer: self.repeat(subject), ..Effects::default() }
    }

    /// The QP has had a message, so the RTU is not needed.
    pub fn confirm(&mut self, now: Instant) {
        if self.stage == Stage::Accepting {
            self.enter(Stage::Open, now);
        }
    }

    /// Whether a datagram from the peer's address, with one of the two ids, is part of it.
    pub fn owns(&self, mad: &Mad) -> bool {
        // A request that was repeated after its refusal may since have been accepted.
        let is_too_late = self.stage == Stage::Over
            && matches!(mad.body, Body::Message(Message::Rep { .. }))
            && !matches!(self.last_said, Some(Message::Rej { .. }));
        (self.remote == 0 || self.remote == mad.from) && !is_too_late
    }

    /// The answer to a REQ or a REP that has come before.
    fn answer_again(&self, subject: Subject) -> Option<Mad> {
        match (self.stage, &self.last_said, subject) {
            (Stage::Called, _, Subject::Req) | (Stage::Accepted, _, Subject::Rep) => self
                .mad(Body::Wait(SERVICE_TIMEOUT), subject)
                .filter(|_| self.transport == Transport::Rc),
            (Stage::Open | Stage::Parting, _, Subject::Rep) if self.is_caller => {
                self.mad(Body::Message(Message::Rtu), subject)
            }
            (Stage::Accepting, _, Subject::Req)
            | (Stage::Over, Some(Message::Rej { .. } | Message::SidrRep { .. }), _) => {
                self.repeat(subject)
            }
            _ => None,
        }
    }

    /// A datagram has come from the peer.
    pub fn hear(&mut self, mad: Mad, now: Instant) -> Effects {
        use {Message::*, Stage::*};
        let mut effects = Effects::default();
        let message = match (mad.body, self.stage, mad.extras.subject) {
            (Body::Message(message), ..) => message,
            (Body::Wait(time), Calling, Subject::Req)
            | (Body::Wait(time), Accepting, Subject::Rep) => {
                // The repeats go on, since a REJ that is lost is only sent again when asked for.
                self.give_up_at = self.give_up_at.max(now + duration(time.min(SERVICE_TIMEOUT)));
                return effects;
            }
            _ => return effects,
        };
        let is_connection = self.transport == Transport::Rc;
        let next = match (self.stage, &message) {
            (_, Req(_)) => return Effects { to_peer: self.answer_again(Subject::Req), ..effects },
            // The caller's id may be easy to guess. Alone, it serves only to withdraw a request.
            (_, Rej { .. }) if mad.to == 0 && is_connection && self.is_half_open() => Over,
            _ if mad.to == 0 => return effects,
            (Calling, SidrRep { .. }) if !is_connection => Over,
            _ if !is_connection => return effects,
            (Calling, Rep { .. }) if mad.from != 0 => {
                self.remote = mad.from;
                Accepted
            }
            (_, Rep { .. }) => {
                return Effects { to_peer: self.answer_again(Subject::Rep), ..effects };
            }
            (Accepting, Rtu) => Open,
            (Calling | Called | Accepting | Accepted | Open | Parting, Rej { .. }) => Over,
            (Parting, Drep) => Over,
            (Accepting | Open, &Dreq(qp)) if qp == self.qp => {
                if self.stage == Accepting {
                    // Only a caller that has sent its RTU sends this.
                    effects.to_rules.push(Rtu);
                }
                self.transaction = mad.transaction;
                Left
            }
            (Parting | Over, Dreq(_)) => {
                let answer = self.mad(Body::Message(Drep), Subject::Other);
                let transaction = mad.transaction;
                effects.to_peer = answer.map(|answer| Mad { transaction, to: mad.from, ..answer });
                if self.stage == Over {
                    return effects;
                }
                Over
            }
            _ => return effects,
        };
        self.enter(next, now);
        effects.to_rules.push(message);
        effects
    }

    /// Its deadline has come, and it is not over.
    pub fn wake(&mut self, now: Instant) -> Effects {
        if now < self.give_up_at {
            self.deadline = Some(now + duration(self.extras.patience.timeout));
            return Effects { to_peer: self.repeat(Subject::Other), ..Effects::default() };
        }
        // It may be only the answers that are lost, so the peer is told.
        let farewell = Message::bare_refusal(self.transport, RejectReason::TIMEOUT);
        let to_peer = self.say(farewell, now).to_peer;
        Effects { to_peer, is_silent: true, ..Effects::default() }
    }
}
