//! Encodes the connection manager's replies and events in the kernel's layouts.

use super::abi::{
    Address, EventReply, IndexedRouteReply, PathRecord, RawConnParam, RawUdParam, RouteReply, event,
};
use crate::device::codes::{RawAttributes, RawPath};
use crate::device::identity::{DEFAULT_PKEY, guid};
use crate::device::removal::kernel_index;
use bnxt_re::{Path, QpAttributes, Transport};
use bnxt_re_cm::{ConnParam, Event, EventKind, Route};
use nix::libc::ETIMEDOUT;
use zerocopy::{FromZeros, IntoBytes};

/// A path record's selector for "exactly this".
const EXACTLY: u8 = 2;
const RATE_100_GBPS: u8 = 16;

pub fn qp(attributes: &QpAttributes) -> RawAttributes {
    RawAttributes { cur_qp_state: 0, ..RawAttributes::encode(attributes) }
}

pub fn route(route: Route) -> RouteReply {
    let mut reply = RouteReply::new_zeroed();
    reply.source = Address::encode(route.source);
    reply.destination = Address::encode(route.destination);
    let Some(gid) = route.gid else { return reply };
    (reply.node_guid, reply.port_num) = (guid(route.device.into()).into(), 1);
    (reply.path.sgid, reply.path.pkey) = (gid.octets(), DEFAULT_PKEY.into());
    reply.path.dgid = route.destination_gid.map_or([0; 16], |gid| gid.octets());
    let Some(path) = route.path else { return reply };
    reply.num_paths = 1;
    reply.path = PathRecord {
        flow_label: path.flow_label.into(),
        hop_limit: path.hop_limit,
        traffic_class: path.traffic_class,
        sl: path.service_level,
        reversible: 1,
        numb_path: 1,
        mtu: route.path_params.mtu as u32,
        mtu_selector: EXACTLY,
        rate: RATE_100_GBPS,
        rate_selector: EXACTLY,
        life: route.path_params.packet_life,
        life_selector: EXACTLY,
        ..reply.path
    };
    reply
}

pub fn indexed_route(of_id: Route) -> IndexedRouteReply {
    let device_index = of_id.gid.map_or(0, |_| kernel_index(of_id.device.into()));
    IndexedRouteReply { route: route(of_id), device_index, reserved: 0 }
}

fn private_data(param: &ConnParam) -> ([u8; 256], u8) {
    let (mut field, length) = ([0; 256], param.private_data.len().min(255));
    field[..length].copy_from_slice(&param.private_data[..length]);
    (field, length as u8)
}

fn connection(param: &ConnParam) -> Vec<u8> {
    let mut details = copy_fields!(param => RawConnParam {
        qp_num: param.qp.0, rnr_retry_count: param.rnr_retry, ..RawConnParam::default()
    } srq responder_resources initiator_depth flow_control retry_count);
    (details.private_data, details.private_data_len) = private_data(param);
    details.as_bytes().to_vec()
}

fn datagram(param: &ConnParam, path: Option<Path>) -> Vec<u8> {
    let (private_data, private_data_len) = private_data(param);
    let ah = path.map(RawPath::encode).unwrap_or_default();
    let (qp_num, qkey, reserved) = (param.qp.0, param.qkey, [0; 7]);
    RawUdParam { qp_num, qkey, ah, private_data, private_data_len, reserved }.as_bytes().to_vec()
}

pub fn event(Event { mut id, context, kind }: Event) -> EventReply {
    let only = |private_data| ConnParam { private_data, ..ConnParam::default() };
    let (event, status, details) = match kind {
        EventKind::AddressResolved => (event::ADDR_RESOLVED, 0, vec![]),
        EventKind::AddressError(error) => (event::ADDR_ERROR, -(error as i32), vec![]),
        EventKind::RouteResolved => (event::ROUTE_RESOLVED, 0, vec![]),
        EventKind::Request(new, transport, param) => {
            id = new;
            match transport {
                Transport::Rc => (event::CONNECT_REQUEST, 0, connection(&param)),
                Transport::Ud => (event::CONNECT_REQUEST, 0, datagram(&param, None)),
            }
        }
        EventKind::Response(param) => (event::CONNECT_RESPONSE, 0, connection(&param)),
        EventKind::Established => (event::ESTABLISHED, 0, vec![]),
        EventKind::Rejected(why, data) => (event::REJECTED, why.0.into(), connection(&only(data))),
        EventKind::ServiceFound(param, path) => {
            (event::ESTABLISHED, 0, datagram(&param, Some(path)))
        }
        EventKind::Unreachable(why, data) => {
            (event::UNREACHABLE, why.0.into(), datagram(&only(data), None))
        }
        EventKind::TimedOut => (event::UNREACHABLE, -ETIMEDOUT, vec![]),
        EventKind::Disconnected(error) => {
            (event::DISCONNECTED, error.map_or(0, |error| -(error as i32)), vec![])
        }
        EventKind::AddressChanged => (event::ADDR_CHANGE, 0, vec![]),
        EventKind::DeviceRemoved => (event::DEVICE_REMOVAL, 0, vec![]),
        EventKind::TimewaitExit => (event::TIMEWAIT_EXIT, 0, vec![]),
        EventKind::Posted { code, status, argument } => {
            (code, status, argument.as_bytes().to_vec())
        }
    };
    let mut reply = EventReply { uid: context, id: id.0, event, status, details: [0; _] };
    reply.details[..details.len()].copy_from_slice(&details);
    reply
}
