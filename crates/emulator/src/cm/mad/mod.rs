//! Messages as InfiniBand's management datagrams.

mod layout;
mod terms;

use super::message::{
    Message, Offer, REJ_DATA, RejectReason, SIDR_REP_DATA, SIDR_REQ_DATA, SidrStatus,
};
use bnxt_re_backend::{QpNum, Transport};
use layout::{
    DREP, DREQ, DREQ_QP, FROM, Fields, RTU, SUBJECT, TO, mra, rej, rep, req, sidr_rep, sidr_req,
};
use std::time::Duration;
use terms::{get_addresses, get_reply, get_request, put_reply, put_request};

/// Version 1 of the format, the connection manager's class and its version 2, and the method Send.
const PREFIX: [u8; 4] = [1, 7, 2, 3];
const HEADER_BYTES: usize = 24;

/// The time that one of InfiniBand's exponents stands for.
pub fn duration(exponent: u8) -> Duration {
    Duration::from_nanos(4096 << exponent.min(31))
}

/// The message that an MRA or a REJ answers.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Subject {
    /// A REQ.
    #[default]
    Req,
    /// A REP.
    Rep,
    /// Neither.
    Other,
}

/// How both sides repeat a message that has no answer. The caller's REQ says.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Patience {
    /// The exponent of the time between tries.
    pub timeout: u8,
    /// The tries after the first.
    pub retries: u8,
}

/// What a datagram says.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Body {
    /// A message for the rules.
    Message(Message),
    /// An MRA: the answer may take the time of this exponent.
    Wait(u8),
    /// A request of a kind that nothing here can listen for, and why.
    Foreign(Transport, RejectReason),
}

/// The fields that only some messages carry. The others read as their defaults.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Extras {
    /// In a REQ, a REP and the REJ of a sender that has given up: its adapter's GUID.
    pub guid: u64,
    /// In a REQ.
    pub patience: Patience,
    /// In a REP: the exponent of the time in which its adapter acknowledges a request.
    pub ack_delay: u8,
    /// In an MRA or a REJ.
    pub subject: Subject,
    /// In a SIDR_REP, and as read from a request: the service ID.
    pub service: u64,
}

/// A management datagram of the connection manager.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Mad {
    /// An answer has that of its question.
    pub transaction: u64,
    /// The sender's communication id, or zero.
    pub from: u32,
    /// The receiver's, or zero.
    pub to: u32,
    /// What it says.
    pub body: Body,
    /// The rest.
    pub extras: Extras,
}

impl Mad {
    /// The size of every one.
    pub const BYTES: usize = 256;

    /// Fills in the fields, and gives the attribute that names the message.
    fn put(&self, fields: &mut Fields) -> u16 {
        let extras = self.extras;
        if let Body::Message(Message::SidrRep { refusal, offer }) = &self.body {
            fields.set(sidr_rep::TO, self.to);
            fields.set(sidr_rep::STATUS, refusal.map_or(0, |status| status.0));
            fields.set(sidr_rep::QP, offer.qp.0);
            fields.set(sidr_rep::SERVICE, extras.service);
            fields.set(sidr_rep::QKEY, offer.qkey);
            fields.put(sidr_rep::DATA, &offer.private_data);
            return sidr_rep::ATTRIBUTE;
        }
        fields.set(FROM, self.from);
        if let Body::Message(Message::Req(request)) = &self.body {
            return put_request(fields, request, extras);
        }
        fields.set(TO, self.to);
        match &self.body {
            Body::Message(Message::Rep { offer, psn }) => {
                put_reply(fields, offer, *psn, extras);
                rep::ATTRIBUTE
            }
            Body::Message(Message::Rej { reason, private_data }) => {
                fields.set(SUBJECT, extras.subject as u8);
                fields.set(rej::REASON, reason.0);
                // Its sender may not know the other's id, so the GUID helps to find it.
                if *reason == RejectReason::TIMEOUT {
                    fields.set(rej::DETAIL_BYTES, 8_u8);
                    fields.set(rej::GUID, extras.guid);
                }
                fields.put(rej::DATA, private_data);
                rej::ATTRIBUTE
            }
            Body::Message(Message::Dreq(qp)) => {
                fields.set(DREQ_QP, qp.0);
                DREQ
            }
            Body::Message(Message::Rtu) => RTU,
            Body::Message(Message::Drep) => DREP,
            Body::Wait(timeout) => {
                fields.set(SUBJECT, extras.subject as u8);
                fields.set(mra::TIMEOUT, *timeout);
                mra::ATTRIBUTE
            }
            // A request for no service.
            _ => req::ATTRIBUTE,
        }
    }

