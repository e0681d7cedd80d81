//! Messages as InfiniBand's management datagrams, with rdma_cm's service IDs and IP header.

use super::message::{
    Message, Offer, PortSpace, REJ_DATA, REP_DATA, REQ_DATA, RejectReason, Request, SIDR_REP_DATA,
    SIDR_REQ_DATA, SidrStatus,
};
use crate::control::{Gid, Mtu, QpNum, Transport};
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::time::Duration;

/// Version 1 of the format, the connection manager's class and its version 2, and the method Send.
const PREFIX: [u8; 4] = [1, 7, 2, 3];
const HEADER_BYTES: usize = 24;
const IP_HEADER_BYTES: usize = 36;
/// 134 ms, in which an acknowledgement is promised.
const ACK_DELAY: u8 = 15;

/// A field after the common header: its first byte, the bits before it there, and its width.
#[derive(Clone, Copy)]
struct Field(usize, usize, usize);

const FROM: Field = Field(0, 0, 32);
const TO: Field = Field(4, 0, 32);
const SUBJECT: Field = Field(8, 0, 2);

mod req {
    use super::Field;
    pub const ATTRIBUTE: u16 = 0x10;
    pub const SERVICE: Field = Field(8, 0, 64);
    pub const GUID: Field = Field(16, 0, 64);
    pub const QP: Field = Field(32, 0, 24);
    pub const RESPONDER_RESOURCES: Field = Field(35, 0, 8);
    pub const INITIATOR_DEPTH: Field = Field(39, 0, 8);
    pub const REMOTE_TIMEOUT: Field = Field(43, 0, 5);
    pub const TRANSPORT: Field = Field(43, 5, 2);
    pub const FLOW_CONTROL: Field = Field(43, 7, 1);
    pub const PSN: Field = Field(44, 0, 24);
    pub const LOCAL_TIMEOUT: Field = Field(47, 0, 5);
    pub const RETRY_COUNT: Field = Field(47, 5, 3);
    pub const PARTITION: Field = Field(48, 0, 16);
    pub const MTU: Field = Field(50, 0, 4);
    pub const RNR_RETRY: Field = Field(50, 5, 3);
    pub const RETRIES: Field = Field(51, 0, 4);
    pub const SRQ: Field = Field(51, 4, 1);
    pub const LIDS: Field = Field(52, 0, 32);
    pub const SOURCE_GID: usize = 56;
    pub const DESTINATION_GID: usize = 72;
    pub const TRAFFIC_CLASS: Field = Field(92, 0, 8);
    pub const HOP_LIMIT: Field = Field(93, 0, 8);
    pub const ACK_TIMEOUT: Field = Field(95, 0, 5);
    pub const IP_HEADER: usize = 140;
}

mod mra {
    use super::Field;
    pub const ATTRIBUTE: u16 = 0x11;
    pub const TIMEOUT: Field = Field(9, 0, 5);
}

mod rej {
    use super::Field;
    pub const ATTRIBUTE: u16 = 0x12;
    pub const DETAIL_BYTES: Field = Field(9, 0, 7);
    pub const REASON: Field = Field(10, 0, 16);
    pub const GUID: Field = Field(12, 0, 64);
    pub const DATA: usize = 84;
}

mod rep {
    use super::Field;
    pub const ATTRIBUTE: u16 = 0x13;
    pub const QP: Field = Field(12, 0, 24);
    pub const PSN: Field = Field(20, 0, 24);
    pub const RESPONDER_RESOURCES: Field = Field(24, 0, 8);
    pub const INITIATOR_DEPTH: Field = Field(25, 0, 8);
    pub const ACK_DELAY: Field = Field(26, 0, 5);
    pub const FLOW_CONTROL: Field = Field(26, 7, 1);
    pub const RNR_RETRY: Field = Field(27, 0, 3);
    pub const SRQ: Field = Field(27, 3, 1);
    pub const GUID: Field = Field(28, 0, 64);
    pub const DATA: usize = 36;
}

const RTU: u16 = 0x14;
const DREQ: u16 = 0x15;
const DREQ_QP: Field = Field(8, 0, 24);
const DREP: u16 = 0x16;

mod sidr_req {
    use super::Field;
    pub const ATTRIBUTE: u16 = 0x17;
    pub const PARTITION: Field = Field(4, 0, 16);
    pub const IP_HEADER: usize = 16;
}

