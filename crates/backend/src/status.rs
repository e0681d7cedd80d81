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
