//! Completions, as the driver returns them.

use bnxt_re_backend::{Cause, QpNum, Status};
use bnxt_re_hw::NetworkType;
use std::fmt;
use std::sync::Arc;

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
        f.pad(self.name())
    }
}

impl CompletionOpcode {
    pub(super) fn name(self) -> &'static str {
        match self {
            Self::Send => "SEND",
            Self::Write => "WRITE",
            Self::Read => "READ",
            Self::CompareSwap => "CAS",
            Self::FetchAdd => "FAA",
            Self::Bind => "BIND",
            Self::LocalInvalidate => "LOCAL_INV",
            Self::Receive | Self::ReceiveWrite => "RECV",
        }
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
    /// The request's `wr_id`.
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
    /// Whether it succeeded, or how it failed.
    pub status: Status,
    /// The type of a datagram's network header.
    pub network: NetworkType,
    /// What came with a received message.
    pub flags: CompletionFlags,
    /// The operation.
    pub opcode: CompletionOpcode,
}

// Padding would be copied piece by piece at every move.
static_assertions::assert_eq_size!(WorkCompletion, [u8; 8 + 5 * 4 + 4]);

impl WorkCompletion {
    /// A successful completion that carries nothing else.
    #[inline(always)]
    pub fn success(id: u64, qp: QpNum, opcode: CompletionOpcode, length: u32) -> Self {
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

/// A completion, and the tokens that it returns.
#[derive(Debug)]
pub struct Polled<T> {
    /// The completion.
    pub work: WorkCompletion,
    /// The request's token.
    pub token: T,
    /// The tokens of the unsignalled requests before it.
    pub earlier: T,
    /// The cause of a failure, if the backend knows it.
    pub cause: Option<Arc<Cause>>,
}