mod sidr_rep {
    use super::Field;
    pub const ATTRIBUTE: u16 = 0x18;
    pub const TO: Field = Field(0, 0, 32);
    pub const STATUS: Field = Field(4, 0, 8);
    pub const QP: Field = Field(8, 0, 24);
    pub const SERVICE: Field = Field(12, 0, 64);
    pub const QKEY: Field = Field(20, 0, 32);
    pub const DATA: usize = 96;
}

/// What follows the common header.
struct Fields([u8; Mad::BYTES - HEADER_BYTES]);

impl Fields {
    fn get(&self, Field(at, skipped, width): Field) -> u64 {
        u64::from_be_bytes(self.array(at)) << skipped >> (64 - width)
    }

    fn byte(&self, field: Field) -> u8 {
        self.get(field) as u8
    }

    fn word(&self, field: Field) -> u32 {
        self.get(field) as u32
    }

    fn array<const N: usize>(&self, at: usize) -> [u8; N] {
        *self.0[at..].first_chunk().expect("every field is inside")
    }

    fn data(&self, at: usize, length: usize) -> Vec<u8> {
        self.0[at..][..length].to_vec()
    }

    /// Fills an empty field with the low bits of a value.
    fn set(&mut self, Field(at, skipped, width): Field, value: impl Into<u64>) {
        let bits = u64::from_be_bytes(self.array(at)) | value.into() << (64 - width) >> skipped;
        self.put(at, &bits.to_be_bytes());
    }

    fn put(&mut self, at: usize, bytes: &[u8]) {
        self.0[at..].iter_mut().zip(bytes).for_each(|(place, &byte)| *place = byte);
    }
}

/// The time that one of InfiniBand's exponents stands for.
pub fn duration(exponent: u8) -> Duration {
    Duration::from_nanos(4096 << exponent.min(31))
}

