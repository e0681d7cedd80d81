//! Completions, as the driver gives them.

use crate::control::{Cause, QpNum};
use bnxt_re_hw::{NetworkType, ReceiveStatus, RequesterStatus};
use std::fmt;
use std::sync::Arc;

/// How a request ended, numbered as in verbs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u8)]
#[non_exhaustive]
pub enum Status {
    /// It succeeded.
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
    /// The peer's answer made no sense.
    BadResponse = 7,
    /// The peer's WRITE with immediate failed its key check.
    LocalAccess = 8,
    /// The responder found the request invalid.
    RemoteInvalidRequest = 9,
    /// The responder's key check failed.
    RemoteAccess = 10,
    /// The responder could not use its own receive.
    RemoteOperation = 11,
    /// The peer never answered.
    RetriesExceeded = 12,
    /// The peer never had a receive.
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

/// What kind of request has completed, numbered as in verbs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u8)]
#[non_exhaustive]
pub enum CompletionOpcode {
    /// A SEND.
    Send = 0,
    /// An RDMA WRITE.
    Write = 1,
    /// An RDMA READ.
    Read = 2,
    /// A compare-and-swap.
    CompareSwap = 3,
    /// A fetch-and-add.
    FetchAdd = 4,
    /// A window bind.
    Bind = 5,
    /// A local invalidation.
    LocalInvalidate = 6,
    /// A receive, filled by a SEND.
    Receive = 128,
    /// A receive, used up by a WRITE with immediate.
    ReceiveWrite = 129,
}

impl fmt::Display for CompletionOpcode {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Send => "SEND",
            Self::Write => "WRITE",
            Self::Read => "READ",
            Self::CompareSwap => "CAS",
            Self::FetchAdd => "FAA",
            Self::Bind => "BIND",
            Self::LocalInvalidate => "LOCAL_INV",
            Self::Receive | Self::ReceiveWrite => "RECV",
        })
    }
}

bitflags::bitflags! {
    /// What came with a received message, numbered as in verbs.
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
    pub struct CompletionFlags: u8 {
        /// The first 40 bytes are the network header.
        const GRH = 1;
        /// It has an immediate.
        const WITH_IMM = 2;
        /// It invalidated a key.
        const WITH_INV = 8;
    }
}

/// The fields of a verbs work completion.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(C)] // The fields that are usually zero lie together.
pub struct WorkCompletion {
    /// The request's id.
    pub id: u64,
    /// The QP that the request was on.
    pub qp: QpNum,
    /// Bytes moved; 0 on failure.
    pub length: u32,
    /// The immediate, as an integer, or the invalidated key.
    pub immediate: u32,
    /// The sender of a datagram.
    pub source_qp: QpNum,
    /// The hardware's own status.
    pub vendor_error: u32,
    /// How it ended.
    pub status: Status,
    /// The header that a datagram came under.
    pub network: NetworkType,
    /// What came with it.
    pub flags: CompletionFlags,
    /// What it was.
    pub opcode: CompletionOpcode,
}

// Padding would be copied piece by piece at every move.
static_assertions::assert_eq_size!(WorkCompletion, [u8; 8 + 5 * 4 + 4]);

impl WorkCompletion {
    #[inline(always)]
    pub(super) fn success(id: u64, qp: QpNum, opcode: CompletionOpcode, length: u32) -> Self {
        Self {
            id,
            length,
            immediate: 0,
            qp,
            source_qp: QpNum(0),
            status: Status::Success,
            vendor_error: 0,
            opcode,
            flags: CompletionFlags::empty(),
            network: NetworkType::default(),
        }
    }
}

/// A completion, and what comes back with it.
#[derive(Debug)]
pub struct Polled<T> {
    /// The completion.
    pub work: WorkCompletion,
    /// The request's token.
    pub token: T,
    /// The tokens of the unsignalled requests before it.
    pub earlier: T,
    /// On failure, why.
    pub cause: Option<Arc<Cause>>,
}
