//! The part of rdma_cm that connects RC QPs, for a caller that manages the QPs itself.

use super::{QpAttributes, QpNum, QpState};
use nix::errno::Errno;
use std::net::SocketAddr;
use std::os::fd::AsFd;
use std::time::Duration;

/// An `rdma_cm_id`: a listener, or one end of a connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Id(pub u64);

/// One side's `rdma_conn_param`. In an event the two depths are swapped, so that they apply to the
/// QP of whoever gets the event.
#[derive(Clone, Debug, Default)]
pub struct Param {
    /// The sender's QP.
    pub qp: QpNum,
    /// How many READs and atomics the QP serves at once.
    pub responder_resources: u8,
    /// How many READs and atomics the QP has outstanding at once.
    pub initiator_depth: u8,
    /// Both QPs' retries after a timeout. Only the client's value counts.
    pub retry_count: u8,
    /// The other QP's retries after an RNR NAK.
    pub rnr_retry: u8,
    /// Whether the sender's QP uses an SRQ.
    pub srq: bool,
    /// Bytes for the other program.
    pub private_data: Vec<u8>,
}

/// An id's addresses, as far as they are known.
#[derive(Clone, Debug)]
pub struct Route {
    /// The local address.
    pub local: Option<SocketAddr>,
    /// The remote address.
    pub peer: Option<SocketAddr>,
    /// The name and the port of the id's device. `None` on a wildcard address, and on a channel
    /// that serves only one device.
    pub device: Option<(String, u8)>,
}

/// What has happened to an id.
#[derive(Clone, Debug)]
pub enum Event {
    /// `ADDR_RESOLVED`.
    AddressResolved,
    /// `ROUTE_RESOLVED`.
    RouteResolved,
    /// `ADDR_ERROR` or `ROUTE_ERROR`.
    Unresolved(Errno),
    /// A listener's `CONNECT_REQUEST`, with the new id.
    Request(Id, Param),
    /// `CONNECT_RESPONSE`: the server has accepted.
    Response(Param),
    /// `ESTABLISHED`: the client has confirmed.
    Established,
    /// `REJECTED`, with InfiniBand's reason and the private data.
    Rejected(u16, Vec<u8>),
    /// `UNREACHABLE` or `CONNECT_ERROR`.
    Unanswered,
    /// `DISCONNECTED`.
    Disconnected,
    /// `DEVICE_REMOVAL`.
    DeviceRemoved,
}

/// An `rdma_event_channel` and its ids, in the TCP port space. No call waits for a peer. The
/// descriptor is readable while there is an event.
pub trait Channel: AsFd + Send + Sync {
    /// `rdma_create_id`.
    fn create(&self) -> nix::Result<Id>;
    /// `rdma_destroy_id`, which rejects or disconnects as the id's state requires.
    fn destroy(&self, id: Id);
    /// `rdma_bind_addr`.
    fn bind(&self, id: Id, address: SocketAddr) -> nix::Result<()>;
    /// `rdma_listen`, with the largest backlog.
    fn listen(&self, id: Id) -> nix::Result<()>;
    /// `rdma_resolve_addr`.
    fn resolve_address(
        &self,
        id: Id,
        source: Option<SocketAddr>,
        destination: SocketAddr,
        timeout: Duration,
    ) -> nix::Result<()>;
    /// `rdma_resolve_route`.
    fn resolve_route(&self, id: Id, timeout: Duration) -> nix::Result<()>;
    /// The id's addresses and device.
    fn route(&self, id: Id) -> nix::Result<Route>;
    /// `rdma_init_qp_attr`: the attributes that move the id's QP to `state`.
    fn qp_attributes(&self, id: Id, state: QpState) -> nix::Result<QpAttributes>;
    /// `rdma_connect`.
    fn connect(&self, id: Id, param: &Param) -> nix::Result<()>;
    /// `rdma_accept`.
    fn accept(&self, id: Id, param: &Param) -> nix::Result<()>;
    /// `rdma_establish`.
    fn establish(&self, id: Id) -> nix::Result<()>;
    /// `rdma_reject`.
    fn reject(&self, id: Id, private_data: &[u8]) -> nix::Result<()>;
    /// `rdma_disconnect`.
    fn disconnect(&self, id: Id) -> nix::Result<()>;
    /// Takes the oldest event, if there is one. Kinds that [`Event`] lacks are skipped.
    fn try_event(&self) -> nix::Result<Option<(Id, Event)>>;
}
