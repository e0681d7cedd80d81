//! What connection managers tell each other, in InfiniBand's terms.

use bnxt_re_backend::{Mtu, QpNum, Transport};
use nix::errno::Errno;
use serde::{Deserialize, Serialize};
use std::net::SocketAddr;

/// The Q_Key of every datagram service that has an IP address.
pub const UDP_QKEY: u32 = 0x0123_4567;

// The private data in each message. A request's is what its 36 bytes of IP addresses leave.
pub const REQ_DATA: usize = 56;
pub const REP_DATA: usize = 196;
pub const REJ_DATA: usize = 148;
pub const SIDR_REQ_DATA: usize = 180;
pub const SIDR_REP_DATA: usize = 136;

/// Private data has no length on the wire, so its reader gets the whole field.
pub fn padded(data: &[u8], field: usize) -> nix::Result<Vec<u8>> {
    let mut whole = vec![0; field];
    whole.get_mut(..data.len()).ok_or(Errno::EINVAL)?.copy_from_slice(data);
    Ok(whole)
}

/// A set of 65,535 ports.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum PortSpace {
    /// For RC.
    Tcp,
    /// For UD.
    Udp,
    /// For either.
    Ib,
    /// For UD.
    Ipoib,
}

impl PortSpace {
    /// Its number in rdma_cm, and in a service ID.
    pub fn code(self) -> u16 {
        match self {
            Self::Tcp => 0x0106,
            Self::Udp => 0x0111,
            Self::Ib => 0x013f,
            Self::Ipoib => 0x0002,
        }
    }

    /// The one with that number.
    pub fn from_code(code: u16) -> Option<Self> {
        [Self::Tcp, Self::Udp, Self::Ib, Self::Ipoib].into_iter().find(|space| space.code() == code)
    }
}

/// Why a connection was refused. Another host may give any of InfiniBand's reasons.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct RejectReason(pub u16);

impl RejectReason {
    /// The other end has run out of something.
    pub const NO_RESOURCES: Self = Self(3);
    /// The other end gave up.
    pub const TIMEOUT: Self = Self(4);
    /// Nothing listens there.
    pub const INVALID_SERVICE_ID: Self = Self(8);
    /// The request is not for RC.
    pub const INVALID_TRANSPORT: Self = Self(9);
    /// The other end has no such connection, or still has one with that QP.
    pub const STALE: Self = Self(10);
    /// The request's addresses are not its packet's.
    pub const INVALID_GID: Self = Self(12);
    /// The caller's MTU is too large.
    pub const INVALID_MTU: Self = Self(26);
    /// The program refused, destroyed its id or died.
    pub const CONSUMER: Self = Self(28);
    /// The program refused the caller's vendor options.
    pub const VENDOR_OPTION: Self = Self(35);
}

/// Why a datagram service was not found.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct SidrStatus(pub u8);

impl SidrStatus {
    /// Nothing listens there.
    pub const UNSUPPORTED: Self = Self(1);
    /// The program refused, destroyed its id or died.
    pub const REJECTED: Self = Self(2);
}

/// One side's terms. In an event the two depths are exchanged, so that they are the reader's.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Offer {
    /// Its QP.
    pub qp: QpNum,
    /// In an event, a datagram service's Q_Key. Ours is always [`UDP_QKEY`].
    pub qkey: u32,
    /// Reads and atomics that it will serve at once.
    pub responder_resources: u8,
    /// Reads and atomics that it will issue at once.
    pub initiator_depth: u8,
    /// Whether it has end-to-end flow control.
    pub flow_control: bool,
    /// Both sides' retries after a timeout. Only the caller's counts.
    pub retry_count: u8,
    /// The other side's retries after an RNR NAK.
    pub rnr_retry: u8,
    /// Whether its QP has an SRQ.
    pub srq: bool,
    /// For the other program.
    pub private_data: Vec<u8>,
}

impl Offer {
    /// As it fits a message with this much private data.
    pub(super) fn fitted(&self, field: usize) -> nix::Result<Self> {
        Ok(Self {
            retry_count: self.retry_count.min(7),
            rnr_retry: self.rnr_retry.min(7),
            private_data: padded(&self.private_data, field)?,
            ..*self
        })
    }

    /// As the other side sees it.
    pub(super) fn mirrored(self) -> Self {
        let (responder_resources, initiator_depth) =
            (self.initiator_depth, self.responder_resources);
        Self { responder_resources, initiator_depth, ..self }
    }
}

/// A REQ, or for UD a SIDR_REQ.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[allow(missing_docs)] // The fields are named as in the REQ.
pub struct Request {
    pub space: PortSpace,
    pub transport: Transport,
    pub source: SocketAddr,
    pub destination: SocketAddr,
    pub traffic_class: u8,
    pub ack_timeout: u8,
    pub mtu: Mtu,
    pub psn: u32,
    pub offer: Offer,
}

impl Request {
    /// The service ID that it asks for.
    pub fn service(&self) -> u64 {
        u64::from(self.space.code()) << 16 | u64::from(self.destination.port())
    }
}

/// One step of an exchange. A DREQ names its receiver's QP.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[allow(missing_docs)] // They have InfiniBand's names.
pub enum Message {
    Req(Request),
    Rep { offer: Offer, psn: u32 },
    Rtu,
    Rej { reason: RejectReason, private_data: Vec<u8> },
    Dreq(QpNum),
    Drep,
    SidrRep { refusal: Option<SidrStatus>, offer: Offer },
}

impl Message {
    /// A refusal of either kind of request.
    pub fn refusal(transport: Transport, reason: RejectReason, data: &[u8]) -> nix::Result<Self> {
        if transport == Transport::Rc {
            return Ok(Self::Rej { reason, private_data: padded(data, REJ_DATA)? });
        }
        let status = match reason {
            RejectReason::INVALID_SERVICE_ID => SidrStatus::UNSUPPORTED,
            _ => SidrStatus::REJECTED,
        };
        let offer = Offer { private_data: padded(data, SIDR_REP_DATA)?, ..Offer::default() };
        Ok(Self::SidrRep { refusal: Some(status), offer })
    }

    /// A refusal that no program had a say in.
    pub fn bare_refusal(transport: Transport, reason: RejectReason) -> Self {
        Self::refusal(transport, reason, &[]).expect("no data always fits")
    }
}

/// A message, with the communication ids of its two ends.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Packet {
    pub from: u32,
    /// Zero until the other end has answered.
    pub to: u32,
    pub message: Message,
}
