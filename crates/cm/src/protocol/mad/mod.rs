//! CM messages as management datagrams (MADs), in the formats of the InfiniBand specification.

mod layout;
mod parameters;

use super::{ConnParam, Message, REJ_DATA, RejectReason, SIDR_REP_DATA, SIDR_REQ_DATA, SidrStatus};
use bnxt_re_backend::{QpNum, Transport};
use layout::*;
use parameters::{get_addresses, get_reply, get_request, put_reply, put_request};

/// The start of the common header: base version 1, the CM class, class version 2, method Send.
const PREFIX: [u8; 4] = [1, 7, 2, 3];

/// The message that an MRA or a REJ answers.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum MsgResponse {
    /// A REQ.
    #[default]
    Req,
    /// A REP.
    Rep,
    /// Neither.
    Other,
}

/// How both sides retransmit an unanswered message. The active side sets it in its REQ.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct RetryPolicy {
    /// The CM response timeout, as a time exponent.
    pub timeout: u8,
    /// The maximum number of CM retries.
    pub retries: u8,
}

/// The content of a MAD.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Body {
    /// A message for the state machine.
    Message(Message),
    /// A message receipt acknowledgement, with its service timeout as a time exponent.
    Mra(u8),
    /// A request that no rdma_cm id could listen for, with the reason for rejecting it.
    Unsupported(Transport, RejectReason),
}

/// The fields that only some messages carry. In other messages they decode as their defaults.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct OptionalFields {
    /// In a REQ, a REP and a REJ for a timeout: the sender's CA GUID.
    pub guid: u64,
    /// In a REQ.
    pub retry: RetryPolicy,
    /// In a REP: the target ACK delay, as a time exponent.
    pub ack_delay: u8,
    /// In an MRA or a REJ.
    pub response_to: MsgResponse,
    /// In a SIDR_REP, and in a decoded request: the service ID.
    pub service: u64,
}

/// A MAD of the CM class.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Mad {
    /// The transaction ID. A response has that of its request.
    pub transaction: u64,
    /// The sender's communication ID, or zero.
    pub from: u32,
    /// The receiver's communication ID, or zero.
    pub to: u32,
    /// The message.
    pub body: Body,
    /// The fields that depend on the kind of message.
    pub optional: OptionalFields,
}

impl Mad {
    /// The size of every MAD.
    pub const BYTES: usize = 256;

