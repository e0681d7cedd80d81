//! The structs of `rdma/rdma_cma.h`, under its own field names.
#![allow(missing_docs)] // The header and its manual pages describe them.

use crate::abi::objects::Context;
use nix::libc::sockaddr_storage;
use std::ffi::c_void;

c_structs! {
    Channel = "struct rdma_event_channel" {
        fd: i32,
    }

    Addresses = "struct rdma_addr" {
        src_storage: sockaddr_storage, dst_storage: sockaddr_storage, _gids: [u64; 5],
    }

    Route = "struct rdma_route" {
        addr: Addresses, path_rec: *mut c_void, num_paths: i32,
    }

    Id = "struct rdma_cm_id" {
        verbs: *const Context, channel: *mut Channel, context: usize, qp: *mut c_void, route: Route,
        ps: u32, port_num: u8, _objects: [*mut c_void; 7], qp_type: u32,
    }

    ConnParam = "struct rdma_conn_param" {
        private_data: *const u8, private_data_len: u8, responder_resources: u8, initiator_depth: u8,
        flow_control: u8, retry_count: u8, rnr_retry_count: u8, srq: u8, qp_num: u32,
    }

    /// A union with no name, of which only the member for connections is used.
    EventParam = "__typeof__(((struct rdma_cm_event *)0)->param)" {
        conn: ConnParam, _rest: [u8; 32],
    }

    Event = "struct rdma_cm_event" {
        id: *mut Id, listen_id: *mut Id, event: u32, status: i32, param: EventParam,
    }
}

/// `RDMA_PS_TCP`.
pub const PS_TCP: u32 = 0x0106;

/// `enum rdma_cm_event_type`.
pub mod event {
    pub const ADDR_RESOLVED: u32 = 0;
    pub const ADDR_ERROR: u32 = 1;
    pub const ROUTE_RESOLVED: u32 = 2;
    pub const ROUTE_ERROR: u32 = 3;
    pub const CONNECT_REQUEST: u32 = 4;
    pub const CONNECT_RESPONSE: u32 = 5;
    pub const CONNECT_ERROR: u32 = 6;
    pub const UNREACHABLE: u32 = 7;
    pub const REJECTED: u32 = 8;
    pub const ESTABLISHED: u32 = 9;
    pub const DISCONNECTED: u32 = 10;
    pub const DEVICE_REMOVAL: u32 = 11;
}
