//! The connection parameters in a REQ, a SIDR_REQ and a REP, and rdma_cm's IP header.

use super::OptionalFields;
use super::layout::{Fields, rep, req, sidr_req};
use crate::protocol::{
    ConnParam, ConnectRequest, Message, PortSpace, REP_DATA, REQ_DATA, RejectReason,
};
use bnxt_re_backend::{Mtu, QpNum, Transport, gid_of};
use std::net::{IpAddr, Ipv4Addr, SocketAddr};

/// The size of `struct cma_hdr`, which starts a request's private data.
const IP_HEADER_BYTES: usize = 36;

/// Writes a REQ or a SIDR_REQ, and returns its attribute ID.
pub fn put_request(fields: &mut Fields, request: &ConnectRequest, optional: OptionalFields) -> u16 {
    let ConnectRequest { source, destination, ref param, .. } = *request;
    fields.set(req::SERVICE, u64::from(request.space.code()) << 16 | u64::from(destination.port()));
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
    fields.put(at + IP_HEADER_BYTES, &param.private_data);
    if request.transport == Transport::Ud {
        fields.set(sidr_req::PKEY, u16::MAX);
        return attribute;
    }
    fields.set(req::GUID, optional.guid);
    fields.set(req::QP, param.qp.0);
    fields.set(req::RESPONDER_RESOURCES, param.responder_resources);
    fields.set(req::INITIATOR_DEPTH, param.initiator_depth);
    fields.set(req::REMOTE_TIMEOUT, optional.retry.timeout);
    fields.set(req::FLOW_CONTROL, param.flow_control);
    fields.set(req::PSN, request.psn);
    fields.set(req::LOCAL_TIMEOUT, optional.retry.timeout);
    fields.set(req::RETRY_COUNT, param.retry_count);
    fields.set(req::PKEY, u16::MAX);
    fields.set(req::MTU, request.mtu as u8);
    fields.set(req::RNR_RETRY, param.rnr_retry);
    fields.set(req::RETRIES, optional.retry.retries);
    fields.set(req::SRQ, param.srq);
    // The permissive LID, as on any routed path.
    fields.set(req::LIDS, u32::MAX);
    fields.put(req::SOURCE_GID, &gid_of(source.ip()).octets());
    fields.put(req::DESTINATION_GID, &gid_of(destination.ip()).octets());
    fields.set(req::TRAFFIC_CLASS, request.traffic_class);
    fields.set(req::HOP_LIMIT, 64_u8);
    fields.set(req::ACK_TIMEOUT, request.ack_timeout);
    attribute
}

/// Reads what a REQ and a SIDR_REQ share: the service ID, the IP header at offset `at`, and `data`
/// bytes of private data.
pub fn get_addresses(
    fields: &Fields,
    transport: Transport,
    at: usize,
    data: usize,
) -> Result<ConnectRequest, RejectReason> {
    let service = fields.get(req::SERVICE);
    let space = u16::try_from(service >> 16).ok().and_then(PortSpace::from_code);
    let [version, family, port @ ..] = fields.array::<4>(at);
    let address = |end: usize| match (version, family >> 4) {
        (0, 4) => Ok(IpAddr::from(Ipv4Addr::from(fields.array::<4>(end - 4)))),
        (0, 6) => Ok(IpAddr::from(fields.array::<16>(end - 16))),
        _ => Err(RejectReason::INVALID_SERVICE_ID),
    };
    Ok(ConnectRequest {
        space: space.ok_or(RejectReason::INVALID_SERVICE_ID)?,
        transport,
        source: SocketAddr::new(address(at + 20)?, u16::from_be_bytes(port)),
        destination: SocketAddr::new(address(at + IP_HEADER_BYTES)?, service as u16),
        traffic_class: 0,
        ack_timeout: 0,
        mtu: Mtu::B256,
        psn: 0,
        param: ConnParam {
            private_data: fields.data(at + IP_HEADER_BYTES, data),
            ..ConnParam::default()
        },
    })
}

pub fn get_request(fields: &Fields) -> Result<ConnectRequest, RejectReason> {
    let request = get_addresses(fields, Transport::Rc, req::IP_HEADER, REQ_DATA)?;
    if fields.get(req::TRANSPORT) != 0 {
        return Err(RejectReason::INVALID_TRANSPORT);
    }
    let mtu = Mtu::ALL.into_iter().find(|&mtu| mtu as u8 == fields.byte(req::MTU));
    Ok(ConnectRequest {
        traffic_class: fields.byte(req::TRAFFIC_CLASS),
        ack_timeout: fields.byte(req::ACK_TIMEOUT),
        mtu: mtu.ok_or(RejectReason::INVALID_MTU)?,
        psn: fields.word(req::PSN),
        param: ConnParam {
            qp: QpNum(fields.word(req::QP)),
            responder_resources: fields.byte(req::RESPONDER_RESOURCES),
            initiator_depth: fields.byte(req::INITIATOR_DEPTH),
            flow_control: fields.get(req::FLOW_CONTROL) != 0,
            retry_count: fields.byte(req::RETRY_COUNT),
            rnr_retry: fields.byte(req::RNR_RETRY),
            srq: fields.get(req::SRQ) != 0,
            ..request.param
        },
        ..request
    })
}

pub fn put_reply(fields: &mut Fields, param: &ConnParam, psn: u32, optional: OptionalFields) {
    fields.set(rep::QP, param.qp.0);
    fields.set(rep::PSN, psn);
    fields.set(rep::RESPONDER_RESOURCES, param.responder_resources);
    fields.set(rep::INITIATOR_DEPTH, param.initiator_depth);
    fields.set(rep::ACK_DELAY, optional.ack_delay);
    fields.set(rep::FLOW_CONTROL, param.flow_control);
    fields.set(rep::RNR_RETRY, param.rnr_retry);
    fields.set(rep::SRQ, param.srq);
    fields.set(rep::GUID, optional.guid);
    fields.put(rep::DATA, &param.private_data);
}

pub fn get_reply(fields: &Fields) -> Message {
    let param = ConnParam {
        qp: QpNum(fields.word(rep::QP)),
        responder_resources: fields.byte(rep::RESPONDER_RESOURCES),
        initiator_depth: fields.byte(rep::INITIATOR_DEPTH),
        flow_control: fields.get(rep::FLOW_CONTROL) != 0,
        rnr_retry: fields.byte(rep::RNR_RETRY),
        srq: fields.get(rep::SRQ) != 0,
        private_data: fields.data(rep::DATA, REP_DATA),
        ..ConnParam::default()
    };
    Message::Rep { param, psn: fields.word(rep::PSN) }
}