    /// Fills in the fields, and returns the message's attribute ID.
    fn put(&self, fields: &mut Fields) -> u16 {
        let optional = self.optional;
        if let Body::Message(Message::SidrRep { error, param }) = &self.body {
            fields.set(sidr_rep::TO, self.to);
            fields.set(sidr_rep::STATUS, error.map_or(0, |status| status.0));
            fields.set(sidr_rep::QP, param.qp.0);
            fields.set(sidr_rep::SERVICE, optional.service);
            fields.set(sidr_rep::QKEY, param.qkey);
            fields.put(sidr_rep::DATA, &param.private_data);
            return sidr_rep::ATTRIBUTE;
        }
        fields.set(FROM, self.from);
        if let Body::Message(Message::Req(request)) = &self.body {
            return put_request(fields, request, optional);
        }
        fields.set(TO, self.to);
        match &self.body {
            Body::Message(Message::Rep { param, psn }) => {
                put_reply(fields, param, *psn, optional);
                rep::ATTRIBUTE
            }
            Body::Message(Message::Rej { reason, private_data }) => {
                fields.set(MSG_RESPONSE, optional.response_to as u8);
                fields.set(rej::REASON, reason.0);
                // The sender may not know the receiver's ID yet, so its GUID identifies it.
                if *reason == RejectReason::TIMEOUT {
                    fields.set(rej::ARI_BYTES, 8_u8);
                    fields.set(rej::GUID, optional.guid);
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
            Body::Mra(timeout) => {
                fields.set(MSG_RESPONSE, optional.response_to as u8);
                fields.set(mra::TIMEOUT, *timeout);
                mra::ATTRIBUTE
            }
            // `Unsupported`: a REQ whose service ID is zero.
            _ => req::ATTRIBUTE,
        }
    }

    /// The MAD as it is sent.
    pub fn encode(&self) -> [u8; Self::BYTES] {
        let (mut fields, mut bytes) = (Fields([0; _]), [0; _]);
        bytes[..4].copy_from_slice(&PREFIX);
        bytes[8..16].copy_from_slice(&self.transaction.to_be_bytes());
        bytes[16..18].copy_from_slice(&self.put(&mut fields).to_be_bytes());
        bytes[HEADER_BYTES..].copy_from_slice(&fields.0);
        bytes
    }

    /// Parses a MAD. Returns `None` for other classes, and for the alternate path messages.
    pub fn decode(bytes: &[u8]) -> Option<Self> {
        let (header, fields) = bytes.split_first_chunk::<HEADER_BYTES>()?;
        let fields = &Fields(fields.try_into().ok().filter(|_| header.starts_with(&PREFIX))?);
        let (mut from, mut to, mut optional) =
            (fields.word(FROM), fields.word(TO), OptionalFields::default());
        let response_to = match fields.byte(MSG_RESPONSE) {
            0 => MsgResponse::Req,
            1 => MsgResponse::Rep,
            _ => MsgResponse::Other,
        };
        let request_body = |transport, request: Result<_, _>| {
            request.map_or_else(
                |reason| Body::Unsupported(transport, reason),
                |request| Body::Message(Message::Req(request)),
            )
        };
        let body = match u16::from_be_bytes([header[16], header[17]]) {
            req::ATTRIBUTE => {
                (to, optional.service) = (0, fields.get(req::SERVICE));
                optional.guid = fields.get(req::GUID);
                optional.retry.timeout = fields.byte(req::LOCAL_TIMEOUT);
                optional.retry.retries = fields.byte(req::RETRIES);
                request_body(Transport::Rc, get_request(fields))
            }
            sidr_req::ATTRIBUTE => {
                (to, optional.service) = (0, fields.get(req::SERVICE));
                let request =
                    get_addresses(fields, Transport::Ud, sidr_req::IP_HEADER, SIDR_REQ_DATA);
                request_body(Transport::Ud, request)
            }
            mra::ATTRIBUTE => {
                optional.response_to = response_to;
                Body::Mra(fields.byte(mra::TIMEOUT))
            }
            rej::ATTRIBUTE => {
                let reason = RejectReason(fields.get(rej::REASON) as u16);
                optional.response_to = response_to;
                if reason == RejectReason::TIMEOUT {
                    optional.guid = fields.get(rej::GUID);
                }
                let private_data = fields.data(rej::DATA, REJ_DATA);
                Body::Message(Message::Rej { reason, private_data })
            }
            rep::ATTRIBUTE => {
                optional.guid = fields.get(rep::GUID);
                optional.ack_delay = fields.byte(rep::ACK_DELAY);
                Body::Message(get_reply(fields))
            }
            RTU => Body::Message(Message::Rtu),
            DREQ => Body::Message(Message::Dreq(QpNum(fields.word(DREQ_QP)))),
            DREP => Body::Message(Message::Drep),
            sidr_rep::ATTRIBUTE => {
                (from, to) = (0, fields.word(sidr_rep::TO));
                optional.service = fields.get(sidr_rep::SERVICE);
                let param = ConnParam {
                    qp: QpNum(fields.word(sidr_rep::QP)),
                    qkey: fields.word(sidr_rep::QKEY),
                    private_data: fields.data(sidr_rep::DATA, SIDR_REP_DATA),
                    ..ConnParam::default()
                };
                let error = Some(SidrStatus(fields.byte(sidr_rep::STATUS))).filter(|it| it.0 != 0);
                Body::Message(Message::SidrRep { error, param })
            }
            _ => return None,
        };
        let transaction = u64::from_be_bytes(*header[8..].first_chunk()?);
        Some(Self { transaction, from, to, body, optional })
    }
}
