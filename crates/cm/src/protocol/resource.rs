//! An id as Linux's resource tracking describes it to `rdma resource show cm_id`.

use super::PortSpace;
use bnxt_re_backend::{QpNum, Transport};
use serde::{Deserialize, Serialize};
use std::net::SocketAddr;

/// An id's state, as `enum rdma_cm_state` names and numbers it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[allow(missing_docs)]
pub enum ResourceState {
    AddrQuery = 1,
    AddrResolved = 2,
    RouteResolved = 4,
    Connect = 5,
    Disconnect = 6,
    AddrBound = 7,
    Listen = 8,
}

/// An id that is attached to a device, or listens on all devices.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct IdResource {
    /// The id's number in its process.
    pub id: u32,
    /// The id's state.
    pub state: ResourceState,
    /// The id's port space.
    pub space: PortSpace,
    /// The number of its NIC. A listener on a wildcard address has none.
    pub device: Option<u8>,
    /// The local QP that the program named when it connected or accepted.
    pub qp: Option<(QpNum, Transport)>,
    /// The local address.
    pub source: Option<SocketAddr>,
    /// The remote address.
    pub destination: Option<SocketAddr>,
}
