//! The one translation from verbs opcodes to the hardware's.

use super::CompletionOpcode;
use bnxt_re_hw::WqeType;

/// What a send request asks for, numbered as in verbs.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Opcode(pub u32);

#[allow(missing_docs)] // Named as in verbs.
impl Opcode {
    pub const RDMA_WRITE: Self = Self(0);
    pub const RDMA_WRITE_WITH_IMM: Self = Self(1);
    pub const SEND: Self = Self(2);
    pub const SEND_WITH_IMM: Self = Self(3);
    pub const RDMA_READ: Self = Self(4);
    pub const ATOMIC_CMP_AND_SWP: Self = Self(5);
    pub const ATOMIC_FETCH_AND_ADD: Self = Self(6);
    pub const LOCAL_INV: Self = Self(7);
    pub const BIND_MW: Self = Self(8);
    pub const SEND_WITH_INV: Self = Self(9);

    /// The WQE's type and the completion's opcode, if the hardware has this request.
    #[inline(always)]
    pub(super) const fn translate(self) -> Option<(WqeType, CompletionOpcode)> {
        use CompletionOpcode as Done;
        Some(match self {
            Self::RDMA_WRITE => (WqeType::RDMA_WRITE, Done::Write),
            Self::RDMA_WRITE_WITH_IMM => (WqeType::RDMA_WRITE_WITH_IMM, Done::Write),
            Self::SEND => (WqeType::SEND, Done::Send),
            Self::SEND_WITH_IMM => (WqeType::SEND_WITH_IMM, Done::Send),
            Self::RDMA_READ => (WqeType::RDMA_READ, Done::Read),
            Self::ATOMIC_CMP_AND_SWP => (WqeType::CMP_AND_SWP, Done::CompareSwap),
            Self::ATOMIC_FETCH_AND_ADD => (WqeType::FETCH_AND_ADD, Done::FetchAdd),
            Self::LOCAL_INV => (WqeType::LOCAL_INV, Done::LocalInvalidate),
            Self::BIND_MW => (WqeType::BIND, Done::Bind),
            Self::SEND_WITH_INV => (WqeType::SEND_WITH_INV, Done::Send),
            _ => return None,
        })
    }
}
