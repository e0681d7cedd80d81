//! Completion statuses, and their translation from the hardware's.

use bnxt_re_hw::{ReceiveStatus, RequesterStatus};
use std::fmt;

/// A completion status, numbered as in `ibv_wc_status`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u8)]
#[non_exhaustive]
pub enum Status {
    /// The request succeeded.
    Success = 0,
    /// The message is too long for the link or for the receive.
    LocalLength = 1,
    /// The WQE is malformed.
    LocalQpOperation = 2,
    /// The request's own memory failed its key check.
    LocalProtection = 4,
    /// The QP failed before this request finished.
    Flushed = 5,
    /// A bind or an invalidation was refused.
    WindowBind = 6,
    /// The responder sent an unexpected response.
    BadResponse = 7,
    /// The peer's WRITE with immediate failed its key check.
    LocalAccess = 8,
    /// The responder found the request invalid.
    RemoteInvalidRequest = 9,
    /// The responder's key check failed.
    RemoteAccess = 10,
    /// The responder could not use its own receive.
    RemoteOperation = 11,
    /// The transport retry count was exhausted.
    RetriesExceeded = 12,
    /// The RNR retry count was exhausted.
    RnrRetriesExceeded = 13,
    /// The hardware gave a status that has no name.
    General = 21,
}

impl Status {
    /// What usually gives this status, for a device that says no more.
    pub fn likely_cause(self) -> &'static str {
        match self {
            Self::Success => "nothing failed",
            Self::LocalLength => {
                "the message is probably longer than the receive's buffer, or than the port's MTU \
                 for a datagram"
            }
            Self::LocalQpOperation => {
                "the request is probably one that this QP cannot do, or its address handle or \
                 window is gone"
            }
            Self::LocalProtection => {
                "its own memory was probably registered in another protection domain, or is no \
                 longer registered"
            }
            Self::Flushed => {
                "the QP is in the error state, probably since it was disconnected or has refused a \
                 request from its peer"
            }
            Self::WindowBind => {
                "the region probably lacks WINDOW_BIND or the range, or a type 2 window was still \
                 bound"
            }
            Self::BadResponse => "the two QPs probably disagree on their PSNs or their path MTU",
            Self::LocalAccess => {
                "the peer's WRITE with immediate probably had a wrong key or range"
            }
            Self::RemoteInvalidRequest => {
                "the peer's receive is probably too short, an atomic's address is not a multiple \
                 of 8, or the peer's QP does not allow the operation or so many reads"
            }
            Self::RemoteAccess => {
                "the key is probably wrong or revoked, the range is outside the peer's region, or \
                 the region lacks the right"
            }
            Self::RemoteOperation => "the peer's receive probably names memory that it cannot use",
            Self::RetriesExceeded => {
                "the peer did not answer: it has probably exited, is not connected to this QP, or \
                 cannot be reached from this GID with this MTU"
            }
            Self::RnrRetriesExceeded => {
                "the peer had no receive posted; post one first, or raise rnr_retry"
            }
            Self::General => "the device has probably failed; see the kernel's log",
        }
    }
}

impl From<RequesterStatus> for Status {
    fn from(status: RequesterStatus) -> Self {
        match status {
            RequesterStatus::OK => Self::Success,
            RequesterStatus::BAD_RESPONSE => Self::BadResponse,
            RequesterStatus::LOCAL_LENGTH => Self::LocalLength,
            RequesterStatus::LOCAL_QP_OPERATION => Self::LocalQpOperation,
            RequesterStatus::LOCAL_PROTECTION => Self::LocalProtection,
            RequesterStatus::MEMORY_MANAGEMENT => Self::WindowBind,
            RequesterStatus::REMOTE_INVALID_REQUEST => Self::RemoteInvalidRequest,
            RequesterStatus::REMOTE_ACCESS => Self::RemoteAccess,
            RequesterStatus::REMOTE_OPERATION => Self::RemoteOperation,
            RequesterStatus::RNR_RETRIES_EXCEEDED => Self::RnrRetriesExceeded,
            RequesterStatus::RETRIES_EXCEEDED => Self::RetriesExceeded,
            RequesterStatus::FLUSHED => Self::Flushed,
            _ => Self::General,
        }
    }
}

impl From<ReceiveStatus> for Status {
    fn from(status: ReceiveStatus) -> Self {
        match status {
            ReceiveStatus::OK => Self::Success,
            ReceiveStatus::LOCAL_ACCESS => Self::LocalAccess,
            ReceiveStatus::LOCAL_LENGTH => Self::LocalLength,
            ReceiveStatus::LOCAL_PROTECTION => Self::LocalProtection,
            ReceiveStatus::LOCAL_QP_OPERATION => Self::LocalQpOperation,
            ReceiveStatus::MEMORY_MANAGEMENT => Self::WindowBind,
            ReceiveStatus::REMOTE_INVALID_REQUEST => Self::RemoteInvalidRequest,
            ReceiveStatus::FLUSHED | ReceiveStatus::HARDWARE_FLUSH => Self::Flushed,
            _ => Self::General,
        }
    }
}

/// The name in verbs, without `IBV_WC_`.
impl fmt::Display for Status {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Success => "SUCCESS",
            Self::LocalLength => "LOC_LEN_ERR",
            Self::LocalQpOperation => "LOC_QP_OP_ERR",
            Self::LocalProtection => "LOC_PROT_ERR",
            Self::Flushed => "WR_FLUSH_ERR",
            Self::WindowBind => "MW_BIND_ERR",
            Self::BadResponse => "BAD_RESP_ERR",
            Self::LocalAccess => "LOC_ACCESS_ERR",
            Self::RemoteInvalidRequest => "REM_INV_REQ_ERR",
            Self::RemoteAccess => "REM_ACCESS_ERR",
            Self::RemoteOperation => "REM_OP_ERR",
            Self::RetriesExceeded => "RETRY_EXC_ERR",
            Self::RnrRetriesExceeded => "RNR_RETRY_EXC_ERR",
            Self::General => "GENERAL_ERR",
        })
    }
}
