//! The one translation from verbs opcodes to the hardware's.

use super::CompletionOpcode;
use bnxt_re_hw::WqeType;

/// What a send request asks for, numbered as in verbs.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Opcode(pub u32);

impl Opcode {
    /// An RDMA WRITE.
    pub const RDMA_WRITE: Self = Self(0);
    /// An RDMA WRITE that also completes a receive, with an immediate.
    pub const RDMA_WRITE_WITH_IMM: Self = Self(1);
    /// A SEND.
    pub const SEND: Self = Self(2);
    /// A SEND with an immediate.
    pub const SEND_WITH_IMM: Self = Self(3);
    /// An RDMA READ.
    pub const RDMA_READ: Self = Self(4);
    /// A compare-and-swap of 8 bytes.
    pub const ATOMIC_CMP_AND_SWP: Self = Self(5);
    /// A fetch-and-add of 8 bytes.
    pub const ATOMIC_FETCH_AND_ADD: Self = Self(6);
    /// The invalidation of a local window's key.
    pub const LOCAL_INV: Self = Self(7);
    /// The bind of a memory window.
    pub const BIND_MW: Self = Self(8);
    /// A SEND that also invalidates one of the peer's keys.
    pub const SEND_WITH_INV: Self = Self(9);

    /// Translates the opcode for the hardware. Returns `None` if the hardware lacks it.
    #[inline]
    pub fn translate(self) -> Option<&'static Translation> {
        TRANSLATIONS.get(self.0 as usize)
    }
}

/// What a verbs opcode means to the hardware.
#[derive(Clone, Copy, Debug)]
#[repr(C, align(4))]
pub struct Translation {
    /// The type in the WQE's header.
    pub kind: WqeType,
    /// The opcode that its completion reports.
    pub completion: CompletionOpcode,
    pub(super) data_use: DataUse,
}

/// What a request does with its local data.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum DataUse {
    /// Sends it to the peer.
    Sends,
    /// Fills it with the response to a READ.
    Reads,
    /// Fills its 8 bytes with the response to an atomic.
    Atomic,
    /// The request has no data, and sends no packet.
    Local,
}

/// Indexed by opcode. A table costs no jump when the opcode is not a constant.
const TRANSLATIONS: &[Translation] = &{
    use CompletionOpcode as Done;
    const fn to(kind: WqeType, completion: Done, data_use: DataUse) -> Translation {
        Translation { kind, completion, data_use }
    }
    [
        to(WqeType::RDMA_WRITE, Done::Write, DataUse::Sends),
        to(WqeType::RDMA_WRITE_WITH_IMM, Done::Write, DataUse::Sends),
        to(WqeType::SEND, Done::Send, DataUse::Sends),
        to(WqeType::SEND_WITH_IMM, Done::Send, DataUse::Sends),
        to(WqeType::RDMA_READ, Done::Read, DataUse::Reads),
        to(WqeType::CMP_AND_SWP, Done::CompareSwap, DataUse::Atomic),
        to(WqeType::FETCH_AND_ADD, Done::FetchAdd, DataUse::Atomic),
        to(WqeType::LOCAL_INV, Done::LocalInvalidate, DataUse::Local),
        to(WqeType::BIND, Done::Bind, DataUse::Local),
        to(WqeType::SEND_WITH_INV, Done::Send, DataUse::Sends),
    ]
};
