//! The layouts of `rdma/rdma_user_cm.h`. Commands end at the last field that is used, since
//! older libraries send shorter ones.

use crate::device::codes::RawPath;
use nix::errno::Errno;
use nix::libc::{AF_INET, AF_INET6, AF_UNSPEC};
use std::net::{SocketAddr, SocketAddrV6};
use zerocopy::byteorder::network_endian::{U16, U32, U64};

pub mod command {
    pub const CREATE_ID: u32 = 0;
    pub const DESTROY_ID: u32 = 1;
    pub const BIND_IP: u32 = 2;
    pub const RESOLVE_IP: u32 = 3;
    pub const RESOLVE_ROUTE: u32 = 4;
    pub const QUERY_ROUTE: u32 = 5;
    pub const CONNECT: u32 = 6;
    pub const LISTEN: u32 = 7;
    pub const ACCEPT: u32 = 8;
    pub const REJECT: u32 = 9;
    pub const DISCONNECT: u32 = 10;
    pub const INIT_QP_ATTR: u32 = 11;
    pub const GET_EVENT: u32 = 12;
    pub const GET_OPTION: u32 = 13;
    pub const SET_OPTION: u32 = 14;
    pub const NOTIFY: u32 = 15;
    pub const JOIN_IP_MCAST: u32 = 16;
    pub const LEAVE_MCAST: u32 = 17;
    pub const MIGRATE_ID: u32 = 18;
    pub const WRITE_CM_EVENT: u32 = 24;
    pub const FIRST_UNKNOWN: u32 = 25;
}

pub mod event {
    pub const ADDR_RESOLVED: u32 = 0;
    pub const ADDR_ERROR: u32 = 1;
    pub const ROUTE_RESOLVED: u32 = 2;
    pub const CONNECT_REQUEST: u32 = 4;
    pub const CONNECT_RESPONSE: u32 = 5;
    pub const UNREACHABLE: u32 = 7;
    pub const REJECTED: u32 = 8;
    pub const ESTABLISHED: u32 = 9;
    pub const DISCONNECTED: u32 = 10;
    pub const DEVICE_REMOVAL: u32 = 11;
    pub const ADDR_CHANGE: u32 = 14;
    pub const TIMEWAIT_EXIT: u32 = 15;
    pub const USER: u32 = 18;
    pub const INTERNAL: u32 = 19;
}

layouts! {
    Header = 8 { command: u32, length: u16, reply_room: u16 }
    /// A `sockaddr_in6`, or a `sockaddr_in` padded to that size.
    Address = 28 { family: u16, port: U16, v4_or_flow: [u8; 4], v6: [u8; 16], scope: u32 }
    RawConnParam = 272 {
        qp_num: u32, qkey: u32, private_data: [u8; 256], private_data_len: u8, srq: u8,
        responder_resources: u8, initiator_depth: u8, flow_control: u8, retry_count: u8,
        rnr_retry_count: u8, valid: u8,
    }
    RawUdParam = 304 {
        qp_num: u32, qkey: u32, ah: RawPath, private_data: [u8; 256], private_data_len: u8,
        reserved: [u8; 7],
    }

    CreateId = 19 { uid: u64, reply: u64, space: u16, qp_type: u8 }
    /// DESTROY_ID and QUERY_ROUTE. INIT_QP_ATTR and MIGRATE_ID also use `argument`.
    IdCommand = 16 { reply: u64, id: u32, argument: u32 }
    JoinIp = 48 { reply: u64, uid: u64, group: Address, id: u32 }
    BindIp = 40 { unused: u64, address: Address, id: u32 }
    ResolveIp = 64 { source: Address, destination: Address, id: u32, millis: u32 }
    Connect = 276 { param: RawConnParam, id: u32 }
    Accept = 284 { uid: u64, param: RawConnParam, id: u32 }
    Reject = 264 { id: u32, length: u8, reason: u8, reserved: [u8; 2], private_data: [u8; 256] }
    Notify = 8 { id: u32, event: u32 }
    SetOption = 24 { value: u64, id: u32, level: u32, name: u32, length: u32 }
    WriteEvent = 24 { id: u32, reserved: u32, event: u32, status: i32, argument: u64 }

    /// `ib_path_rec_data`. The top two bits of `mtu` and of `life` are selectors.
    PathData = 72 {
        flags: u32, reserved: u32, addresses: [u8; 48], traffic_class: u8, unused: [u8; 5], mtu: u8,
        rate: u8, life: u8, unused_too: [u8; 7],
    }
    PathRecord = 64 {
        dgid: [u8; 16], sgid: [u8; 16], lids: [u16; 2], raw_traffic: u32, flow_label: U32,
        reversible: u32, mtu: u32, pkey: U16, hop_limit: u8, traffic_class: u8, numb_path: u8,
        sl: u8, mtu_selector: u8, rate_selector: u8, rate: u8, life_selector: u8, life: u8,
        preference: u8,
    }
    RouteReply = 200 {
        node_guid: U64, path: PathRecord, alternate: PathRecord, source: Address,
        destination: Address, num_paths: u32, port_num: u8, reserved: [u8; 3],
    }
    IndexedRouteReply = 208 { route: RouteReply, device_index: u32, reserved: u32 }
    /// `details` is a [`RawConnParam`], a [`RawUdParam`] or a posted event's argument.
    EventReply = 324 { uid: u64, id: u32, event: u32, status: i32, details: [u8; 304] }
}

impl Address {
    pub fn decode(self) -> Result<Option<SocketAddr>, Errno> {
        let port = self.port.get();
        match self.family.into() {
            AF_UNSPEC => Ok(None),
            AF_INET => Ok(Some((self.v4_or_flow, port).into())),
            AF_INET6 => Ok(Some(SocketAddrV6::new(self.v6.into(), port, 0, self.scope).into())),
            _ => Err(Errno::EINVAL),
        }
    }

    pub fn encode(address: Option<SocketAddr>) -> Self {
        let blank = Self { port: address.map_or(0, |at| at.port()).into(), ..Self::default() };
        match address {
            None => blank,
            Some(SocketAddr::V4(at)) => {
                Self { family: AF_INET as u16, v4_or_flow: at.ip().octets(), ..blank }
            }
            Some(SocketAddr::V6(at)) => Self {
                family: AF_INET6 as u16,
                v6: at.ip().octets(),
                scope: at.scope_id(),
                ..blank
            },
        }
    }
}