/// An address as a GID.
pub fn gid_of(address: IpAddr) -> Gid {
    match address {
        IpAddr::V4(address) => address.to_ipv6_mapped(),
        IpAddr::V6(address) => address,
    }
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

fn put_request(fields: &mut Fields, request: &Request, extras: Extras) -> u16 {
    let Request { source, destination, ref offer, .. } = *request;
    fields.set(req::SERVICE, request.service());
    let (attribute, at) = match request.transport {
        Transport::Rc => (req::ATTRIBUTE, req::IP_HEADER),
        Transport::Ud => (sidr_req::ATTRIBUTE, sidr_req::IP_HEADER),
    };
    fields.put(at + 1, &[if source.is_ipv4() { 4 << 4 } else { 6 << 4 }]);
    fields.put(at + 2, &source.port().to_be_bytes());
    for (address, end) in [(source, at + 20), (destination, at + IP_HEADER_BYTES)] {
        match address.ip() {
            IpAddr::V4(ip) => fields.put(end - 4, &ip.octets()),
            IpAddr::V6(ip) => fields.put(end - 16, &ip.octets()),
        }
    }
    fields.put(at + IP_HEADER_BYTES, &offer.private_data);
    if request.transport == Transport::Ud {
        fields.set(sidr_req::PARTITION, u16::MAX);
        return attribute;
    }
    fields.set(req::GUID, extras.guid);
    fields.set(req::QP, offer.qp.0);
    fields.set(req::RESPONDER_RESOURCES, offer.responder_resources);
    fields.set(req::INITIATOR_DEPTH, offer.initiator_depth);
    fields.set(req::REMOTE_TIMEOUT, extras.patience.timeout);
    fields.set(req::FLOW_CONTROL, offer.flow_control);
    fields.set(req::PSN, request.psn);
    fields.set(req::LOCAL_TIMEOUT, extras.patience.timeout);
    fields.set(req::RETRY_COUNT, offer.retry_count);
    fields.set(req::PARTITION, u16::MAX);
    fields.set(req::MTU, request.mtu as u8);
    fields.set(req::RNR_RETRY, offer.rnr_retry);
    fields.set(req::RETRIES, extras.patience.retries);
    fields.set(req::SRQ, offer.srq);
    // The permissive LID, as on any routed path.
    fields.set(req::LIDS, u32::MAX);
    fields.put(req::SOURCE_GID, &gid_of(source.ip()).octets());
    fields.put(req::DESTINATION_GID, &gid_of(destination.ip()).octets());
    fields.set(req::TRAFFIC_CLASS, request.traffic_class);
    fields.set(req::HOP_LIMIT, 64_u8);
    fields.set(req::ACK_TIMEOUT, request.ack_timeout);
    attribute
}

/// What a REQ and a SIDR_REQ have in common.
fn get_addresses(
    fields: &Fields,
    transport: Transport,
    at: usize,
    data: usize,
) -> Result<Request, RejectReason> {
    let service = fields.get(req::SERVICE);
    let space = u16::try_from(service >> 16).ok().and_then(PortSpace::from_code);
    let [version, family, port @ ..] = fields.array::<4>(at);
    let address = |end: usize| match (version, family >> 4) {
        (0, 4) => Ok(IpAddr::from(Ipv4Addr::from(fields.array::<4>(end - 4)))),
        (0, 6) => Ok(IpAddr::from(fields.array::<16>(end - 16))),
        _ => Err(RejectReason::INVALID_SERVICE_ID),
    };
    Ok(Request {
        space: space.ok_or(RejectReason::INVALID_SERVICE_ID)?,
        transport,
        source: SocketAddr::new(address(at + 20)?, u16::from_be_bytes(port)),
        destination: SocketAddr::new(address(at + IP_HEADER_BYTES)?, service as u16),
        traffic_class: 0,
        ack_timeout: 0,
        mtu: Mtu::B256,
        psn: 0,
        offer: Offer { private_data: fields.data(at + IP_HEADER_BYTES, data), ..Offer::default() },
    })
}

fn get_request(fields: &Fields) -> Result<Request, RejectReason> {
    let request = get_addresses(fields, Transport::Rc, req::IP_HEADER, REQ_DATA)?;
    if fields.get(req::TRANSPORT) != 0 {
        return Err(RejectReason::INVALID_TRANSPORT);
    }
    let mtu = Mtu::ALL.into_iter().find(|&mtu| mtu as u8 == fields.byte(req::MTU));
    Ok(Request {
        traffic_class: fields.byte(req::TRAFFIC_CLASS),
        ack_timeout: fields.byte(req::ACK_TIMEOUT),
        mtu: mtu.ok_or(RejectReason::INVALID_MTU)?,
        psn: fields.word(req::PSN),
        offer: Offer {
            qp: QpNum(fields.word(req::QP)),
            responder_resources: fields.byte(req::RESPONDER_RESOURCES),
            initiator_depth: fields.byte(req::INITIATOR_DEPTH),
            flow_control: fields.get(req::FLOW_CONTROL) != 0,
            retry_count: fields.byte(req::RETRY_COUNT),
            rnr_retry: fields.byte(req::RNR_RETRY),
            srq: fields.get(req::SRQ) != 0,
            ..request.offer
        },
        ..request
    })
}

fn put_reply(fields: &mut Fields, offer: &Offer, psn: u32, guid: u64) {
    fields.set(rep::QP, offer.qp.0);
    fields.set(rep::PSN, psn);
    fields.set(rep::RESPONDER_RESOURCES, offer.responder_resources);
    fields.set(rep::INITIATOR_DEPTH, offer.initiator_depth);
    fields.set(rep::ACK_DELAY, ACK_DELAY);
    fields.set(rep::FLOW_CONTROL, offer.flow_control);
    fields.set(rep::RNR_RETRY, offer.rnr_retry);
    fields.set(rep::SRQ, offer.srq);
    fields.set(rep::GUID, guid);
    fields.put(rep::DATA, &offer.private_data);
}

fn get_reply(fields: &Fields) -> Message {
    let offer = Offer {
        qp: QpNum(fields.word(rep::QP)),
        responder_resources: fields.byte(rep::RESPONDER_RESOURCES),
        initiator_depth: fields.byte(rep::INITIATOR_DEPTH),
        flow_control: fields.get(rep::FLOW_CONTROL) != 0,
        rnr_retry: fields.byte(rep::RNR_RETRY),
        srq: fields.get(rep::SRQ) != 0,
        private_data: fields.data(rep::DATA, REP_DATA),
        ..Offer::default()
    };
    Message::Rep { offer, psn: fields.word(rep::PSN) }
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
                put_reply(fields, offer, *psn, extras.guid);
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
