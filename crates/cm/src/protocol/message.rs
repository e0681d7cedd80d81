//! The CM messages, decoded.

use bnxt_re_backend::{Mtu, QpNum, Transport};
use nix::errno::Errno;
use serde::{Deserialize, Serialize};
use std::net::SocketAddr;

/// The Q_Key of every UD service that rdma_cm resolves: Linux's `RDMA_UDP_QKEY`.
pub const UDP_QKEY: u32 = 0x0123_4567;

// The bytes of private data in each message. In a request, rdma_cm's IP header has taken 36 more.
pub const REQ_DATA: usize = 56;
pub const REP_DATA: usize = 196;
pub const REJ_DATA: usize = 148;
pub const SIDR_REQ_DATA: usize = 180;
pub const SIDR_REP_DATA: usize = 136;

/// Pads private data with zeros. The wire has no length, so the receiver gets the whole field.
fn padded(data: &[u8], field: usize) -> nix::Result<Vec<u8>> {
    let mut whole = vec![0; field];
    whole.get_mut(..data.len()).ok_or(Errno::EINVAL)?.copy_from_slice(data);
    Ok(whole)
}

/// `enum rdma_port_space`. Each has its own 65,535 ports.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum PortSpace {
    /// For RC.
    #[default]
    Tcp,
    /// For UD.
    Udp,
    /// For RC or UD.
    Ib,
    /// For UD.
    Ipoib,
}

impl PortSpace {
    /// The `RDMA_PS_*` value, which is also part of a service ID.
    pub fn code(self) -> u16 {
        match self {
            Self::Tcp => 0x0106,
            Self::Udp => 0x0111,
            Self::Ib => 0x013f,
            Self::Ipoib => 0x0002,
        }
    }

    /// The port space with this `RDMA_PS_*` value.
    pub fn from_code(code: u16) -> Option<Self> {
        [Self::Tcp, Self::Udp, Self::Ib, Self::Ipoib].into_iter().find(|space| space.code() == code)
    }
}

/// The reason in a REJ. Another host may send any of InfiniBand's codes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct RejectReason(pub u16);

impl RejectReason {
    /// The remote CM has run out of a resource.
    pub const NO_RESOURCES: Self = Self(3);
    /// The remote side gave up waiting.
    pub const TIMEOUT: Self = Self(4);
    /// Nothing listens on the port.
    pub const INVALID_SERVICE_ID: Self = Self(8);
    /// The REQ is not for RC.
    pub const INVALID_TRANSPORT: Self = Self(9);
    /// The remote CM has no such connection, or still has another with the same QP.
    pub const STALE: Self = Self(10);
    /// The addresses in the REQ differ from those of its packet.
    pub const INVALID_GID: Self = Self(12);
    /// The REQ's path MTU is too large.
    pub const INVALID_MTU: Self = Self(26);
    /// The remote program rejected, destroyed its id or died.
    pub const CONSUMER: Self = Self(28);
    /// The remote program rejected the vendor options (ECE).
    pub const VENDOR_OPTION: Self = Self(35);
}

/// The status in a SIDR_REP that did not resolve a UD service.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct SidrStatus(pub u8);

impl SidrStatus {
    /// Nothing listens on the port.
    pub const UNSUPPORTED: Self = Self(1);
    /// The remote program rejected, destroyed its id or died.
    pub const REJECTED: Self = Self(2);
}

/// One side's connection parameters: `struct rdma_conn_param`. In an event, `responder_resources`
/// and `initiator_depth` are swapped, so that they apply to the receiver's QP.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct ConnParam {
    /// The sender's QP.
    pub qp: QpNum,
    /// In an event, the UD service's Q_Key. This CM always sends [`UDP_QKEY`].
    pub qkey: u32,
    /// How many READs and atomics the QP serves at once.
    pub responder_resources: u8,
    /// How many READs and atomics the QP has outstanding at once.
    pub initiator_depth: u8,
    /// Whether the sender has end-to-end flow control.
    pub flow_control: bool,
    /// Both QPs' retries after a timeout. Only the active side's value counts.
    pub retry_count: u8,
    /// The remote QP's retries after an RNR NAK.
    pub rnr_retry: u8,
    /// Whether the sender's QP uses an SRQ.
    pub srq: bool,
    /// Bytes for the remote program.
    pub private_data: Vec<u8>,
}

impl ConnParam {
    /// Clamps the retry counts, and pads the private data to `field` bytes or fails with EINVAL.
    pub(crate) fn fitted(&self, field: usize) -> nix::Result<Self> {
        Ok(Self {
            retry_count: self.retry_count.min(7),
            rnr_retry: self.rnr_retry.min(7),
            private_data: padded(&self.private_data, field)?,
            ..*self
        })
    }

    /// The parameters from the receiver's point of view.
    pub(crate) fn mirrored(mut self) -> Self {
        std::mem::swap(&mut self.responder_resources, &mut self.initiator_depth);
        self
    }
}

/// A REQ, or for UD a SIDR_REQ.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[allow(missing_docs)] // The fields are named as in the REQ.
pub struct ConnectRequest {
    pub space: PortSpace,
    pub transport: Transport,
    pub source: SocketAddr,
    pub destination: SocketAddr,
    pub traffic_class: u8,
    pub ack_timeout: u8,
    pub mtu: Mtu,
    pub psn: u32,
    pub param: ConnParam,
}

/// A CM message. A DREQ carries its receiver's QP number.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[allow(missing_docs)] // The variants have InfiniBand's names.
pub enum Message {
    Req(ConnectRequest),
    Rep { param: ConnParam, psn: u32 },
    Rtu,
    Rej { reason: RejectReason, private_data: Vec<u8> },
    Dreq(QpNum),
    Drep,
    SidrRep { error: Option<SidrStatus>, param: ConnParam },
}

impl Message {
    /// A REJ for RC, or a SIDR_REP with an error status for UD.
    pub fn rejection(transport: Transport, reason: RejectReason, data: &[u8]) -> nix::Result<Self> {
        if transport == Transport::Rc {
            return Ok(Self::Rej { reason, private_data: padded(data, REJ_DATA)? });
        }
        let status = match reason {
            RejectReason::INVALID_SERVICE_ID => SidrStatus::UNSUPPORTED,
            _ => SidrStatus::REJECTED,
        };
        let param = ConnParam { private_data: padded(data, SIDR_REP_DATA)?, ..Default::default() };
        Ok(Self::SidrRep { error: Some(status), param })
    }

    /// A [rejection](Self::rejection) with no private data.
    pub fn empty_rejection(transport: Transport, reason: RejectReason) -> Self {
        Self::rejection(transport, reason, &[]).expect("no data always fits")
    }
}

/// A message, with the communication IDs of its sender and its receiver.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Addressed {
    pub from: u32,
    /// Zero until the receiver has answered and so given its ID.
    pub to: u32,
    pub message: Message,
}

/// What a transport reports about a peer.
pub enum Incoming {
    Message(Addressed),
    /// The peer has not answered this local id, and the retries are used up.
    Timeout(u32),
    /// The peer has gone. Requests that it has not answered are rejected with this reason.
    Closed(RejectReason),
    /// The peer asks for the list of ids.
    ListIds,
}
