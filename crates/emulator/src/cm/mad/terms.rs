//! The terms that a REQ, a SIDR_REQ or a REP carries, with rdma_cm's IP header.

use super::Extras;
use super::layout::{Fields, rep, req, sidr_req};
use crate::cm::message::{Message, Offer, PortSpace, REP_DATA, REQ_DATA, RejectReason, Request};
use bnxt_re_backend::{Mtu, QpNum, Transport, gid_of};
use std::net::{IpAddr, Ipv4Addr, SocketAddr};

const IP_HEADER_BYTES: usize = 36;

pub fn put_request(fields: &mut Fields, request: &Request, extras: Extras) -> u16 {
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
pub fn get_addresses(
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

pub fn get_request(fields: &Fields) -> Result<Request, RejectReason> {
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

pub fn put_reply(fields: &mut Fields, offer: &Offer, psn: u32, extras: Extras) {
    fields.set(rep::QP, offer.qp.0);
    fields.set(rep::PSN, psn);
    fields.set(rep::RESPONDER_RESOURCES, offer.responder_resources);
    fields.set(rep::INITIATOR_DEPTH, offer.initiator_depth);
    fields.set(rep::ACK_DELAY, extras.ack_delay);
    fields.set(rep::FLOW_CONTROL, offer.flow_control);
    fields.set(rep::RNR_RETRY, offer.rnr_retry);
    fields.set(rep::SRQ, offer.srq);
    fields.set(rep::GUID, extras.guid);
    fields.put(rep::DATA, &offer.private_data);
}

pub fn get_reply(fields: &Fields) -> Message {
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
