//! Which NAK a responder sends for each refusal.

use crate::Refusal;
use bnxt_re_hw::RequesterStatus;

/// The NAK that a hardware responder would send for a refusal.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum NakKind {
    /// No NAK: the request is dropped, and the requester times out.
    None,
    /// An RNR NAK.
    Rnr {
        /// The encoded RNR timer.
        timer: u8,
    },
    /// A NAK that moves both QPs to the error state. The requester completes with this status.
    Fatal(RequesterStatus),
}

impl From<&Refusal> for NakKind {
    fn from(refusal: &Refusal) -> Self {
        use Refusal::*;
        match *refusal {
            NotReady { timer } => Self::Rnr { timer },
            NoSuchQp
            | PeerGone
            | Congested
            | NoRoute(_)
            | LinkFailed { .. }
            | LinkDeclined { .. }
            | State(_)
            | Transport(_)
            | OtherPeer(_)
            | Psn { .. }
            | PortDown { .. }
            | InterfaceDown { .. }
            | Partitioned(_)
            | Unanswered(_)
            | Lost
            | QKey { .. } => Self::None,
            // The status comes from the peer, which must not turn a NAK into a success.
            Injected { status: RequesterStatus::OK, .. } | Nak { status: RequesterStatus::OK } => {
                Self::Fatal(RequesterStatus::BAD_RESPONSE)
            }
            Injected { status, .. } | Nak { status } => Self::Fatal(status),
            Key(_) | QpAccess(_) | Invalidate(_) => Self::Fatal(RequesterStatus::REMOTE_ACCESS),
            Mtu { .. } | Malformed | NoReadDepth | Misaligned { .. } | ReceiveTooShort { .. } => {
                Self::Fatal(RequesterStatus::REMOTE_INVALID_REQUEST)
            }
            ReceiveKey(_) | ReceiveMalformed => Self::Fatal(RequesterStatus::REMOTE_OPERATION),
        }
    }
}

impl Refusal {
    /// Whether the shared-memory link to the peer has closed, or could not be made.
    pub fn is_link_failure(self) -> bool {
        matches!(self, Self::PeerGone | Self::LinkFailed { .. } | Self::LinkDeclined { .. })
    }

    /// Whether the receive completes with LOC_LEN_ERR.
    pub fn is_length_error(self) -> bool {
        match self {
            Self::Injected { status, .. } => status == RequesterStatus::REMOTE_INVALID_REQUEST,
            _ => matches!(self, Self::ReceiveTooShort { .. }),
        }
    }
}
