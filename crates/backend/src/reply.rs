//! How a responder answers each refusal on the wire.

use crate::Refusal;
use bnxt_re_hw::RequesterStatus;

/// What a real responder would put on the wire for a refusal.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Reply {
    /// Nothing, so the requester times out.
    Silence,
    /// An RNR NAK.
    NotReady {
        /// The encoded RNR timer.
        timer: u8,
    },
    /// A NAK that stops both QPs.
    Fatal(RequesterStatus),
}

impl From<&Refusal> for Reply {
    fn from(refusal: &Refusal) -> Self {
        use Refusal::*;
        match *refusal {
            NotReady { timer } => Self::NotReady { timer },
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
            | Partitioned(_)
            | Unanswered(_)
            | Lost
            | QKey { .. } => Self::Silence,
            // A peer chooses the status, and cannot make a refusal pass for a success.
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
    /// Whether there is no link to the peer afterwards.
    #[doc(hidden)]
    pub fn leaves_no_link(self) -> bool {
        matches!(self, Self::PeerGone | Self::LinkFailed { .. } | Self::LinkDeclined { .. })
    }

    /// Whether it gives a receive LOC_LEN_ERR.
    #[doc(hidden)]
    pub fn is_about_length(self) -> bool {
        matches!(self, Self::ReceiveTooShort { .. })
            || matches!(
                self,
                Self::Injected { status: RequesterStatus::REMOTE_INVALID_REQUEST, .. }
            )
    }
}