    /// Its bytes.
    pub fn encode(&self) -> [u8; Self::BYTES] {
        let (mut fields, mut bytes) = (Fields([0; _]), [0; _]);
        bytes[..4].copy_from_slice(&PREFIX);
        bytes[8..16].copy_from_slice(&self.transaction.to_be_bytes());
        bytes[16..18].copy_from_slice(&self.put(&mut fields).to_be_bytes());
        bytes[HEADER_BYTES..].copy_from_slice(&fields.0);
        bytes
    }

    /// Reads one. It gives nothing for another class's, or for a message about alternate paths.
    pub fn decode(bytes: &[u8]) -> Option<Self> {
        let (header, fields) = bytes.split_first_chunk::<HEADER_BYTES>()?;
        let fields = &Fields(fields.try_into().ok().filter(|_| header.starts_with(&PREFIX))?);
        let (mut from, mut to, mut extras) =
            (fields.word(FROM), fields.word(TO), Extras::default());
        let subject = [Subject::Req, Subject::Rep].get(usize::from(fields.byte(SUBJECT))).copied();
        let subject = subject.unwrap_or(Subject::Other);
        let asked = |transport, request: Result<_, _>| {
            request.map_or_else(
                |reason| Body::Foreign(transport, reason),
                |request| Body::Message(Message::Req(request)),
            )
        };
        let body = match u16::from_be_bytes([header[16], header[17]]) {
            req::ATTRIBUTE => {
                (to, extras.service) = (0, fields.get(req::SERVICE));
                extras.guid = fields.get(req::GUID);
                extras.patience.timeout = fields.byte(req::LOCAL_TIMEOUT);
                extras.patience.retries = fields.byte(req::RETRIES);
                asked(Transport::Rc, get_request(fields))
            }
            sidr_req::ATTRIBUTE => {
                (to, extras.service) = (0, fields.get(req::SERVICE));
                let request =
                    get_addresses(fields, Transport::Ud, sidr_req::IP_HEADER, SIDR_REQ_DATA);
                asked(Transport::Ud, request)
            }
            mra::ATTRIBUTE => {
                extras.subject = subject;
                Body::Wait(fields.byte(mra::TIMEOUT))
            }
            rej::ATTRIBUTE => {
                let reason = RejectReason(fields.get(rej::REASON) as u16);
                extras.subject = subject;
                if reason == RejectReason::TIMEOUT {
                    extras.guid = fields.get(rej::GUID);
                }
                let private_data = fields.data(rej::DATA, REJ_DATA);
                Body::Message(Message::Rej { reason, private_data })
            }
            rep::ATTRIBUTE => {
                extras.guid = fields.get(rep::GUID);
                extras.ack_delay = fields.byte(rep::ACK_DELAY);
                Body::Message(get_reply(fields))
            }
            RTU => Body::Message(Message::Rtu),
            DREQ => Body::Message(Message::Dreq(QpNum(fields.word(DREQ_QP)))),
            DREP => Body::Message(Message::Drep),
            sidr_rep::ATTRIBUTE => {
                (from, to) = (0, fields.word(sidr_rep::TO));
                extras.service = fields.get(sidr_rep::SERVICE);
                let offer = Offer {
                    qp: QpNum(fields.word(sidr_rep::QP)),
                    qkey: fields.word(sidr_rep::QKEY),
                    private_data: fields.data(sidr_rep::DATA, SIDR_REP_DATA),
                    ..Offer::default()
                };
                let refusal =
                    Some(SidrStatus(fields.byte(sidr_rep::STATUS))).filter(|it| it.0 != 0);
                Body::Message(Message::SidrRep { refusal, offer })
            }
            _ => return None,
        };
        let transaction = u64::from_be_bytes(*header[8..].first_chunk()?);
        Some(Self { transaction, from, to, body, extras })
    }
}
